"""Which choice each segment of a step takes, within the device's memory and the host's."""

import functools
import math
import sys

from .. import config
from ..liveness.simulator import Segments
from ..plan import NO_HOST, Host, Schedule
from .budget import Budget
from .search import Goal, search


def within(
    segments: Segments, budget: Budget, retains: bool = False, host: Host = NO_HOST
) -> Schedule | None:
    limit = budget if isinstance(budget, int) else lowest(segments, retains, host).peak
    return fastest(segments, limit, retains, host)


def fastest(
    segments: Segments, limit: int, retains: bool = False, host: Host = NO_HOST
) -> Schedule | None:
    """None if nothing fits. Of equally fast schedules it takes the lowest.

    The one that it would take with no host always competes, so a host never makes it slower.
    """
    best = functools.partial(search, segments, limit, retains)
    found = [best(Goal.TIME) or _if_within(lowest(segments, retains), limit)]
    ideal = sum(min(option.time for option in each.options) for each in segments)
    if host.limit and not (found[0] and (host.is_sparing or found[0].time <= ideal)):
        ample = None if host.is_sparing else best(Goal.TIME, math.inf)
        if ample and ample.host_bytes <= host.limit:
            found.append(ample)
        elif ample or host.is_sparing:
            found.append((ample and best(Goal.TIME, host.limit)) or best(Goal.HOST, host.limit))
        found += [] if any(found) else [_if_within(lowest(segments, retains, host), limit)]
    return min(filter(None, found), key=lambda each: (each.time, each.peak), default=None)


def lowest(segments: Segments, retains: bool = False, host: Host = NO_HOST) -> Schedule:
    plain = search(segments, math.inf, retains, Goal.PEAK)
    ample = search(segments, math.inf, retains, Goal.PEAK, math.inf) if host.limit else plain
    assert plain is not None and ample is not None
    if ample.peak >= plain.peak:
        return plain
    if ample.host_bytes <= host.limit and not host.is_sparing:
        return ample
    # The least that the host needs falls as the limit rises, so the limit can be bisected.
    best, fails, limit = plain, ample.peak - 1, ample.peak
    while best.peak - fails > max(1, config.GRAIN * best.peak):
        found = search(segments, limit, retains, Goal.HOST, host.limit)
        best, fails = (found, fails) if found else (best, limit)
        limit = (fails + best.peak) // 2
    return best


def tradeoffs(segments: Segments, retains: bool = False, host: Host = NO_HOST) -> list[Schedule]:
    """From the lowest to the fastest. Each is higher and faster than the one before."""
    least, most = lowest(segments, retains, host).peak, fastest(segments, sys.maxsize, retains)
    assert most is not None
    ratio, count = most.peak / max(1, least), config.POINTS_OF_A_CURVE
    limits = [int(least * ratio ** (i / count)) for i in range(count)]
    found: list[Schedule] = []
    for schedule in (*(fastest(segments, limit, retains, host) for limit in limits), most):
        if schedule and (not found or schedule.time < found[-1].time):
            found = [*(each for each in found if each.peak < schedule.peak), schedule]
    return found


def _if_within(schedule: Schedule, limit: int) -> Schedule | None:
    """The search is coarse, and may miss a limit that the lowest schedule just meets."""
    return schedule if schedule.peak <= limit else None
