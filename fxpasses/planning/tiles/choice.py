"""Pricing each axis and each extent of a stretch, and choosing among them."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from ... import config
from ...graph.nodes import aten, constants_of
from ...graph.storage import is_view, readers_of, view_root
from ...graph.values import bytes_of, device_of, elements_of, example_sizes, shape_of, tensors_in
from ...liveness.inductor.traits import Kind, traits_of
from ...ops import registry
from ...ops.axes import Axis, map_to
from ...ops.axes.rules import Combine
from ...ops.costs import work
from ...ops.registry import CASTS
from .length import Footprint, tile_length
from .pivots import Pivot, pivot_of
from .stretch import BACKWARD, Loop, Stretch, Survey


class TileChoice(NamedTuple):
    """Times are in multiplications, as in `ops.costs`."""

    stretch: Stretch
    pivot: Pivot | None
    spared: int  # The bytes of the tensors that would have been stored, and no longer are.
    boundary: int  # Those of the tensors along the axis that enter or leave the loops.
    nbytes: int  # All that the loops take and make.
    time: int  # Of the same operators on whole tensors.
    added: int

    @property
    def price(self) -> float:
        """In bytes. A third more time, as for a fourth matmul, is worth as much as a tile takes."""
        per_time = 3 * config.TILE_SHARE * bytes_of(self.stretch.seed) / max(1, self.time)
        return self.nbytes + per_time * self.added

    @property
    def is_no_slower(self) -> bool:
        constants = constants_of(self.stretch.survey.graph)
        gained = constants.multiplications_per_byte_spared * self.spared
        return self.added <= gained + config.PRICE_OF_TILES * self.time


def best_choice(survey: Survey, seed: Node, *, is_early: bool) -> TileChoice | None:
    """A stretch takes in smaller tensors only if that lowers its price by a good share."""
    best, seen = None, 0
    for ratio in config.EXTENTS:
        least = survey.elements[seed] / ratio
        large = survey.around(seed, least)
        if len(large) == seen:
            continue
        seen, stretches = len(large), _stretches(survey, seed, large, least)
        choices = [_priced(each, pivot_of(each) if is_early else None) for each in stretches]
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


def _stretches(survey: Survey, seed: Node, large: list[Node], least: float) -> Iterator[Stretch]:
    """One for each dimension of the seed, and of the other shapes in which it is seen."""
    tried: set[tuple[Node, Axis | None]] = set()
    for node in sorted(n for n in large if survey.elements[n] == survey.elements[seed]):
        for dim, size in enumerate(example_sizes(shape_of(node))):
            if size > 1 and (node, Axis(dim)) not in tried and map_to(node, Axis(dim)):
                stretch = Stretch(survey, node, Axis(dim), least)
                tried.update((each, found.result) for each, found in stretch.maps.items())
                if seed in stretch.maps:
                    yield stretch


def _priced(stretch: Stretch, pivot: Pivot | None) -> TileChoice:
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
    stored = [n for n in computed & stretch.interior - results if _is_stored(n, survey)]
    time = sum(map(_time, computed))
    added, tile_bytes = -time, 0
    for loop in loops:
        own = [node for node, _ in loop.computed]
        # About as many tensors are alive in a tile as this.
        alive = min(3, max(1, sum(_is_stored(n, survey) for n in stretch.interior & {*own}) // 2))
        footprint = footprint_of(loop, stretch, alive * tensors_in([seed])[0].itemsize)
        longest = tile_length(footprint, length, survey.elements[seed], device_of([seed]))
        whole, totals = _passed_again(loop, stretch)
        launches = constants.multiplications_per_launch * sum(_time(node) > 0 for node in own)
        again = constants.multiplications_per_byte * (whole + 2 * totals) + launches
        added += sum(map(_time, own)) + (length - 1) // longest * again
        tile_bytes = max(tile_bytes, alive * bytes_of(seed) * longest // length)
    inputs = {(view_root(n), axis is None) for loop in loops for n, axis in loop.inputs}
    made = {(n, stretch.maps[n].result is None) for n in results}
    made |= {(node, is_whole) for node, is_whole in inputs if node.op == "call_function"}
    boundary = sum(
        bytes_of(n) for n in {n for n, is_whole in made if not is_whole} - survey.returned
    )
    widened = sum(_widening(n) * bytes_of(n) for n in results if stretch.maps[n].result is None)
    # What a stretch leaves whole counts, wherever it lies.
    left = {n for n in survey.around(seed, stretch.least) if n not in stretch.interior}
    whole = sum(
        bytes_of(n) for n in {n for n, _ in made} | {n for n in left if _is_stored(n, survey)}
    )
    nbytes = int(whole + widened + tile_bytes)
    return TileChoice(stretch, pivot, sum(map(bytes_of, stored)), boundary, nbytes, time, added)


def _passed_again(loop: Loop, stretch: Stretch) -> tuple[int, int]:
    """The bytes that every tile reads whole, and those of the totals that it adds to."""
    whole = sum(bytes_of(node) for node, axis in loop.inputs if axis is None)
    partial = (n for n in loop.results if stretch.maps[n].result is None)
    totals = tensors_in(n for n in partial if stretch.maps[n].combine is not Combine.SCATTER)
    return whole, sum(elements_of(each) * sum_dtype(each.dtype).itemsize for each in totals)


def _is_stored(node: Node, survey: Survey) -> bool:
    """A guess, which `liveness` is too slow to make for every axis."""
    if is_view(node) or node.target is operator.getitem:
        return False
    is_slow = node in registry.TRANSCENDENTAL and len(node.users) > 1
    is_called = any(traits_of(reader).kind is Kind.CALL for reader in readers_of(node))
    return not survey.fuses or is_slow or is_called or traits_of(node).kind is not Kind.POINTWISE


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
