"""Restating the operators around a large tensor in forms that more axes run through."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from ....graph.builder import Builder, erase_unused
from ....graph.meta import MASK_INDICES
from ....graph.nodes import arguments, aten, maker_of, parts_of, prims, reachable
from ....graph.storage import is_view, readers_of, view_root
from ....graph.values import are_equal, has_shape, shape_of, tensor_of, tensors_in, value_of
from ....ops.axes.rules import dimensions_of
from ....ops.heads import has_one_weight
from ....ops.registry import GROUPED_GRADIENTS, op_name
from ..resize import copied_as
from .experts import gathered_before_product, grouped_gradient, unsorted_by_gather
from .interpolation import gather_windows


def restate(nodes: Collection[Node], seed: Node) -> Node:
    """Returns the seed as it now is."""
    for node in sorted({n for each in nodes for n in (each, *each.users, *each.all_input_nodes)}):
        rule = _spelling(node) if node.users and tensors_in([node]) else None
        # A view that is returned has to stay one.
        is_free = not (is_view(node) and any(n.op == "output" for n in readers_of(node)))
        if rule and is_free and shape_of(node) and (new := rule(Builder(node), node)) is not None:
            node.replace_all_uses_with(new)
            seed = view_root(new) if node is seed else seed
            erase_unused(node)
    return seed


def _spelling(node: Node) -> Callable[[Builder, Node], Node | None] | None:
    is_part = node.target is operator.getitem and maker_of(node) in GROUPED_GRADIENTS
    return grouped_gradient if is_part else SPELLINGS.get(node.target)


def _is_at(build: Builder, index: Node, dim: int, shape: Sequence[Any]) -> Node:
    (classes,) = build.lengths([shape[dim]])
    numbers = build.iota(classes)
    numbers = build.reshape(numbers, [classes if i == dim else 1 for i in range(len(shape))])
    return build.call(aten.eq.Tensor, numbers, index)


def _scatter(build: Builder, node: Node) -> Node | None:
    """One element for each row is a choice, which Inductor can fuse."""
    (dim,), (base, _, index, given) = dimensions_of(node), node.args
    assert isinstance(index, Node)
    shape = [1 if i == dim else size for i, size in enumerate(shape_of(node))]
    operands = [each for each in (index, given) if isinstance(each, Node)]
    if not all(has_shape(each, shape) for each in operands):
        return None
    if not isinstance(given, Node):
        given = build.full([], given, value_of(node).dtype)
    if node.target is aten.scatter_add.default:
        given = build.call(aten.add.Tensor, base, given)
    return build.call(aten.where.self, _is_at(build, index, dim, shape_of(node)), given, base)


def _class_of_each_row(build: Builder, node: Node) -> Node | None:
    """For `matrix[arange(rows), classes]`, the classes as a column."""
    shape, indices = shape_of(node.all_input_nodes[0]), arguments(node)["indices"]
    if len(shape) != 2 or len(indices) != 2 or None in indices:
        return None
    rows, classes = indices
    counts = rows.target is prims.iota.default and (rows.kwargs["start"], rows.kwargs["step"])
    if counts != (0, 1) or not all(has_shape(index, shape[:1]) for index in indices):
        return None
    column = build.call(aten.unsqueeze.default, build.cast(classes, torch.int64), 1)
    from_end = build.call(aten.add.Tensor, column, *build.lengths(shape[1:]))
    return build.call(aten.where.self, build.call(aten.lt.Scalar, column, 0), from_end, column)


def _index(build: Builder, node: Node) -> Node | None:
    if masked := _rows_of_mask(build, node):
        return build.call(aten.index.Tensor, *masked)
    if pushed := gathered_before_product(build, node):
        return pushed
    column = _class_of_each_row(build, node)
    picked = column and build.call(aten.gather.default, node.args[0], 1, column)
    return picked and build.call(aten.squeeze.dim, picked, 1)


def _index_put(build: Builder, node: Node) -> Node | None:
    call, shape = arguments(node), shape_of(node)
    if masked := _rows_of_mask(build, node):
        put = build.call(aten.index_put.default, *masked, *node.args[2:])
        return build.reshape(put, build.lengths(shape))
    column = has_shape(call["values"], shape[:1]) and _class_of_each_row(build, node)
    if not column:
        return unsorted_by_gather(build, node) or gather_windows(build, node)
    given = build.call(aten.unsqueeze.default, call["values"], 1)
    given = build.call(aten.add.Tensor, call["self"], given) if call["accumulate"] else given
    return build.call(aten.where.self, _is_at(build, column, 1, shape), given, call["self"])


def _bmm(build: Builder, node: Node) -> Node | None:
    left, right = node.args
    assert isinstance(left, Node)
    batches, rows, inner = shape_of(left)
    if not has_one_weight(node):
        return None
    left = build.reshape(left, build.lengths([batches * rows, inner]))
    first = build.call(aten.squeeze.dim, build.call(aten.slice.Tensor, right, 0, 0, 1), 0)
    product = build.call(aten.mm.default, left, first)
    return build.reshape(product, build.lengths(shape_of(node)))


def _bounds_of_parts(build: Builder, parts: Sequence[torch.Tensor], dim: int) -> list[list[Any]]:
    ends = [sum(part.size(dim) for part in parts[:count]) for count in range(len(parts) + 1)]
    return [build.lengths(ends[i : i + 2]) for i in range(len(parts))]


def _part_of_split(build: Builder, node: Node) -> Node | None:
    split, index = node.args
    assert isinstance(split, Node) and isinstance(index, int)
    if split.target not in (aten.split.Tensor, aten.split_with_sizes.default):
        return None
    dim = arguments(split)["dim"]
    bounds = _bounds_of_parts(build, value_of(split), dim)[index]
    return build.call(aten.slice.Tensor, split.args[0], dim, *bounds)


def _rows_of_mask(build: Builder, node: Node) -> tuple[Node, list[Node]] | None:
    """For `tensor[mask]`, the tensor with the mask's dimensions as one, and indices into that."""
    source, (mask, *others) = node.all_input_nodes[0], arguments(node)["indices"]
    if others or mask is None or value_of(mask).dtype != torch.bool:
        return None
    shape, rank = shape_of(source), len(shape_of(mask))
    indices = next((n for n in mask.users if MASK_INDICES in n.meta), None)
    if rank == len(shape) or not (indices or node.target is aten.index.Tensor):
        return None
    rows, *rest = build.lengths([math.prod(shape[:rank]), *shape[rank:]])
    if indices is None:
        places = build.reshape(build.iota(rows), build.lengths(shape[:rank]))
        with node.graph.inserting_before(node):
            indices = node.graph.call_function(aten.index.Tensor, (places, [mask]))
        # It takes over the size that depends on data, which a new call would name anew.
        with value_of(node).fake_mode:
            value = value_of(places).new_empty(shape_of(node)[:1])
        indices.meta = node.meta | {"val": value, MASK_INDICES: True}
        for size in [user for user in node.users if user.target is aten.sym_size.int]:
            size.args = (indices, 0) if size.args[1] == 0 else size.args
    return build.reshape(source, [rows, *rest]), [indices]


