"""A call that a budget manager keeps track of."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...liveness.calls import Call
from ...liveness.step_model import StepModel
from ...planning.budget import Budget
from ..offload.pool import PinnedPool
from .segment_state import SegmentState

# It hears of each plan, which the model's calls have just adopted.
OnPlan = Callable[[StepModel, Budget], None]


@dataclass(eq=False)
class Entry:
    call: Call
    scope: object  # The compiled call that it is a part of.
    states: Sequence["weakref.ref[SegmentState]"] = ()
    on_plan: OnPlan | None = None
    pool: PinnedPool | None = None

    @property
    def waits(self) -> bool:
        return any(ref() for ref in self.states)

    def alive(self) -> list[SegmentState]:
        return [state for ref in self.states if (state := ref())]


def states_of(entries: Iterable[Entry], model: StepModel) -> list[SegmentState | None]:
    """For each of the model's segments. Eager code has none, nor has a finished backward."""
    refs = {entry.call: entry.states for entry in entries}
    return [refs[call][index]() if refs.get(call) else None for call, index in model.places]
