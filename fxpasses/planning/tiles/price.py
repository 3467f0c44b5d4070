"""What a stretch costs in bytes and in time, once it runs in tiles."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ... import config
from ...graph.nodes import aten, constants_of
from ...graph.storage import readers_of, view_root
from ...graph.values import bytes_of, device_of, elements_of, example_sizes, tensors_in
from ...ops import registry
from ...ops.axes.rules import Combine
from ...ops.costs import work
from ...ops.registry import CASTS
from .length import Footprint, allowance, tile_length
from .pivots import Pivot
from .stretch import BACKWARD, Loop, Stretch, Tile


class TileChoice(NamedTuple):
    """Times are in multiplications, as in `ops.costs`."""

    stretch: Stretch
    pivot: Pivot | None
    spared: int  # The bytes of the tensors that would have been stored, and no longer are.
    boundary: int  # Those of the tensors along the axis that enter or leave the loops.
    nbytes: int  # All that the loops take and make.
    time: int  # Of the same operators on whole tensors.
    added: int
    price: float  # Its bytes, and what the added time is worth in bytes.

    @property
    def is_no_slower(self) -> bool:
        constants = constants_of(self.stretch.survey.graph)
        gained = constants.multiplications_per_byte_spared * self.spared
        return self.added <= gained + config.PRICE_OF_TILES * self.time


def priced(
    stretch: Stretch, pivot: Pivot | None, around: list[Node], per_byte: float
) -> TileChoice:
    """`around` are the tensors that some extent could take in. `per_byte` is a byte's time."""
    loops = stretch.loops
    if pivot is not None:
        index = [loop.stage for loop in loops].index(BACKWARD)
        first, second = loops[index - 1 : index + 1]
        parts = first.results + second.results, first.computed | second.computed
        merged = Loop(first.stage, *parts, first.inputs | second.inputs)
        loops = [*loops[: index - 1], merged, *loops[index + 1 :]]
    computed = {node for loop in loops for node, _ in loop.computed}
    results = {Tile(node, stretch.maps[node].result) for loop in loops for node in loop.results}
    inside = (computed & stretch.interior) - {node for node, _ in results}
    spared = sum(bytes_of(node) for node in inside if stretch.is_stored(node))
    time, looped = sum(map(fused_time, computed)), [_looped(loop, stretch) for loop in loops]
    added = sum(each for each, _ in looped) - time

    tiles = results.union(*(loop.inputs for loop in loops))
    made = {Tile(n if Tile(n, axis) in results else view_root(n), axis) for n, axis in tiles}
    edges = {node for node, _ in made if node.op == "call_function"}
    along = edges & {node for node, axis in made if axis} - stretch.survey.returned
    padded = sum(bytes_of(n) * stretch.padding(axis) for n, axis in tiles if axis and axis.cuts)
    widened = sum(_widening(node) * bytes_of(node) for node, axis in results if axis is None)
    # The tensors that stay whole further out are not all alive at once.
    left = (node for node in around if node not in stretch.interior and node not in edges)
    beyond = sum(bytes_of(node) for node in left if stretch.is_stored(node)) / 2
    in_tile = max((each for _, each in looped), default=0)
    nbytes = int(sum(map(bytes_of, edges)) + padded + widened + beyond + in_tile)
    boundary, price = sum(map(bytes_of, along)), nbytes + added / per_byte
    return TileChoice(stretch, pivot, spared, boundary, nbytes, time, added, price)


def _looped(loop: Loop, stretch: Stretch) -> tuple[int, float]:
    """Its time, and the price of a tile's bytes."""
    survey, seed, own = stretch.survey, stretch.seed, [node for node, _ in loop.computed]
    constants, (length,) = constants_of(survey.graph), example_sizes([stretch.length])
    # About half of its stored tensors are alive at once, up to a few.
    count = sum(map(stretch.is_stored, stretch.interior & {*own}))
    alive = min(3 if survey.fuses else 6, max(1, count // 2))
    footprint = footprint_of(loop, stretch, alive * tensors_in([seed])[0].itemsize)
    widest = survey.elements[seed], device_of([seed])
    longest, (whole, totals) = tile_length(footprint, length, *widest), _passed_again(loop, stretch)
    launches = constants.multiplications_per_launch * sum(fused_time(node) > 0 for node in own)
    again = constants.multiplications_per_byte * (whole + 2 * totals) + launches
    taken = alive * bytes_of(seed) * longest // length
    excess = max(0, taken - allowance(footprint, *widest))
    time = sum(map(fused_time, own)) + (length - 1) // longest * again
    return time, taken + config.PRICE_OF_A_SHORT_AXIS * excess


def footprint_of(loop: Loop, stretch: Stretch, temporaries: float) -> Footprint:
    constants = constants_of(stretch.survey.graph)
    whole, totals = _passed_again(loop, stretch)
    amortizing = constants.tile_bytes_per_weight * whole + constants.tile_bytes_per_total * totals
    return Footprint(tensors_in([stretch.seed])[0].itemsize, temporaries, int(amortizing))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which the tiles' results are added up."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _passed_again(loop: Loop, stretch: Stretch) -> tuple[int, int]:
    """The bytes that every tile reads whole, and those of the totals that it adds to."""
    whole = sum(bytes_of(node) for node, axis in loop.inputs if axis is None)
    partial = (n for n in loop.results if stretch.maps[n].result is None)
    totals = tensors_in(n for n in partial if stretch.maps[n].combine is not Combine.SCATTER)
    return whole, sum(elements_of(each) * sum_dtype(each.dtype).itemsize for each in totals)


def fused_time(node: Node) -> int:
    """A pointwise operator is fused into what reads it."""
    is_fused = node in registry.INLINED and node not in registry.TRANSCENDENTAL
    return 0 if is_fused else work(node)


def _widening(node: Node) -> float:
    """The bytes that a total takes beside each byte of its result."""
    dtype, readers = tensors_in([node])[0].dtype, readers_of(node)
    # Under autocast the gradient is float32 in the end, so its total costs nothing.
    while len(readers) == 1 and (readers[0] in CASTS or readers[0].target is aten.mul.Tensor):
        node, readers = readers[0], readers_of(readers[0])
    is_free = tensors_in([node])[0].dtype == sum_dtype(dtype)
    return 0 if is_free else sum_dtype(dtype).itemsize / dtype.itemsize
