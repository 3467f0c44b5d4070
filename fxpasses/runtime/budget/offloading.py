"""The host's side of a step: what it has room for, and when each copy back starts."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

from ...liveness.simulator import prefetch_span
from ...liveness.step_model import StepModel
from ...plan import NO_HOST, Host, Schedule
from ..offload import Offloaded
from ..offload.pool import PinnedPool
from .entry import Entry, states_of


def host_of(entries: Sequence[Entry]) -> Host:
    """If graphs have different host budgets, the least holds for all."""
    held = _held_by_pool(entries)
    return min((pool.host(nbytes) for pool, nbytes in held.items()), default=NO_HOST)


def note_left_inputs(entry: Entry) -> None:
    """Only after a call can it be seen which of its inputs the caller has let go of."""
    call = entry.call
    for key, port, trains in call.inputs if entry.pool else ():
        if not (trains and call.chain.is_saved_once(port)) or key in call.left_inputs:
            continue
        state, slots = entry.states[port.saver](), call.chain.slots_of(port.saver, port.node)
        nbytes = call.sized.nbytes[port.node]
        if state and not state.choice.offloads and state.holds_alone(slots, key, nbytes):
            call.left_inputs[key] = port


def reserve(entries: Sequence[Entry], model: StepModel, schedule: Schedule) -> None:
    pools = {entry.call: entry.pool for entry in entries}
    for pool, held in _held_by_pool(entries).items():
        segments = zip(model.places, states_of(entries, model), schedule.offloaded, strict=True)
        wanted = (n for (call, _), state, n in segments if state and pools[call] is pool)
        pool.reserve(sum(wanted) - held)


def place_prefetches(entries: Sequence[Entry], model: StepModel) -> None:
    states, choices = states_of(entries, model), model.choices
    for state in filter(None, states):
        state.prefetches = None
    for place, fetched in enumerate(states):
        span = prefetch_span(model.costs, choices, place) if choices[place].is_prefetched else ()
        if span and fetched and (starter := states[span[-1]]):
            starter.prefetches = weakref.ref(fetched)


def offloaded_by(entry: Entry) -> list[Offloaded]:
    return [state.offloaded for state in entry.alive() if state.offloaded] if entry.pool else []


def _held_by_pool(entries: Sequence[Entry]) -> dict[PinnedPool, int]:
    found: dict[PinnedPool, int] = defaultdict(int)
    for entry in entries:
        if entry.pool is not None:
            found[entry.pool] += sum(each.nbytes for each in offloaded_by(entry))
    return found
