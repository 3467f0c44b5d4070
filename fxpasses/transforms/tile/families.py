"""Telling whether several nodes do the same, or end in one sum."""

from typing import Any

from torch.fx import Node, map_arg

from ... import _torch
from ...graph.nodes import aten
from ...graph.storage import is_view
from ...graph.values import has_shape, shape_of, tensors_in, value_of
from ...ops.registry import CASTS, CHANGING_SHAPE, GROUPED_MATMULS, RANDOM, op_name

Family = tuple[Node, ...]  # The same value of each piece.


def _settings(node: Node) -> tuple[Any, ...]:
    """Its arguments, but for a shape."""
    is_shaped = node in CHANGING_SHAPE or op_name(node) in ("expand", "full")
    given = node.args[1:] if op_name(node) == "full" else node.args[:1] if is_shaped else node.args
    return given, node.kwargs


def operands_in_order(node: Node) -> list[Node]:
    return [leaf for leaf in _torch.pytree.tree_leaves(_settings(node)) if isinstance(leaf, Node)]


def are_alike(family: Family) -> bool:
    """Whether they differ in their operands and their sizes at most."""

    def outline(node: Node) -> object:
        kinds = [(each.dtype, each.ndim) for each in tensors_in([node])]
        return node.target, kinds, repr(map_arg(_settings(node), operands_in_order(node).index))

    # Each piece's groups end at rows of its own.
    is_call = family[0].op == "call_function" and family[0] not in GROUPED_MATMULS
    return is_call and all(outline(n) == outline(family[0]) for n in family)


def is_same(first: Any, second: Any) -> bool:
    """Whether they are one value, which the graph may compute twice."""
    if isinstance(first, Node) and isinstance(second, Node) and first is not second:
        is_light = is_view(first) or first in CASTS or not first.all_input_nodes
        if first.op != "call_function" or first.target is not second.target or first in RANDOM:
            return False
        return is_light and first.kwargs == second.kwargs and is_same(first.args, second.args)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return bool(first == second)


def last_before_sum(node: Node) -> Node:
    while len(node.users) == 1 and (is_view(user := next(iter(node.users))) or user in CASTS):
        node = user
    return node


def meet_in_a_sum(family: Family) -> bool:
    """Whether nothing reads them but one sum of them all, through the same views and casts."""

    def way(node: Node) -> tuple[object, ...]:
        last, steps = last_before_sum(node), []
        while node is not last:
            (node,) = node.users
            steps.append((node.target, node.args[1:]))
        while len(node.users) == 1 and _is_plain_sum(user := next(iter(node.users))):
            node = user
        return steps, node, node is last

    first = way(family[0])
    return not first[-1] and all(way(node) == first for node in family)


def _is_plain_sum(node: Node) -> bool:
    terms = node.all_input_nodes if node.target is aten.add.Tensor and not node.kwargs else []
    is_alike = (
        has_shape(n, shape_of(node)) and value_of(n).dtype == value_of(node).dtype for n in terms
    )
    return len(terms) == 2 and all(is_alike)
