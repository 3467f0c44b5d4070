"""Which option each segment of a step takes, by a dynamic program over the bytes that are held.

It knows options only by their bytes and their time.
"""

import functools
import itertools
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from .. import config
from ..liveness.simulator import Segments, beyond_held, cost_of, simulate
from ..plan import Choice, Cost, Schedule
from .budget import Budget

# The bytes held, the rank, and a trail: the one before it and the last choice. The rank is the time
# and the peak, in either order. Plain tuples keep the search quick.
_Partial = tuple[int, tuple[int, int], Any]


def within(segments: Segments, budget: Budget, retains: bool = False) -> Schedule | None:
    limit = budget if isinstance(budget, int) else lowest(segments, retains).peak
    return fastest(segments, limit, retains)


@functools.lru_cache(maxsize=4096)
def fastest(segments: Segments, limit: int, retains: bool = False) -> Schedule | None:
    """None if nothing fits. Of equally fast schedules it takes the lowest."""
    found = (_search(segments, limit, cap, by_time=True) for cap in _caps(segments, retains))
    best = min(filter(None, found), key=lambda each: (each.time, each.peak), default=None)
    return best or (least if (least := lowest(segments, retains)).peak <= limit else None)


@functools.lru_cache(maxsize=1024)
def lowest(segments: Segments, retains: bool = False) -> Schedule:
    found = (_search(segments, math.inf, cap, by_time=False) for cap in _caps(segments, retains))
    return min(filter(None, found), key=lambda each: (each.peak, each.time))


def tradeoffs(segments: Segments, retains: bool = False) -> list[Schedule]:
    """From the lowest to the fastest. Each is higher and faster than the one before."""
    least, most = lowest(segments, retains).peak, fastest(segments, sys.maxsize, retains)
    assert most is not None
    ratio, count = most.peak / max(1, least), config.POINTS_OF_A_CURVE
    limits = [int(least * ratio ** (i / count)) for i in range(count)]
    found: list[Schedule] = []
    for schedule in (*(fastest(segments, limit, retains) for limit in limits), most):
        if schedule and (not found or schedule.time < found[-1].time):
            found = [*(each for each in found if each.peak < schedule.peak), schedule]
    return found


def _caps(segments: Segments, retains: bool) -> list[int | None]:
    """A backward that retains the graph peaks at all that is held, and one segment's bytes more.

    A cap on the latter leaves a search that again knows only what earlier segments hold.
    """
    if not retains:
        return [None]
    by_segment = []
    for index, segment in enumerate(segments):
        groups = range(min(index, config.LONGEST_GROUP) + 1)
        moves = (move for in_a_row in groups for move in _moves(segments, index, in_a_row))
        by_segment.append([beyond_held(segment, *move) for move in moves])
    least = max(map(min, by_segment))
    caps = sorted({extra for extras in by_segment for extra in extras if extra >= least})
    return [*dict.fromkeys([*caps[:: -(-len(caps) // config.MOST_CAPS)], caps[-1]])]


def _search(segments: Segments, limit: float, cap: int | None, *, by_time: bool) -> Schedule | None:
    grain = config.GRAIN * sum(each.options[0].held + each.input_bytes for each in segments)
    # By how many segments in a row have dropped their input.
    fronts: dict[int, list[_Partial]] = {0: [(0, (0, 0), None)]}
    for index, segment in enumerate(segments):
        reached: dict[int, list[_Partial]] = defaultdict(list)
        for in_a_row, front in fronts.items():
            for choice, cost in _moves(segments, index, in_a_row):
                if cap is not None and beyond_held(segment, choice, cost) > cap:
                    continue
                adds, forward, backward, takes = cost
                need = max(forward, backward if cap is None else adds + cap)
                into = reached[(in_a_row + 1) * choice.drops_input]
                for held, (first, second), trail in front:
                    if (top := held + need) > limit:
                        break
                    if by_time:
                        rank = first + takes, max(second, top)
                    else:
                        rank = max(first, top), second + takes
                    into.append((held + adds, rank, (trail, choice)))
        fronts = _fronts(reached, grain)
    partials = [partial for front in fronts.values() for partial in front]
    if not partials:
        return None
    trail, choices = min(partials, key=operator.itemgetter(1))[2], []
    while trail is not None:
        trail, choice = trail
        choices.append(choice)
    return simulate(segments, choices[::-1], retains=cap is not None)


def _moves(segments: Segments, index: int, in_a_row: int) -> Iterator[tuple[Choice, Cost]]:
    """The choices that are still open."""
    own = segments[index]
    first, has_dropped = own.chosen or Choice()
    may_drop = own.input_bytes and in_a_row < config.LONGEST_GROUP
    ways = (True,) if has_dropped else (False, True) if may_drop else (False,)
    for choice in map(Choice._make, itertools.product(range(first, len(own.options)), ways)):
        yield choice, cost_of(segments, index, in_a_row, choice)


def _fronts(reached: Mapping[int, list[_Partial]], grain: float) -> dict[int, list[_Partial]]:
    """Those that no other beats while it holds less. One that ends in a kept input beats any."""
    fronts: dict[int, list[_Partial]] = {}
    for in_a_row in sorted(reached):
        rivals = fronts.get(0, [])
        front: list[_Partial] = []
        start = passed = 0
        for partial in sorted(reached[in_a_row], key=operator.itemgetter(0, 1)):
            held, rank, _ = partial
            while passed < len(rivals) and rivals[passed][0] <= held:
                passed += 1
            if (front and rank >= front[-1][1]) or (passed and rank >= rivals[passed - 1][1]):
                continue
            if len(front) > 1 and held - start < grain:
                front[-1] = partial
            else:
                front.append(partial)
                start = held
        fronts |= {in_a_row: front} if front else {}
    return fronts