def _gather(build: Builder, node: Node) -> Node | None:
    """Picking before a row's statistics are subtracted spares a sweep that would wait for them."""
    (dim,), call = dimensions_of(node), arguments(node)
    source, steps = call["self"], list[Node]()
    if not all(i == dim or are_equal(n, shape_of(node)[i]) for i, n in enumerate(shape_of(source))):
        return None
    while source.target in (aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
        first, other = source.args[0], tensor_of(source.args[1])
        size = (
            1
            if other is None
            else [*[1] * len(shape_of(node)), *other.shape][dim - len(shape_of(node))]
        )
        if not (are_equal(size, 1) and has_shape(first, shape_of(source))):
            break
        source, steps = first, [source, *steps]
    if not steps:
        return None
    result = build.call(aten.gather.default, source, dim, call["index"])
    for step in steps:
        result = build.call(step.target, result, step.args[1], **step.kwargs)
    return result


def _scaled_softmax(build: Builder, node: Node) -> Node | None:
    """Inductor takes a scaled softmax's maximum in two ways, and chooses by a third reduction.

    The second serves a row with an infinite score, for which the first gives the same numbers.
    """
    test, stable, plain = map(_operands, (node.args[0], node.args[1], node.args[2]))
    names = [op_name(each) for each in node.all_input_nodes]
    if names not in (["logical_not", scale, "sub"] for scale in ("mul", "div")) or len(plain) < 2:
        return None
    has_maxima = all(
        len(pair) == 2 and op_name(pair[1]) == "amax" and pair[1].args[0] is pair[0]
        for pair in (plain, _operands(stable[0]))
    )
    checks = reachable(test, lambda each: () if each is plain[0] else each.all_input_nodes)
    is_finite = {op_name(n) for n in checks if n is not plain[0]} == FINITE_ROWS
    return node.all_input_nodes[1] if has_maxima and is_finite else None


def _operands(node: Any) -> list[Node]:
    return node.all_input_nodes


def _copy(build: Builder, node: Node) -> Node | None:
    """What a write in place leaves. It needs nothing of the tensor that it overwrites."""
    source, like = node.all_input_nodes[-1], value_of(node)
    if value_of(source).device != like.device or value_of(source).ndim > like.ndim:
        return None
    spread = build.call(
        aten.expand.default, build.cast(source, like.dtype), build.lengths(like.shape)
    )
    return copied_as(build, spread, node)


def _diagonal(build: Builder, node: Node) -> Node | None:
    call = arguments(node)
    shape = shape_of(call["self"])
    if len(shape) != 2 or call["offset"] != 0 or not are_equal(*shape):
        return None
    own = build.call(aten.unsqueeze.default, build.iota(*build.lengths(shape[:1])), 1)
    if "src" not in call:
        return build.call(
            aten.squeeze.dim, build.call(aten.gather.default, call["self"], 1, own), 1
        )
    return build.call(aten.where.self, _is_at(build, own, 1, shape), call["src"], call["self"])


def _convolution_gradients(build: Builder, node: Node) -> Node | None:
    """The input's gradient goes along the batch and the others are sums, so each gets a call."""
    *args, wanted = arguments(node).values()
    if not (wanted[0] and any(wanted[1:])):
        return None
    build = Builder(node, origin=parts_of(node)[0])
    masks = [True, False, False], [False, *wanted[1:]]
    calls = [build.call(node.target, *args, mask) for mask in masks]
    for part in parts_of(node):
        part.replace_input_with(node, calls[part.args[1] != 0])
    return calls[0]


# What Inductor tests a scaled softmax's rows with.
FINITE_ROWS = {"any", "logical_not", "mul", "eq", "ne", "abs"}

SPELLINGS: dict[Any, Callable[[Builder, Node], Node | None]] = {
    aten.scatter.value: _scatter,
    aten.scatter.src: _scatter,
    aten.scatter_add.default: _scatter,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten._unsafe_index_put.default: gather_windows,
    aten.copy.default: _copy,
    aten.diagonal.default: _diagonal,
    aten.diagonal_scatter.default: _diagonal,
    aten.where.self: _scaled_softmax,
    aten.convolution_backward.default: _convolution_gradients,
    aten.bmm.default: _bmm,
    operator.getitem: _part_of_split,
}
