"""Holding a budget over a step, however many graphs it calls.

No step is foreseen. Whenever more is known, all that waits for backward is planned anew, and
earlier graphs drop or offload what the new plan no longer keeps. That is before a graph runs, once
a size that depends on data is known, when eager code needs room, and when a backward starts.
"""

import gc
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ... import _torch, config
from ...errors import MemoryBudgetError
from ...liveness.calls import Call, ExpectedCall
from ...liveness.lifetimes import END, allocated
from ...liveness.simulator import simulate
from ...liveness.step_model import Assumptions, StepModel
from ...ops.dispatch import is_plain
from ...plan import Schedule
from ...planning.budget import Budget
from ...planning.refusal import refusal
from ...planning.solver import lowest, within
from ..offload.pool import PinnedPool
from .auto import AutoBudget
from .entry import Entry, OnPlan, states_of
from .offloading import host_of, note_left_inputs, offloaded_by, place_prefetches, reserve
from .segment_state import SegmentState


@dataclass
class _Retained:
    """What the backwards that retained the graph have left."""

    gradients: list["weakref.ref[torch.UntypedStorage]"] = field(default_factory=list)

    def nbytes(self) -> int:
        alive = {id(each): each for ref in self.gradients if (each := ref()) is not None}
        return sum(allocated(each.nbytes(), each.device) for each in alive.values())


