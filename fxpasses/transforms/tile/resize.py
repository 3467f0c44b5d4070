"""Tensors and operators with another length along an axis."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from ...graph.builder import Builder
from ...graph.nodes import aten
from ...graph.strides import inverse_order, is_dense_in, memory_order
from ...graph.values import shape_of, value_of
from ...ops.axes import Axis, Picked, Slice
from ...ops.registry import CHANGING_SHAPE, op_name


def shape_with(
    build: Builder, node: Node, axis: Axis, length: Any, *, is_apart: bool = False
) -> list[Any]:
    """`length` is a number or a node. With `is_apart`, the axis has a dimension to itself."""
    shape, (outer, inner) = shape_of(node), build.lengths(axis[1:3])
    middle = [outer, length, inner] if is_apart else [build.product([outer, length, inner])]
    return [*build.lengths(shape[: axis.dim]), *middle, *build.lengths(shape[axis.dim + 1 :])]


def resized(
    build: Builder, node: Node, axis: Axis | None, length: Any, value: Callable[[Node], Any]
) -> Node:
    """`node`'s operator on the values of its operands, whose axis has this length."""
    name = op_name(node)
    if axis is None or not (node in CHANGING_SHAPE or name in ("expand", "full")):
        args, kwargs = map_arg((node.args, node.kwargs), value)
        return build.call(node.target, *args, **kwargs)
    shape = shape_with(build, node, axis, length)
    if name == "full":
        return build.call(node.target, shape, map_arg(node.args[1], value), **node.kwargs)
    source = value(node.all_input_nodes[0])
    return (
        build.call(node.target, source, shape) if name == "expand" else build.reshape(source, shape)
    )


def uncut(build: Builder, node: Node, axis: Axis, fill: int) -> Node:
    """With `fill` at the places of the axis that have been cut away."""
    dtype = value_of(node).dtype
    for cut in reversed(axis.cuts):
        (whole,) = build.lengths([cut.whole])
        if isinstance(cut, Picked):
            base = build.full(shape_with(build, node, Axis(axis.dim), whole), fill, dtype)
            node = build.call(aten.index_put.default, base, [*[None] * axis.dim, cut.indices], node)
            continue
        base = build.full(shape_with(build, node, axis, whole, is_apart=True), fill, dtype)
        apart = shape_with(build, node, axis, *build.lengths([cut.length]), is_apart=True)
        part, bounds = build.reshape(node, apart), _bounds(build, cut)
        merged = build.call(aten.slice_scatter.default, base, part, axis.dim + 1, *bounds)
        node = build.reshape(merged, shape_with(build, node, axis, whole))
    return node


def with_cuts(build: Builder, node: Node, axis: Axis) -> Node:
    """The places of the axis that the cuts leave."""
    for cut in axis.cuts:
        if isinstance(cut, Picked):
            node = build.call(aten.index.Tensor, node, [*[None] * axis.dim, cut.indices])
            continue
        whole, length = build.lengths([cut.whole, cut.length])
        apart = build.reshape(node, shape_with(build, node, axis, whole, is_apart=True))
        part = build.call(aten.slice.Tensor, apart, axis.dim + 1, *_bounds(build, cut))
        node = build.reshape(part, shape_with(build, node, axis, length))
    return node


def laid_out_as(build: Builder, node: Node, original: Node) -> Node:
    """So that every view of the original can be taken of it."""
    is_alike = is_dense_in(value_of(node), memory_order(value_of(original)))
    return node if is_alike else copied_as(build, node, original)


def copied_as(build: Builder, node: Node, original: Node) -> Node:
    """The same, in memory of its own."""
    order = memory_order(value_of(original))
    return build.permute(build.contiguous_copy(build.permute(node, order)), inverse_order(order))


def _bounds(build: Builder, cut: Slice) -> list[Any]:
    return build.lengths([cut.start, cut.start + (cut.length - 1) * cut.step + 1, cut.step])
