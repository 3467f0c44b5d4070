"""Which level each segment of a step takes, by a dynamic program.

Forward runs the segments in order, and backward in reverse. So all that a segment's choice has to
know of the earlier ones is how many bytes they hold.
"""

import functools
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# The most inputs in a row that are made again from one that is kept.
LONGEST_GROUP = 8
# Partial plans that hold within this share of each other count as one.
GRAIN = 1 / 256
POINTS_OF_A_CURVE = 8
MOST_CAPS = 12


class Option(NamedTuple):
    """One level of a segment. Each peak includes what the segment holds."""

    held: int
    forward: int
    backward: int
    time: int


class Pick(NamedTuple):
    level: int = 0
    drops_input: bool = False  # If so, the segment before runs once more to make it.


class Stop(NamedTuple):
    """A segment at its place in a step."""

    options: tuple[Option, ...]
    # What else is alive during its two halves, whatever is picked.
    beside_forward: int = 0
    beside_backward: int = 0
    input_bytes: int = 0  # Of the inputs that the segment before can make again.
    remaking: Option = Option(0, 0, 0, 0)  # Of doing so. Only its backward and its time count.
    # Once forward has run, what has been dropped stays dropped.
    picked: Pick | None = None


class Schedule(NamedTuple):
    picks: tuple[Pick, ...]
    forward: tuple[int, ...]  # The peak of each segment's half.
    backward: tuple[int, ...]
    time: int

    @property
    def peak(self) -> int:
        return max(self.forward + self.backward, default=0)

    @property
    def peak_at(self) -> tuple[bool, int]:
        """Whether it is in forward, and the segment."""
        is_forward = self.peak not in self.backward
        return is_forward, (self.forward if is_forward else self.backward).index(self.peak)


# The bytes held, the rank, and a trail: the one before it, the last pick and that pick's two peaks.
# The rank is the time and the peak, in either order. Plain tuples keep the search quick.
_Partial = tuple[int, tuple[int, int], Any]


@functools.lru_cache(maxsize=4096)
def fastest(stops: tuple[Stop, ...], limit: int, retains: bool = False) -> Schedule | None:
    """None if nothing fits. Of equally fast schedules it takes the lowest.

    With `retains`, it is for a backward that frees nothing which was saved.
    """
    found = (_search(stops, limit, cap, by_time=True) for cap in _caps(stops, retains))
    best = min(filter(None, found), key=lambda each: (each.time, each.peak), default=None)
    return best or (lowest(stops, retains) if lowest(stops, retains).peak <= limit else None)


@functools.lru_cache(maxsize=1024)
def lowest(stops: tuple[Stop, ...], retains: bool = False) -> Schedule:
    found = (_search(stops, math.inf, cap, by_time=False) for cap in _caps(stops, retains))
    return min(filter(None, found), key=lambda each: (each.peak, each.time))


def _caps(stops: tuple[Stop, ...], retains: bool) -> list[int | None]:
    """A backward that retains the graph peaks at all that is held, and one segment's bytes more.

    A cap on the latter leaves a search that again knows only what earlier segments hold.
    """
    if not retains:
        return [None]
    by_stop = [
        [
            _beyond_held(stop, *move)
            for dropped in range(min(index, LONGEST_GROUP) + 1)
            for move in _moves(stops, index, dropped)
        ]
        for index, stop in enumerate(stops)
    ]
    least = max(map(min, by_stop))
    caps = sorted({extra for extras in by_stop for extra in extras if extra >= least})
    return [*dict.fromkeys([*caps[:: -(-len(caps) // MOST_CAPS)], caps[-1]])]


def _beyond_held(stop: Stop, pick: Pick, move: Option) -> int:
    return move.backward - move.held + stop.options[pick.level].held


def tradeoffs(stops: tuple[Stop, ...]) -> list[Schedule]:
    """From the lowest to the fastest. Each is higher and faster than the one before."""
    least, most = lowest(stops).peak, fastest(stops, sys.maxsize)
    assert most is not None
    ratio = most.peak / max(1, least)
    limits = [int(least * ratio ** (i / POINTS_OF_A_CURVE)) for i in range(POINTS_OF_A_CURVE)]
    found: list[Schedule] = []
    for schedule in (*(fastest(stops, limit) for limit in limits), most):
        if schedule and (not found or schedule.time < found[-1].time):
            found = [*(each for each in found if each.peak < schedule.peak), schedule]
    return found


def _search(
    stops: tuple[Stop, ...], limit: float, cap: int | None, *, by_time: bool
) -> Schedule | None:
    grain = GRAIN * sum(stop.options[0].held + stop.input_bytes for stop in stops)
    # By how many segments in a row have dropped their input.
    fronts: dict[int, list[_Partial]] = {0: [(0, (0, 0), None)]}
    for index in range(len(stops)):
        reached: dict[int, list[_Partial]] = defaultdict(list)
        for dropped, front in fronts.items():
            for pick, move in _moves(stops, index, dropped):
                adds, forward, backward, takes = move
                if cap is not None:
                    if _beyond_held(stops[index], pick, move) > cap:
                        continue
                    backward = adds + cap
                need, into = max(forward, backward), reached[(dropped + 1) * pick.drops_input]
                for held, (first, second), trail in front:
                    if (top := held + need) > limit:
                        break
                    if by_time:
                        rank = first + takes, max(second, top)
                    else:
                        rank = max(first, top), second + takes
                    step = trail, pick, forward and held + forward, held + backward
                    into.append((held + adds, rank, step))
        fronts = _fronts(reached, grain)
    partials = [partial for front in fronts.values() for partial in front]
    if not partials:
        return None
    _, rank, trail = min(partials, key=operator.itemgetter(1))
    steps = []
    while trail is not None:
        trail, *last = trail
        steps.append(last)
    picks, forwards, backwards = zip(*reversed(steps), strict=True)
    return Schedule(picks, forwards, backwards, rank[not by_time])


def _moves(stops: tuple[Stop, ...], index: int, dropped: int) -> Iterator[tuple[Pick, Option]]:
    """Each pick, with what it adds to the bytes that earlier segments hold."""
    stop = stops[index]
    so_far = stop.picked or Pick()
    # The first of a group to run backward makes all of the group's inputs again.
    group = stops[index - dropped : index + 1]
    remade = sum(each.input_bytes for each in group)
    remaking = max(each.remaking.backward for each in group)
    for level, option in list(enumerate(stop.options))[so_far.level :]:
        forward = 0 if stop.picked else stop.beside_forward + stop.input_bytes + option.forward
        if not so_far.drops_input:
            backward = stop.beside_backward + stop.input_bytes + option.backward
            held = option.held + stop.input_bytes
            yield Pick(level), Option(held, forward, backward, option.time)
        if stop.input_bytes and (so_far.drops_input or dropped < LONGEST_GROUP):
            own = max(option.backward, option.held + remaking - stop.input_bytes)
            backward, time = stop.beside_backward + remade + own, option.time + stop.remaking.time
            yield Pick(level, True), Option(option.held, forward, backward, time)


def _fronts(reached: Mapping[int, list[_Partial]], grain: float) -> dict[int, list[_Partial]]:
    """Those that no other beats while it holds less. One that ends in a kept input beats any."""
    fronts: dict[int, list[_Partial]] = {}
    for dropped in sorted(reached):
        rivals = fronts.get(0, [])
        front: list[_Partial] = []
        start = passed = 0
        for partial in sorted(reached[dropped], key=operator.itemgetter(0, 1)):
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
        fronts |= {dropped: front} if front else {}
    return fronts