class BudgetManager:
    def __init__(self, budget: Budget, device: torch.device) -> None:
        self.budget = budget
        self.limit = budget  # What `"auto"` came to for the latest plan.
        self._auto = AutoBudget(device) if budget == "auto" else None
        # It is held while a graph's forward or a segment's backward runs, on whichever thread.
        self.lock = threading.RLock()
        self._entries: list[Entry] = []
        self._planned_peak = 0
        # How high forward may go with no new plan, and a bound on what is alive now.
        self._ceiling = self._level = 0
        self.is_behind = False  # Whether anything has run since the last plan, on a claim.
        self._backwards: set[int] = set()  # Those that have been planned for.
        self._retained = _Retained()
        self._has_reloaded = False
        _every_manager.add(self)

    def waiting(self, scope: object = None) -> list[Call]:
        """Eager code counts while its compiled call runs, or a graph of that call waits."""
        with self.lock:
            scopes = {scope, *(entry.scope for entry in self._entries if entry.waits)}
            eager = {each for each in self._entries if each.call.is_eager and each.scope in scopes}
            self._entries = [entry for entry in self._entries if entry.waits or entry in eager]
            if not any(entry.waits for entry in self._entries):
                self._retained, self._backwards = _Retained(), set()
            return [entry.call for entry in self._entries]

    def bounds(self, calls: Sequence[Call]) -> bool:
        """Graphs with no backward have one way to run, which only a size can refuse."""
        return isinstance(self.budget, int) or any(call.has_backward for call in calls)

    def admit(
        self, call: Call, scope: object, on_plan: OnPlan | None, pool: PinnedPool | None
    ) -> list[SegmentState]:
        """Nothing is returned if there is nothing to plan."""
        with self.lock:
            if not self.bounds([*self.waiting(scope), call]):
                return []
            if call.chain.symbols.unbounded and self.budget != "min":
                raise MemoryBudgetError(call.chain.symbols.unbounded)
            states: list[SegmentState] = []
            for droppable in call.chain.droppable:
                earlier = weakref.ref(states[-1]) if states else None
                states.append(SegmentState(self._run_backward, droppable, earlier, pool))
            self._add(Entry(call, scope, [*map(weakref.ref, states)], on_plan, pool))
            return states

    def add_eager(self, call: Call, scope: object) -> None:
        with self.lock:
            self.waiting(scope)
            self._add(Entry(call, scope))

    def withdraw(self, call: Call) -> None:
        with self.lock:
            for entry in (entry for entry in self._entries if entry.call is call):
                for state in entry.alive():
                    state.offloaded = None
            self._entries = [entry for entry in self._entries if entry.call is not call]

    def plan(self, *, holds_outputs: bool = False, may_hope: bool = True) -> Schedule:
        """In forward. Much of what is alive now may be gone by backward, which then plans again.

        So a step is refused here only if it would not fit even then.
        """
        with self.lock:
            likely = Assumptions(holds_outputs, earlier_gradients=self._retained.nbytes())
            hopeful = [replace(likely, holds_outputs=False, is_hopeful=True)] if may_hope else []
            return self._plan(likely, *hopeful)

    def claim(self, call: Call, nbytes: int) -> bool:
        """Whether forward can take so many more bytes before it is planned again.

        Planning takes longer with each call, so a step of many waits until it has to.
        """
        self._level += nbytes
        fits = len(self._entries) > config.MOST_CALLS_PLANNED_EACH and self._level <= self._ceiling
        if fits:
            self.is_behind, call.planned_forward = True, [(self._level, 0)] * len(call.choices)
        return fits

    def leave_room(self, nbytes: int) -> None:
        """For code that will run unwatched before backward. A guess refuses no step."""
        with self.lock:
            if (calls := self.waiting()) and self.budget != "min":
                self._follow(*self._solved([*calls, ExpectedCall(nbytes)], Assumptions()))

    def _add(self, entry: Entry) -> None:
        if self._auto and not self._entries:
            self._auto.measure()
        self._evict()
        self._entries.append(entry)

    def _evict(self) -> None:
        """A backward may have fetched tensors for a segment that it then did not reach."""
        if self._has_reloaded:
            self._has_reloaded = False
            for offloaded in (each for entry in self._entries for each in offloaded_by(entry)):
                offloaded.evict()

    def _run_backward(self, state: SegmentState, inputs: list[Any]) -> Any:
        with self.lock:
            if (task := _torch.backward_id()) not in self._backwards:
                self._put_last(state)
                self._plan_backward(task)
            state.restore()
            self._has_reloaded |= state.offloaded is not None
            if (upcoming := state.prefetches and state.prefetches()) and upcoming.offloaded:
                self._has_reloaded = True
                upcoming.offloaded.reload()
            assert state.variants is not None
            gradients = state.variants.backward(state.choice.option)(inputs)
            if _torch.backward_retains_graph():
                state.drop(state.choice)  # What was recomputed or reloaded would stay too.
                storages = (each.untyped_storage() for each in gradients if is_plain(each))
                self._retained.gradients += map(weakref.ref, storages)
            return gradients

    def _put_last(self, first: SegmentState) -> None:
        """Backward starts there, so later calls that still wait are held until it is over."""
        own = next((entry for entry in self._entries if first in entry.alive()), None)
        later = self._entries[self._entries.index(own) + 1 :] if own else []
        passed = {entry.scope for entry in later if entry.waits} - {own and own.scope}
        self._entries.sort(key=lambda entry: not (entry.scope in passed and entry in later))

    def _plan_backward(self, task: int) -> None:
        calls = self.waiting()
        self._backwards.add(task)
        self._evict()
        certain = Assumptions(
            is_certain=True,
            retains=_torch.backward_retains_graph(),
            earlier_gradients=self._retained.nbytes(),
            accumulates=_torch.backward_accumulates(),
            reuses_freed=self._auto is not None,
            host=host_of(self._entries),
        )
        model = StepModel(calls, certain)
        limit = self.limit if isinstance(self.limit, int) else self._planned_peak
        if simulate(model.costs, model.choices, certain.retains).peak <= limit:
            self._announce(model)
        else:
            if within(model.costs, self.limit, certain.retains, certain.host) is None:
                gc.collect()  # Compiling leaves cycles, which hold the first step's outputs.
            # Another backward will follow one that retains the graph, so leave room if possible.
            left = certain.earlier_gradients + (model.gradient_bytes() if certain.retains else 0)
            self._plan(replace(certain, earlier_gradients=left), certain)
        if certain.host.limit:
            place_prefetches(self._entries, model)
        if self._auto:
            self._auto.backward_starts(model, limit)

    def _plan(self, *alternatives: Assumptions) -> Schedule:
        """By the first of these under which the step fits."""
        calls, refused = [entry.call for entry in self._entries], []
        for assumptions in dict.fromkeys(alternatives):
            model, schedule = self._solved(calls, assumptions)
            if not isinstance(self.limit, int) or schedule.peak <= self.limit:
                self._follow(model, schedule)
                return schedule
            refused.append((model, schedule))
        model, least = refused[0]
        raise refusal(model, least, self.budget, int(self.limit))

    def _solved(self, calls: list[Call], known: Assumptions) -> tuple[StepModel, Schedule]:
        """Code may take more than the model said, so it plans until its variants are compiled."""
        for entry in self._entries:
            note_left_inputs(entry)
        known = replace(known, host=host_of(self._entries))
        while True:
            model = StepModel(calls, known)
            aim, most = self._auto.limits(model) if self._auto else (self.budget, self.budget)
            fitting = within(model.costs, aim, known.retains, known.host)
            schedule = fitting or lowest(model.costs, known.retains, known.host)
            self.limit = aim if fitting else most
            choices = iter(schedule.choices)
            if not sum(call.prepare([next(choices) for _ in call.choices]) for call in calls):
                return model, schedule

    def _follow(self, model: StepModel, schedule: Schedule) -> None:
        reserve(self._entries, model, schedule)  # It may refuse, so nothing has changed yet.
        changed = []
        for place, state in enumerate(states_of(self._entries, model)):
            (call, index), choice = model.places[place], schedule.choices[place]
            if state is None:
                continue
            if index >= call.ran:
                state.choice, state.is_lean = choice, model.needs_lean(schedule, place)
            elif choice != state.choice:
                state.drop(choice)
                changed.append(state)
            elif state.offloaded:
                state.offloaded.wait()  # The new plan has no room for a copy that is under way.
            state.to_offload = call.offloaded_slots(index, choice) if state.pool else ()
        model.adopt(schedule)
        for state in changed:  # Only now, since what another has dropped may make its room.
            state.offload()
        self._planned_peak, self.is_behind = schedule.peak, False
        self._ceiling = (
            self.limit if isinstance(self.limit, int) else max(schedule.forward, default=0)
        )
        is_running = model.calls and model.calls[-1].ran == 0
        self._level = max(schedule.forward[-1], schedule.backward[-1]) if is_running else END
        if self._auto:
            self._auto.planned(model, schedule.peak)
        self._announce(model)

    def _announce(self, model: StepModel) -> None:
        on_plan = next((each.on_plan for each in reversed(self._entries) if each.on_plan), None)
        if on_plan is not None:
            on_plan(model, self.limit)


_every_manager: "weakref.WeakSet[BudgetManager]" = weakref.WeakSet()
_of_thread = threading.local()
_last_used: dict[tuple[Budget, torch.device], BudgetManager] = {}


def manager_for(budget: Budget, device: torch.device) -> BudgetManager:
    """Graphs that are compiled apart share a step if they have one thread, budget and device."""
    own, key = vars(_of_thread).setdefault("managers", {}), (budget, device)
    if key not in own:
        # A checkpoint runs its forward again on autograd's thread for the device.
        if _torch.tracing.in_backward() and key in _last_used:
            return _last_used[key]
        own[key] = BudgetManager(budget, device)
    _last_used[key] = own[key]
    return own[key]


def waiting_parameters() -> set[int]:
    """The ids of those that a graph of any step has read."""
    entries = (entry for manager in list(_every_manager) for entry in manager._entries)
    return {
        key
        for entry in entries
        if entry.waits or entry.call.is_eager
        for key in entry.call.parameters
    }
