"""Trying each axis and each extent of a stretch, and choosing among them."""

import itertools
import math
from collections.abc import Iterator

from torch.fx import Node

from ... import config
from ...graph.storage import is_view
from ...graph.values import bytes_of, example_sizes, shape_of, tensor_of
from ...ops.axes import Axis, map_to
from ..min_cut import Prices, cheapest_cut
from .pivots import pivot_of
from .price import TileChoice, fused_time, priced
from .stretch import BACKWARD, Loop, Stretch
from .survey import Survey


def best_choice(survey: Survey, seed: Node, *, is_early: bool) -> TileChoice | None:
    """A stretch takes in smaller tensors only if that lowers its price by a good share."""
    if not survey.elements[seed]:
        return None
    best, seen = None, 0
    core, around = (survey.around(seed, survey.elements[seed] / config.EXTENTS[i]) for i in (0, -1))
    # Twice the time of the widest tensors' operators is worth as much as one of them takes.
    time = sum(map(fused_time, {n for node in core for n in (node, *survey.users[node])}))
    per_byte = max(1, time) / bytes_of(seed)
    for ratio in config.EXTENTS:
        least = survey.elements[seed] / ratio
        large = survey.around(seed, least)
        if len(large) == seen:
            continue
        seen, stretches = len(large), _stretches(survey, seed, large, least, per_byte)
        choices = [
            priced(each, pivot_of(each) if is_early else None, around, per_byte)
            for each in stretches
        ]
        found = min(choices, key=lambda each: (not each.spared, each.price), default=None)
        best = found if found and (best is None or _beats(found, best)) else best
    return best


def _beats(wider: TileChoice, narrower: TileChoice) -> bool:
    gain = narrower.price - wider.price
    is_cheaper = gain > config.LEAST_GAIN_OF_AN_EXTENT * abs(narrower.price)
    return bool(wider.spared) and (is_cheaper or not narrower.spared)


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
            *(nbytes, lambda node: fused_time(node) * (node in again)),
            lambda node: [each.node for each in stretch.needs(tiles[node])],
            {},
            free={node for node, _ in loop.inputs} - tiles.keys(),
            preferred=(),
        )
        cut = cheapest_cut(loop.results, prices)
        return [node for node in cut.saved if node in tiles] if cut else []

    pairs = itertools.pairwise(stretch.loops)
    return {n for a, b in pairs if a.stage // BACKWARD == b.stage // BACKWARD for n in kept(a, b)}
