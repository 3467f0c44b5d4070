"""The dynamic program over the bytes that are held. It knows options only by bytes and time."""

import enum
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import config
from ..liveness.simulator import (
    Earlier,
    Segments,
    backward_time,
    beyond_held,
    cost_of,
    offloaded_bytes,
    prefetch_span,
    simulate,
    time_of_copies,
)
from ..plan import Choice, Cost, Offload, Schedule

# The bytes held, the rank, the bytes on the host, and a trail: the one before it and the last
# choice. Plain tuples keep the search quick.
_Partial = tuple[int, tuple[int, int], int, Any]
# Partial schedules compete only if they end alike, and have filled about as much of the host.
_Kind = tuple[Earlier, int]


class Goal(enum.Enum):
    """What is to be least."""

    TIME = enum.auto()
    PEAK = enum.auto()
    HOST = enum.auto()


@functools.lru_cache(maxsize=4096)
def search(
    segments: Segments, limit: float, retains: bool, goal: Goal, host: float = 0
) -> Schedule | None:
    """The best that it finds within both limits. With no `host` it offloads nothing more."""
    program = _Program(segments, limit, goal, host)
    found = filter(None, map(program.run, program.caps() if retains else [None]))
    overlapped = (_overlapped(segments, each, limit, retains) for each in found)
    first = {Goal.TIME: "time", Goal.PEAK: "peak", Goal.HOST: "host_bytes"}[goal]
    return min(overlapped, key=operator.attrgetter(first, "time", "peak"), default=None)


