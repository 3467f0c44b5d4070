"""Following an axis through a graph: where each tensor has it, and what operators make of it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import _torch
from ...graph.meta import MASK_INDICES
from ...graph.nodes import arguments
from ...graph.values import shape_of, tensor_of, value_of
from .. import registry
from .rules import Combine, Split, dimensions_of, splits_of


class Slice(NamedTuple):
    """`length` of `whole` places along the axis. Sizes are as `expression` gives them."""

    start: Any
    step: Any
    length: Any
    whole: Any


class Picked(NamedTuple):
    """The places that a mask keeps, of a dimension that has `whole`."""

    indices: Node
    whole: Any


class Axis(NamedTuple):
    """A tensor has it in dimension `dim`, which is seen as [outer, the axis, inner].

    A tile has all places of its range, even those that `cuts` have taken from the tensor. What is
    computed for those is never read.
    """

    dim: int
    outer: Any = 1
    inner: Any = 1
    cuts: tuple[Slice | Picked, ...] = ()


class AxisMap(NamedTuple):
    """How a node runs on a tile. With no axis in its result, the tiles' results `combine`."""

    result: Axis | None
    operands: Mapping[Node, Axis]  # The others are read whole.
    combine: Combine | None = None

    @property
    def cuts(self) -> bool:
        """Whether it takes a part of the axis, or puts one back."""
        return any(self.result and each.cuts != self.result.cuts for each in self.operands.values())


def map_to(node: Node, axis: Axis) -> AxisMap | None:
    """The one that gives the result this axis."""
    if _is_reshape(node):
        source = node.all_input_nodes[0]
        found = _reshaped(axis, node, source)
        return found and AxisMap(axis, {source: found})
    parts, last = _parts(node, axis), axis.cuts[-1:]
    if node in registry.SELECTING_PARTS:
        pairs = [(n, axis._replace(cuts=axis.cuts[:-1])) for n, cut in parts if (cut,) == last]
    else:
        pairs = [(n, axis._replace(cuts=(*axis.cuts, cut)) if cut else axis) for n, cut in parts]
    if pairs and len(dict(pairs)) == len(pairs):
        return AxisMap(axis, dict(pairs))
    return next((_along(node, n, axis) for n in splits_of(node) if n.result == axis.dim), None)


def map_from(node: Node, operand: Node, axis: Axis) -> AxisMap | None:
    """The one that reads this operand along this axis."""
    if _is_reshape(node):
        found = _reshaped(axis, operand, node)
        return found and AxisMap(found, {operand: axis})
    parts = _parts(node, axis)
    taken = ((*axis.cuts, cut) for _, cut in parts if cut)
    for cuts in taken if node in registry.SELECTING_PARTS else (axis.cuts, axis.cuts[:-1]):
        mapped = map_to(node, axis._replace(cuts=cuts)) if parts else None
        if mapped and mapped.operands.get(operand) == axis:
            return mapped
    for split in splits_of(node):
        if split.operands.get(operand) == axis.dim:
            return _along(node, split, axis)
    return None


def _along(node: Node, split: Split, axis: Axis) -> AxisMap | None:
    # An index counts along the whole dimension, and so does the end of a group.
    counts = split.combine in (Combine.PICK, Combine.FIRST_MAXIMUM, Combine.FIRST_MINIMUM)
    if (counts or node in registry.GROUPED_MATMULS) and axis != Axis(axis.dim):
        return None
    result = None if split.result is None else axis._replace(dim=split.result)
    operands = {operand: axis._replace(dim=dim) for operand, dim in split.operands.items()}
    return AxisMap(result, operands, split.combine)


def _is_reshape(node: Node) -> bool:
    is_listed = node in registry.CHANGING_SHAPE and tensor_of(node) is not None
    return is_listed and value_of(node).dtype == value_of(node.args[0]).dtype


def _sizes(node: Node) -> list[Any]:
    return list(map(_torch.sizes.expression, shape_of(node)))


def _reshaped(axis: Axis, known: Node, other: Node) -> Axis | None:
    """The axis stays where as many elements come before and after it."""
    is_picked = any(isinstance(cut, Picked) for cut in axis.cuts)
    own, sizes, quotient = _sizes(known), _sizes(other), _torch.sizes.quotient
    before = math.prod(own[: axis.dim]) * (1 if is_picked else axis.outer)
    after = math.prod(own[axis.dim + 1 :]) * (1 if is_picked else axis.inner)
    for dim in range(len(sizes)):
        outer = quotient(before, math.prod(sizes[:dim]))
        inner = outer and quotient(after, math.prod(sizes[dim + 1 :]))
        if inner and not is_picked:
            return Axis(dim, outer, inner, axis.cuts)
        if inner == outer == 1:
            return axis._replace(dim=dim)
    return None


def _parts(node: Node, axis: Axis) -> list[tuple[Node, Slice | Picked | None]]:
    """If it cuts or joins along the axis: each operand, and the places that it gives or takes."""
    if node not in registry.SELECTING_PARTS and node not in registry.JOINING_PARTS:
        return []
    call, whole = arguments(node), node.all_input_nodes[0]
    cuts: list[Slice | Picked | None]
    if "indices" in call:
        (indices, *others), values = call["indices"], call.get("values")
        is_mask = indices is not None and MASK_INDICES in indices.meta and not others
        is_plain = values is None or len(shape_of(values)) == len(shape_of(whole))
        if not (is_mask and is_plain and axis.dim == 0):
            return []
        picked = Picked(indices, _sizes(whole)[0])
        return [(whole, picked)] if values is None else [(whole, None), (values, picked)]
    is_alone = axis[1:3] == (1, 1) and not any(isinstance(cut, Picked) for cut in axis.cuts)
    if not (is_alone and dimensions_of(node) == [axis.dim]):
        return []
    if "tensors" in call:
        parts = call["tensors"]
        if any(len(shape_of(part)) != len(shape_of(node)) for part in parts):
            return []
        lengths = [_sizes(part)[axis.dim] for part in parts]
        cuts = [
            Slice(sum(lengths[:i]), 1, n, _sizes(node)[axis.dim]) for i, n in enumerate(lengths)
        ]
    else:
        parts = [whole, call["src"]] if "src" in call else [whole]
        cut = _slice(call, shape_of(whole)[axis.dim], shape_of(call.get("src", node))[axis.dim])
        if cut is None:
            return []
        cuts = [None, cut] if "src" in call else [cut]
    # A part with one place could be taken for a broadcast.
    is_long = all(cut.length not in (0, 1) for cut in cuts if isinstance(cut, Slice))
    return list(zip(parts, cuts, strict=True)) if is_long else []


def _slice(call: Mapping[str, Any], whole: Any, length: Any) -> Slice | None:
    start = 0 if call["start"] is None else value_of(call["start"])
    start = start + whole if statically_known_true(start < 0) else start
    is_inside = statically_known_true(start >= 0)
    sizes = map(_torch.sizes.expression, (start, value_of(call["step"]), length, whole))
    return Slice(*sizes) if is_inside else None
