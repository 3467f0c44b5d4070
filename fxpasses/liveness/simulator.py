"""The peaks and the time of a step, given a choice for each segment.

Forward runs the segments in order, and backward in reverse. So all that a segment has to know of
the earlier ones is how many bytes they hold, and what is in `Earlier`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .. import config
from ..plan import Choice, Cost, Offload, Schedule, SegmentCosts

Segments = tuple[SegmentCosts, ...]


class Earlier(NamedTuple):
    in_a_row: int = 0  # How many segments have just dropped their input.
    offloaded: int = 0  # The bytes that the one before those has on the host.

    def then(self, segment: SegmentCosts, choice: Choice) -> "Earlier":
        if choice.drops_input:
            return Earlier(self.in_a_row + 1, self.offloaded)
        return Earlier(0, offloaded_bytes(segment, choice))


def simulate(segments: Segments, choices: Sequence[Choice], retains: bool = False) -> Schedule:
    """With `retains`, it is for a backward that frees nothing which was saved."""
    costs, earlier = [], Earlier()
    for index, choice in enumerate(choices):
        costs.append(cost_of(segments, index, earlier, choice))
        earlier = earlier.then(segments[index], choice)
    held = [0, *itertools.accumulate(cost.held for cost in costs)]
    forward = [cost.forward and held[i] + cost.forward for i, cost in enumerate(costs)]
    backward = [held[i] + cost.backward for i, cost in enumerate(costs)]
    if retains:
        backward = [held[-1] + extra for extra in map(beyond_held, segments, choices, costs)]
    offloaded, copying, hidden = tuple(map(offloaded_bytes, segments, choices)), 0, 0
    for index, (own, choice, nbytes) in enumerate(zip(segments, choices, offloaded, strict=True)):
        if not (nbytes and own.bus):
            continue
        copying += 2 * (copy := nbytes * own.bus.per_byte)
        if choice.overlaps:
            forward[index + 1] += nbytes if forward[index + 1] else 0
            sent = offloaded_bytes(own, own.chosen or choice)
            hidden += min(sent * own.bus.per_byte, segments[index + 1].forward_time)
        if choice.is_prefetched and (span := prefetch_span(segments, choices, index)):
            backward[span.start : span.stop] = (backward[later] + nbytes for later in span)
            hidden += min(copy, backward_time(segments[span[-1]], choices[span[-1]]))
    time, share = sum(cost.time for cost in costs) - hidden, min(1, hidden / max(1, copying))
    return Schedule(tuple(choices), tuple(forward), tuple(backward), time, offloaded, share)


def cost_of(segments: Segments, index: int, earlier: Earlier, choice: Choice) -> Cost:
    """What a choice adds to the bytes of the earlier segments. A forward that has run adds none.

    Its copies count in full. An input that is counted beside the segments is taken off here once it
    is offloaded, so what is held may be negative.
    """
    own = segments[index]
    held, forward, backward, time = own.options[choice.option]
    forward = 0 if own.chosen else own.beside_forward + own.input_bytes + forward
    if not choice.drops_input:
        held += own.input_bytes - offloaded_bytes(own, choice)
        backward += own.beside_backward + own.input_bytes
        return Cost(held, forward, backward, time + time_of_copies(own, choice))
    # The first of a group to run backward recomputes all of the group's inputs.
    group = segments[index - earlier.in_a_row : index + 1]
    rerun = held + max(each.input_cost.backward for each in group) - own.input_bytes
    inputs = earlier.offloaded + sum(each.input_bytes for each in group)
    backward = own.beside_backward + inputs + max(backward, rerun)
    return Cost(held, forward, backward, time + own.input_cost.time)


def beyond_held(segment: SegmentCosts, choice: Choice, cost: Cost) -> int:
    """What a backward that retains the graph takes here, on top of all that the step holds."""
    return cost.backward - cost.held + segment.options[choice.option].held


def offloaded_bytes(segment: SegmentCosts, choice: Choice) -> int:
    if not choice.offloads:
        return 0
    own = segment.offloadable[choice.option] if choice.offloads is Offload.ALL else 0
    return segment.offloadable_input + own


def time_of_copies(segment: SegmentCosts, choice: Choice) -> int:
    """There and back. What has been sent stays paid for, even if it is then dropped."""
    if not (choice.offloads and segment.bus):
        return 0
    back = offloaded_bytes(segment, choice)
    sent = max(back, offloaded_bytes(segment, segment.chosen or choice))
    time = (sent + back) * segment.bus.per_byte
    return time + int(config.SLOWING_BY_A_COPY * time) + 2 * segment.bus.per_copy


def backward_time(segment: SegmentCosts, choice: Choice) -> int:
    """What a copy can hide behind."""
    whole = segment.options[choice.option].time
    return max(0, whole - segment.forward_time) if segment.forward_time else 0


def group_of(choices: Sequence[Choice], index: int) -> range:
    """The segments whose inputs are recomputed from what this one keeps."""
    later = (i for i in range(index + 1, len(choices)) if not choices[i].drops_input)
    return range(index + 1, next(later, len(choices)))


def prefetch_span(segments: Segments, choices: Sequence[Choice], index: int) -> range:
    """The backwards through which a prefetch takes room. The last of these segments starts it."""
    first = group_of(choices, index).stop
    starters = (i for i in range(first, len(choices)) if segments[i].forward_time)
    return range(first, next(starters, first - 1) + 1)
