"""Between a tensor's own shape and the matrix, with all of the heads' rows, that a loop takes."""

import math
from typing import Any

import torch
from torch.fx import Node

from ...graph.builder import Builder
from ...graph.nodes import value_of
from ...graph.rows import Cut, Use, are_equal, shape_of
from ...graph.strides import inverse_order

aten = torch.ops.aten


def is_shared(use: Use) -> bool:
    """Whether all rows read the same."""
    return are_equal(math.prod(shape_of(use.node)), use.width)


def as_matrix(build: Builder, use: Use, fill: int = 1) -> Node:
    """A row that was sliced off gets `fill`. What a loop makes of it is never read."""
    node, like = use.node, value_of(use.node)
    if is_shared(use):
        return build.reshape(node, build.lengths([1, use.width]))
    if use.is_broadcast or like.ndim < len(use.shape):
        node = build.call(aten.expand.default, node, build.lengths(use.shape))
    node, (width,) = build.permute(node, _classes_last(use)), build.lengths([use.width])
    rows = math.prod(size for dim, size in enumerate(use.shape) if dim != use.layout.classes)
    for cut in reversed(use.layout.cuts):
        outer, length, inner, *bounds = build.lengths(cut)
        options = {"dtype": like.dtype, "device": like.device}
        base = build.call(aten.full.default, [outer, length, inner, width], fill, **options)
        node = build.reshape(node, [outer, -1, inner, width])
        node, rows = build.call(aten.slice_scatter.default, base, node, 1, *bounds), _rows(cut)
    return build.reshape(node, [*build.lengths([rows]), width])


def from_matrix(build: Builder, node: Node, use: Use) -> Node:
    for cut in use.layout.cuts:
        outer, length, inner, *bounds = build.lengths(cut)
        node = build.reshape(node, [outer, length, inner, *build.lengths([use.width])])
        node = build.call(aten.slice.Tensor, node, 1, *bounds)
    order = _classes_last(use)
    node = build.reshape(node, build.lengths([use.shape[dim] for dim in order]))
    return build.contiguous(build.permute(node, inverse_order(order)))


def _classes_last(use: Use) -> list[int]:
    return sorted(range(len(use.shape)), key=lambda dim: dim == use.layout.classes)


def _rows(cut: Cut) -> Any:
    return cut.outer * cut.length * cut.inner
