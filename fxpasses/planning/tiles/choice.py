"""Pricing each axis and each extent of a stretch, and choosing among them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import config
from ...graph.nodes import aten, constants_of
from ...graph.storage import is_view, readers_of, view_root
from ...graph.values import (
    bytes_of,
    device_of,
    elements_of,
    example_sizes,
    shape_of,
    tensor_of,
    tensors_in,
)
from ...ops import registry
from ...ops.axes import Axis, map_to
from ...ops.axes.rules import Combine
from ...ops.costs import work
from ...ops.registry import CASTS
from ..min_cut import Prices, cheapest_cut
from .length import Footprint, allowance, tile_length
from .pivots import Pivot, pivot_of
from .stretch import BACKWARD, Loop, Stretch, Survey, Tile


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


def best_choice(survey: Survey, seed: Node, *, is_early: bool) -> TileChoice | None:
    """A stretch takes in smaller tensors only if that lowers its price by a good share."""
    if not survey.elements[seed]:
        return None
    best, seen = None, 0
    core, around = (survey.around(seed, survey.elements[seed] / config.EXTENTS[i]) for i in (0, -1))
    # Twice the time of the widest tensors' operators is worth as much as one of them takes.
    time = sum(map(_time, {n for node in core for n in (node, *survey.users[node])}))
    per_byte = max(1, time) / bytes_of(seed)
    for ratio in config.EXTENTS:
        least = survey.elements[seed] / ratio
        large = survey.around(seed, least)
        if len(large) == seen:
            continue
        seen, stretches = len(large), _stretches(survey, seed, large, least, per_byte)
        choices = [
            _priced(each, pivot_of(each) if is_early else None, around, per_byte)
            for each in stretches
        ]
        found = min(choices, key=lambda each: (not each.spared, each.price), default=None)
        if found and found.spared and best and best.spared:
            gain = best.price - found.price
            best = found if gain > config.LEAST_GAIN_OF_AN_EXTENT * abs(best.price) else best
        elif found and not (best and (best.spared or not found.spared)):
            best = found
    return best


def footprint_of(loop: Loop, stretch: Stretch, temporaries: float) -> Footprint:
    constants = constants_of(stretch.survey.graph)
    whole, totals = _passed_again(loop, stretch)
    amortizing = constants.tile_bytes_per_weight * whole + constants.tile_bytes_per_total * totals
    return Footprint(tensors_in([stretch.seed])[0].itemsize, temporaries, int(amortizing))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which the tiles' results are added up."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _stretches(
    survey: Survey, seed: Node, large: list[Node], least: float, per_byte: float
) -> Iterator[Stretch]:
    """One for each dimension of the seed, and of the other shapes in which it is seen."""
    tried: set[tuple[Node, Axis | None]] = set()
    for node in sorted(n for n in large if survey.elements[n] == survey.elements[seed]):
        for dim, size in enumerate(example_sizes(shape_of(node))):
            if size > 1 and (node, Axis(dim)) not in tried and map_to(node, Axis(dim)):
                stretch = Stretch(survey, node, Axis(dim), least)
                tried.update((each, found.result) for each, found in stretch.maps.items())
                if seed in stretch.maps:
                    yield stretch
                    if kept := _worth_keeping(stretch, per_byte):
                        yield Stretch(survey, node, Axis(dim), least, kept)


def _worth_keeping(stretch: Stretch, per_byte: float) -> set[Node]:
    """The tensors that cost less whole than a later loop of their half takes to compute them."""

    def kept(earlier: Loop, loop: Loop) -> list[Node]:
        tiles, again = {n.node: n for n in loop.computed}, {n for n, _ in earlier.computed}

        def nbytes(node: Node) -> int | None:
            can_keep = (
                node in stretch.interior and tensor_of(node) is not None and not is_view(node)
            )
            is_early = can_keep and stretch.stage_for(tiles[node]) <= earlier.stage
            return bytes_of(node) if is_early else None

        prices = Prices(
            math.ceil(per_byte),
            *(nbytes, lambda node: _time(node) * (node in again)),
            lambda node: [each.node for each in stretch.needs(tiles[node])],
            {},
            free={node for node, _ in loop.inputs} - tiles.keys(),
            preferred=(),
        )
        cut = cheapest_cut(loop.results, prices)
        return [node for node in cut.saved if node in tiles] if cut else []

    pairs = itertools.pairwise(stretch.loops)
    return {n for a, b in pairs if a.stage // BACKWARD == b.stage // BACKWARD for n in kept(a, b)}


def _priced(
    stretch: Stretch, pivot: Pivot | None, around: list[Node], per_byte: float
) -> TileChoice:
    survey, loops, seed = stretch.survey, stretch.loops, stretch.seed
    constants, (length,) = constants_of(survey.graph), example_sizes([stretch.length])
    if pivot is not None:
        index = [loop.stage for loop in loops].index(BACKWARD)
        first, second = loops[index - 1 : index + 1]
        parts = first.results + second.results, first.computed | second.computed
        merged = Loop(first.stage, *parts, first.inputs | second.inputs)
        loops = [*loops[: index - 1], merged, *loops[index + 1 :]]
    computed = {node for loop in loops for node, _ in loop.computed}
    results = {node for loop in loops for node in loop.results}
    stored = [n for n in computed & stretch.interior - results if stretch.is_stored(n)]
    time = sum(map(_time, computed))
    added, in_tile = -time, 0
    for loop in loops:
        own = [node for node, _ in loop.computed]
        # About as many tensors are alive in a tile as this.
        count = sum(map(stretch.is_stored, stretch.interior & {*own}))
        alive = min(3 if survey.fuses else 6, max(1, count // 2))
        footprint = footprint_of(loop, stretch, alive * tensors_in([seed])[0].itemsize)
        longest = tile_length(footprint, length, survey.elements[seed], device_of([seed]))
        whole, totals = _passed_again(loop, stretch)
        launches = constants.multiplications_per_launch * sum(_time(node) > 0 for node in own)
        again = constants.multiplications_per_byte * (whole + 2 * totals) + launches
        added += sum(map(_time, own)) + (length - 1) // longest * again
        taken = alive * bytes_of(seed) * longest // length
        excess = max(0, taken - allowance(footprint, survey.elements[seed], device_of([seed])))
        in_tile = max(in_tile, int(taken + config.PRICE_OF_A_SHORT_AXIS * excess))
    inputs = {(view_root(n), axis is None) for loop in loops for n, axis in loop.inputs}
    made = {(n, stretch.maps[n].result is None) for n in results}
    made |= {(node, is_whole) for node, is_whole in inputs if node.op == "call_function"}
    boundary = sum(
        bytes_of(n) for n in {n for n, is_whole in made if not is_whole} - survey.returned
    )
    widened = sum(_widening(n) * bytes_of(n) for n in results if stretch.maps[n].result is None)
    # The tensors that stay whole further out are not all alive at once.
    edges = {node for node, _ in made}
    left = (n for n in around if n not in stretch.interior and n not in edges)
    beyond = sum(bytes_of(node) for node in left if stretch.is_stored(node)) / 2
    tiles = {tile for loop in loops for tile in loop.inputs}
    tiles |= {Tile(node, stretch.maps[node].result) for node in results}
    padded = sum(
        bytes_of(node) * stretch.padding(axis) for node, axis in tiles if axis and axis.cuts
    )
    nbytes = int(sum(map(bytes_of, edges)) + padded + beyond + widened + in_tile)
    return TileChoice(
        stretch,
        pivot,
        sum(map(bytes_of, stored)),
        boundary,
        nbytes,
        time,
        added,
        nbytes + added / per_byte,
    )


def _passed_again(loop: Loop, stretch: Stretch) -> tuple[int, int]:
    """The bytes that every tile reads whole, and those of the totals that it adds to."""
    whole = sum(bytes_of(node) for node, axis in loop.inputs if axis is None)
    partial = (n for n in loop.results if stretch.maps[n].result is None)
    totals = tensors_in(n for n in partial if stretch.maps[n].combine is not Combine.SCATTER)
    return whole, sum(elements_of(each) * sum_dtype(each.dtype).itemsize for each in totals)


def _time(node: Node) -> int:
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
