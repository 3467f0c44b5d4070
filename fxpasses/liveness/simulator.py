"""The peaks and the time of a step, given a choice for each segment.

Forward runs the segments in order, and backward in reverse. So all that a segment has to know of
the earlier ones is how many bytes they hold, and how many in a row have dropped their input.
"""

import itertools
from collections.abc import Sequence

from ..plan import Choice, Cost, Schedule, SegmentCosts

Segments = tuple[SegmentCosts, ...]


def simulate(segments: Segments, choices: Sequence[Choice], retains: bool = False) -> Schedule:
    """With `retains`, it is for a backward that frees nothing which was saved."""
    costs, in_a_row = [], 0
    for index, choice in enumerate(choices):
        costs.append(cost_of(segments, index, in_a_row, choice))
        in_a_row = (in_a_row + 1) * choice.drops_input
    held = [0, *itertools.accumulate(cost.held for cost in costs)]
    forward = (cost.forward and held[i] + cost.forward for i, cost in enumerate(costs))
    backward = (held[i] + cost.backward for i, cost in enumerate(costs))
    if retains:
        backward = (held[-1] + extra for extra in map(beyond_held, segments, choices, costs))
    return Schedule(tuple(choices), tuple(forward), tuple(backward), sum(c.time for c in costs))


def cost_of(segments: Segments, index: int, in_a_row: int, choice: Choice) -> Cost:
    """What a choice adds to the bytes of the earlier segments. A forward that has run adds none."""
    own = segments[index]
    held, forward, backward, time = own.options[choice.option]
    forward = 0 if own.chosen else own.beside_forward + own.input_bytes + forward
    if not choice.drops_input:
        backward += own.beside_backward + own.input_bytes
        return Cost(held + own.input_bytes, forward, backward, time)
    # The first of a group to run backward recomputes all of the group's inputs.
    group = segments[index - in_a_row : index + 1]
    rerun = held + max(each.input_cost.backward for each in group) - own.input_bytes
    backward = own.beside_backward + sum(each.input_bytes for each in group) + max(backward, rerun)
    return Cost(held, forward, backward, time + own.input_cost.time)


def beyond_held(segment: SegmentCosts, choice: Choice, cost: Cost) -> int:
    """What a backward that retains the graph takes here, on top of all that the step holds."""
    return cost.backward - cost.held + segment.options[choice.option].held