@dataclass
class _Program:
    segments: Segments
    limit: float
    goal: Goal
    host: float

    def __post_init__(self) -> None:
        inputs = [each.offloadable_input if each.bus else 0 for each in self.segments]
        # Inputs cost most to recompute, so the host keeps room for those that are still to come.
        self._later_inputs = [*itertools.accumulate(reversed(inputs), initial=0)][-2::-1]
        self._takes_all_inputs = self.goal is not Goal.HOST and sum(inputs) <= self.host
        whole = sum(each.options[0].held + each.input_bytes for each in self.segments)
        self._grain = config.GRAIN * whole
        if self.host and self.limit < math.inf:
            self._grain = max(self._grain, config.GRAIN_WITH_A_HOST * self.limit)
        is_rationed = self.goal is Goal.TIME and 0 < self.host < math.inf
        self._host_grain = self.host / config.LEVELS_OF_THE_HOST if is_rationed else math.inf

    def caps(self) -> list[int | None]:
        """A backward that retains the graph peaks at all that is held, and one segment's more.

        A cap on the latter leaves a search that again knows only what earlier segments hold.
        """
        by_segment, most = [], 0
        for index, segment in enumerate(self.segments):
            groups = itertools.product(range(min(index, config.LONGEST_GROUP) + 1), {0, most})
            moves = (move for each in groups for move in self._moves(index, Earlier(*each)))
            by_segment.append([beyond_held(segment, *move) for move in moves])
            if segment.bus:
                most = max(most, segment.offloadable_input + max(segment.offloadable))
        least = max(map(min, by_segment))
        caps = sorted({extra for extras in by_segment for extra in extras if extra >= least})
        return [*dict.fromkeys([*caps[:: -(-len(caps) // config.MOST_CAPS)], caps[-1]])]

    def run(self, cap: int | None) -> Schedule | None:
        fronts: dict[_Kind, list[_Partial]] = {(Earlier(), 0): [(0, (0, 0), 0, None)]}
        for index, segment in enumerate(self.segments):
            reached: dict[_Kind, list[_Partial]] = defaultdict(list)
            moves = {earlier: [*self._moves(index, earlier)] for earlier in dict(fronts.keys())}
            for kind, front in fronts.items():
                for choice, cost in moves[kind[0]]:
                    if cap is None or beyond_held(segment, choice, cost) <= cap:
                        self._extend(front, kind, (index, choice, cost), cap, reached)
            fronts = _fronts(reached, self._grain)
        partials = [partial for front in fronts.values() for partial in front]
        if not partials:
            return None
        trail, choices = min(partials, key=operator.itemgetter(1))[3], []
        while trail is not None:
            trail, choice = trail
            choices.append(choice)
        return simulate(self.segments, choices[::-1], retains=cap is not None)

    def _extend(
        self,
        front: list[_Partial],
        kind: _Kind,
        move: tuple[int, Choice, Cost],
        cap: int | None,
        reached: Mapping[_Kind, list[_Partial]],
    ) -> None:
        (earlier, level), (index, choice, (adds, forward, backward, price)) = kind, move
        segment, limit = self.segments[index], self.limit
        backward = backward if cap is None else adds + cap
        need, sent = max(forward, backward), offloaded_bytes(segment, choice)
        gains = self._hidden(index, earlier, choice) if earlier.offloaded else None
        room, then = self._room(index, choice) if sent else 0, earlier.then(segment, choice)
        into = reached[then, level]
        by_time, by_peak = self.goal is Goal.TIME, self.goal is Goal.PEAK
        for held, (first, second), host, trail in front:
            if (top := held + need) > limit:
                break
            takes = price
            if gains:
                spare = limit - held - earlier.offloaded
                takes -= gains[0] * (forward <= spare) + gains[1] * (backward <= spare)
            if sent:
                if (host := host + sent) > room:
                    continue
                into = reached[then, int(host / self._host_grain)]
            if by_time:
                rank = first + takes, max(second, top)
            else:
                rank = max(first, top) if by_peak else host, second + takes
            into.append((held + adds, rank, host, (trail, choice)))

    def _moves(self, index: int, earlier: Earlier) -> Iterator[tuple[Choice, Cost]]:
        """The choices that are still open."""
        own = self.segments[index]
        first, has_dropped, least, *_ = own.chosen or Choice()
        most = Offload.ALL if own.bus and self.host else least
        may_drop = own.input_bytes and earlier.in_a_row < config.LONGEST_GROUP and not least
        if may_drop and most and self._takes_all_inputs and own.offloadable_input:
            may_drop = own.input_cost.time < time_of_copies(own, Choice(offloads=Offload.INPUT))
        for option in range(first, len(own.options)):
            kept = (Choice(option, False, each) for each in Offload if least <= each <= most)
            # Of those that offload the same bytes, the first will do.
            distinct = {offloaded_bytes(own, each): each for each in reversed([*kept])}
            choices = [] if has_dropped else [*reversed(distinct.values())]
            for choice in choices + [Choice(option, True)] * bool(has_dropped or may_drop):
                yield choice, cost_of(self.segments, index, earlier, choice)

    def _room(self, index: int, choice: Choice) -> float:
        """How full the host may be after this choice."""
        if not self.host:
            return math.inf  # It is there already.
        chosen = self.segments[index].chosen or Choice()
        takes_more = chosen.offloads < choice.offloads == Offload.ALL and self.goal is Goal.TIME
        return self.host - self._later_inputs[index] * takes_more

    def _hidden(self, index: int, earlier: Earlier, choice: Choice) -> tuple[int, int]:
        """What this segment's two halves can hide of an earlier one's copies, if there is room."""
        own, sender = self.segments[index], self.segments[index - earlier.in_a_row - 1]
        assert sender.bus is not None
        copy = earlier.offloaded * sender.bus.per_byte
        forward = 0 if earlier.in_a_row or sender.chosen else own.forward_time
        # Past eager code a prefetch starts in some later segment, which is taken to be as long.
        beside = backward_time(own, choice) or backward_time(sender, Choice())
        return min(copy, forward), 0 if choice.drops_input else min(copy, beside)


def _fronts(reached: Mapping[_Kind, list[_Partial]], grain: float) -> dict[_Kind, list[_Partial]]:
    """One that ends in a kept input also beats those that drop, or fill more of the host."""
    fronts: dict[_Kind, list[_Partial]] = {}
    kept: dict[int, list[_Partial]] = defaultdict(list)  # By what the last segment has offloaded.
    for kind in sorted(reached, key=operator.itemgetter(1, 0)):
        in_a_row, offloaded = kind[0]
        if front := _unbeaten(reached[kind], kept[0 if in_a_row else offloaded], grain):
            fronts[kind] = front
            if not in_a_row:
                lower = kept[offloaded]
                kept[offloaded] = _unbeaten([*lower, *front], [], 0) if lower else front
    return fronts


def _unbeaten(partials: list[_Partial], rivals: list[_Partial], grain: float) -> list[_Partial]:
    """Those that no other beats while it holds less."""
    front: list[_Partial] = []
    start = passed = 0
    for partial in sorted(partials, key=operator.itemgetter(0, 1)):
        held, rank, _, _ = partial
        while passed < len(rivals) and rivals[passed][0] <= held:
            passed += 1
        if (front and rank >= front[-1][1]) or (passed and rank >= rivals[passed - 1][1]):
            continue
        if len(front) > 1 and held - start < grain:
            front[-1] = partial
        else:
            front.append(partial)
            start = held
    return front


def _overlapped(segments: Segments, plain: Schedule, limit: float, retains: bool) -> Schedule:
    """With each copy beside its neighbour's compute, wherever the limit has room for that."""
    if not plain.host_bytes:
        return plain
    limit = plain.peak if limit == math.inf else limit
    choices, backward = list(plain.choices), list(plain.backward)
    for index, nbytes in ((i, nbytes) for i, nbytes in enumerate(plain.offloaded) if nbytes):
        if chosen := segments[index].chosen:
            overlaps = chosen.overlaps
        else:
            has_next = index + 1 < len(segments) and segments[index + 1].forward_time > 0
            overlaps = has_next and plain.forward[index + 1] + nbytes <= limit
        span = prefetch_span(segments, choices, index)
        is_prefetched = bool(span) and all(backward[later] + nbytes <= limit for later in span)
        for later in span if is_prefetched else ():
            backward[later] += nbytes
        choices[index] = choices[index]._replace(overlaps=overlaps, is_prefetched=is_prefetched)
    return simulate(segments, choices, retains)
