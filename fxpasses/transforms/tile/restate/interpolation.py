"""An interpolation's gradient as sums over windows, where autograd scatters with atomic adds."""

import torch
from torch.fx import Node

from .... import _torch, config
from ....graph.builder import Builder, computed_on_host
from ....graph.nodes import ancestors, arguments, aten
from ....graph.storage import is_view
from ....graph.values import has_shape, shape_of, value_of
from ....ops.linear import is_zero
from ....ops.registry import POINTWISE, op_name
from ....planning.tiles.price import sum_dtype
from ..resize import laid_out_as


def gather_windows(build: Builder, node: Node) -> Node | None:
    """For an `index_put` that adds into zeros, at rising constant indices for each last dimension.

    Each place of the result then sums the neighbouring elements that go to it.
    """
    call, shape = arguments(node), shape_of(node)
    given = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    result = call["values"]
    is_last = list(given) == list(range(len(shape) - len(given), len(shape)))
    is_sum = call["accumulate"] and is_zero(call["self"]) and value_of(node).is_floating_point()
    if not (is_last and is_sum and len(shape_of(result)) == len(shape)):
        return None
    lengths = {dim: shape_of(result)[dim] for dim in given}
    if not has_shape(result, [lengths.get(dim, size) for dim, size in enumerate(shape)]):
        return None
    widths = {}
    for dim, index in given.items():
        is_own = has_shape(index, [lengths[dim], *[1] * (len(shape) - dim - 1)])
        widths[dim] = _window(index, shape[dim]) if is_own and isinstance(shape[dim], int) else 0
    if not all(0 < widths[d] * shape[d] <= config.MOST_WINDOW_READS * lengths[d] for d in given):
        return None
    result = build.cast(result, sum_dtype(value_of(node).dtype))
    for dim, index in given.items():
        result = _summed(build, result, dim, build.reshape(index, [-1]), shape[dim], widths[dim])
    return laid_out_as(build, build.cast(result, value_of(node).dtype), node)


def _window(index: Node, size: int) -> int:
    """The most elements that go to one place, or 0 if the indices do not rise."""
    if not all(n in POINTWISE or is_view(n) or op_name(n) == "iota" for n in ancestors([index])):
        return 0
    with _torch.unset_fake():
        places = computed_on_host(index).flatten()
        if not (
            len(places) and places[0] >= 0 and places[-1] < size and (places.diff() >= 0).all()
        ):
            return 0
        # Generated code may round an index at a border the other way.
        return int(torch.bincount(places).max()) + 1


def _summed(build: Builder, values: Node, dim: int, index: Node, size: int, width: int) -> Node:
    call, length = build.call, shape_of(index)[0]
    places = call(aten.unsqueeze.default, build.iota(size), 1)
    starts = call(aten.sum.dim_IntList, call(aten.lt.Tensor, index, places), [1], True)
    window = call(aten.add.Tensor, starts, build.iota(width))
    inside = call(aten.clamp_max.default, window, length - 1)
    goes_there = call(aten.eq.Tensor, call(aten._unsafe_index.Tensor, index, [inside]), places)
    counts = call(aten.logical_and.default, goes_there, call(aten.eq.Tensor, window, inside))
    counts = build.reshape(counts, [size, width, *[1] * (len(shape_of(values)) - dim - 1)])
    read = call(aten._unsafe_index.Tensor, values, [*[None] * dim, inside])
    kept = call(aten.where.self, counts, read, build.full([], 0, value_of(values).dtype))
    return call(aten.sum.dim_IntList, kept, [dim + 1])
