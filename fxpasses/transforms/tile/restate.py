"""Restating operators on a wide tensor in the few forms that a loop over tiles knows."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import config
from ...graph.builder import Builder, erase_unused
from ...graph.nodes import arguments, aten, prims
from ...graph.storage import view_root
from ...graph.values import are_equal, elements_of, example_sizes, has_shape, shape_of, value_of
from ...ops.axes import TO_THE_END, Layout, dimension_of
from ...ops.heads import has_one_weight
from ...runtime.tile_loop import sum_dtype

SPANNING = {aten.sum, aten.mean, aten.amax, aten.amin}
OF_EVERYTHING: dict[Any, Any] = {aten.max.default: aten.amax, aten.min.default: aten.amin}


def restated(graph: Graph, heads: Sequence[Node]) -> list[Node]:
    """Returns the heads as they now are, under their old names."""
    least = min(map(elements_of, heads))
    classes = min(example_sizes(shape_of(head))[-1] for head in heads)

    def is_wide(node: Node) -> bool:
        is_large = config.NARROWING * elements_of(node) > least
        return is_large and config.NARROWING * max(example_sizes(shape_of(node))) > classes

    now = {head: head for head in heads}
    for node in list(graph.nodes):
        rule = SPELLINGS.get(node.target)
        if rule and node.users and any(map(is_wide, [node, *node.all_input_nodes])):
            new = rule(Builder(node), node)
            _replace(node, new)
            if new is not None and node in now:
                now[node] = view_root(new)
                now[node].name = node.name
    return list(now.values())


def restate_reduction(node: Node, layout: Layout) -> bool:
    """One that spans rows becomes one within each row and a small one, or else a matmul."""
    op: Any = OF_EVERYTHING.get(node.target, getattr(node.target, "overloadpacket", None))
    if op not in SPANNING or layout.classes is None:
        return False
    build, source, dtype = Builder(node), node.all_input_nodes[0], value_of(node).dtype
    shape, call = shape_of(source), arguments(node)
    dims = [dim % len(shape) for dim in call.get("dim") or range(len(shape))]
    if layout.classes in dims and len(dims) > 1:
        adds = op in (aten.sum, aten.mean)
        reduce = (op.dim if op is aten.mean else op.dim_IntList) if adds else op.default
        exact = {"dtype": sum_dtype(dtype)} if adds and dtype.is_floating_point else {}
        result = build.call(reduce, source, [layout.classes], True, **exact)
        result = build.call(reduce, result, dims, call.get("keepdim", False))
        return _replace(node, build.cast(result, dtype))
    others = [dim for dim, n in enumerate(shape) if dim not in dims and not are_equal(n, 1)]
    is_of_rows = others == [layout.classes] == [len(shape) - 1] and not layout.cuts
    if not (is_of_rows and op in (aten.sum, aten.mean) and dtype.is_floating_point):
        return False
    rows, classes = build.lengths([math.prod(shape[:-1]), shape[-1]])
    ones = build.full([1, rows], 1, dtype)
    matrix = build.reshape(build.cast(source, dtype), [rows, classes])
    total = build.call(aten.mm.default, ones, matrix)
    total = build.call(aten.div.Tensor, total, rows) if op is aten.mean else total
    return _replace(node, build.reshape(total, build.lengths(shape_of(node))))


def _replace(node: Node, new: Node | None) -> bool:
    if new is not None:
        node.replace_all_uses_with(new)
        erase_unused(node)
    return new is not None


def _is_at(build: Builder, index: Node, dim: int, shape: Sequence[Any]) -> Node:
    (classes,) = build.lengths([shape[dim]])
    numbers = build.iota(classes)
    numbers = build.reshape(numbers, [classes if i == dim else 1 for i in range(len(shape))])
    return build.call(aten.eq.Tensor, numbers, index)


def _scatter(build: Builder, node: Node) -> Node | None:
    """One element for each row is a choice, which Inductor can fuse."""
    dim, (base, _, index, given) = dimension_of(node), node.args
    assert isinstance(index, Node)
    shape = [1 if i == dim else size for i, size in enumerate(shape_of(node))]
    operands = [each for each in (index, given) if isinstance(each, Node)]
    if dim is None or not all(has_shape(each, shape) for each in operands):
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
    column = _class_of_each_row(build, node)
    picked = column and build.call(aten.gather.default, node.args[0], 1, column)
    return picked and build.call(aten.squeeze.dim, picked, 1)


def _index_put(build: Builder, node: Node) -> Node | None:
    call, shape = arguments(node), shape_of(node)
    column = has_shape(call["values"], shape[:1]) and _class_of_each_row(build, node)
    if not column:
        return None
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


def _bounds_of_index(node: Node) -> tuple[int, int] | None:
    index = arguments(node)["index"]
    return (index, TO_THE_END if index == -1 else index + 1) if isinstance(index, int) else None


def _select(build: Builder, node: Node) -> Node | None:
    dim, bounds = dimension_of(node), _bounds_of_index(node)
    part = bounds and build.call(aten.slice.Tensor, node.args[0], dim, *bounds)
    return part and build.call(aten.squeeze.dim, part, dim)


def _select_scatter(build: Builder, node: Node) -> Node | None:
    dim, bounds = dimension_of(node), _bounds_of_index(node)
    part = bounds and build.call(aten.unsqueeze.default, node.args[1], dim)
    return bounds and build.call(aten.slice_scatter.default, node.args[0], part, dim, *bounds)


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


def _cat(build: Builder, node: Node) -> Node | None:
    call, like = arguments(node), value_of(node)
    parts = [value_of(part) for part in call["tensors"]]
    if any((part.dtype, part.ndim) != (like.dtype, like.ndim) for part in parts):
        return None
    result = build.full(build.lengths(like.shape), 0, like.dtype)
    all_bounds = _bounds_of_parts(build, parts, call["dim"])
    for part, bounds in zip(call["tensors"], all_bounds, strict=True):
        result = build.call(aten.slice_scatter.default, result, part, call["dim"], *bounds)
    return result


SPELLINGS: dict[Any, Callable[[Builder, Node], Node | None]] = {
    aten.scatter.value: _scatter,
    aten.scatter.src: _scatter,
    aten.scatter_add.default: _scatter,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.bmm.default: _bmm,
    aten.select.int: _select,
    aten.select_scatter.default: _select_scatter,
    operator.getitem: _part_of_split,
    aten.cat.default: _cat,
}
