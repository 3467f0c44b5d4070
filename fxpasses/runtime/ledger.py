"""Holding a budget over a step, however many graphs it calls.

No step is foreseen. Whenever more is known, all that waits for backward is planned anew, and
earlier graphs drop what the new plan no longer keeps. That is before each graph runs, once a size
that depends on data is known, when eager code needs room, and when a backward starts.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import _torch
from ..errors import MemoryBudgetError
from ..memory.agenda import Agenda, Call, Outlook
from ..memory.budget import Budget, refusal, within
from ..memory.device import allocated
from ..memory.schedule import Schedule, lowest
from .forms import Visit
from .writes import is_plain

OnPlan = Callable[[Agenda, Budget], None]


@dataclass(eq=False)
class _Entry:
    call: Call
    scope: object  # The compiled call that it is a part of.
    visits: Sequence["weakref.ref[Visit]"] = ()
    on_plan: OnPlan | None = None

    @property
    def waits(self) -> bool:
        return any(ref() for ref in self.visits)


@dataclass
class _Retained:
    """What the backwards that retained the graph have left."""

    gradients: list["weakref.ref[torch.UntypedStorage]"] = field(default_factory=list)
    were_accumulated: bool = False

    def nbytes(self) -> int:
        alive = {id(each): each for ref in self.gradients if (each := ref()) is not None}
        return sum(allocated(each.nbytes(), each.device) for each in alive.values())


class Ledger:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        # It is held while a graph's forward or a segment's backward runs, on whichever thread.
        self.lock = threading.RLock()
        self._entries: list[_Entry] = []
        self._latest: Agenda | None = None  # What is being followed.
        self._forwards: Agenda | None = None  # The latest that was planned in forward.
        self._backwards: set[int] = set()  # Those that have been planned for.
        self._retained = _Retained()
        _every_ledger.add(self)

    def waiting(self, scope: object = None) -> list[Call]:
        """Eager code counts while its compiled call runs, or a graph of that call waits."""
        with self.lock:
            scopes = {scope, *(entry.scope for entry in self._entries if entry.waits)}
            self._entries = [
                entry
                for entry in self._entries
                if (entry.scope in scopes if entry.call.is_eager else entry.waits)
            ]
            if not any(entry.waits for entry in self._entries):
                self._retained, self._backwards = _Retained(), set()
            return [entry.call for entry in self._entries]

    def admit(self, call: Call, scope: object, on_plan: OnPlan, *, breaks: bool) -> list[Visit]:
        """Make room for the call. Nothing is returned if it is no part of a step with a backward.

        What a graph returns at one of Dynamo's `breaks` seldom outlives the compiled call.
        """
        with self.lock:
            if not any(each.has_backward for each in (*self.waiting(scope), call)):
                return []
            if call.course.unbounded and self.budget != "min":
                raise MemoryBudgetError(call.course.unbounded)
            visits: list[Visit] = []
            for remade in call.course.remade:
                visits.append(Visit(self, remade, weakref.ref(visits[-1]) if visits else None))
            self._entries.append(_Entry(call, scope, [*map(weakref.ref, visits)], on_plan))
            self.plan(holds_outputs=not breaks)
            return visits

    def add_eager(self, call: Call, scope: object) -> None:
        with self.lock:
            self.waiting(scope)
            self._entries.append(_Entry(call, scope))

    def withdraw(self, call: Call) -> None:
        with self.lock:
            self._entries = [entry for entry in self._entries if entry.call is not call]

    def plan(self, *, holds_outputs: bool = False, may_hope: bool = True) -> Schedule:
        """In forward. Much of what is alive now may be gone by backward, which then plans again.

        So a step is refused here only if it would not fit even then.
        """
        with self.lock:
            outlook = Outlook(holds_outputs, earlier_gradients=self._retained.nbytes())
            hopeful = [replace(outlook, holds_outputs=False, is_hopeful=True)] if may_hope else []
            self._forwards, schedule = self._plan(outlook, *hopeful)
            self._announce(self._forwards)
            return schedule

    def backward_starts(self) -> None:
        """Each segment calls this before its backward. The first call of a backward plans it."""
        if (task := _torch.tracing.backward_id()) in self._backwards:
            return
        calls, accumulates = self.waiting(), _torch.tracing.backward_accumulates()
        self._backwards.add(task)
        outlook = Outlook(
            is_certain=True,
            retains=_torch.tracing.backward_retains_graph(),
            earlier_gradients=self._retained.nbytes(),
            adds_to_those=accumulates and self._retained.were_accumulated,
        )
        self._retained.were_accumulated |= accumulates and outlook.retains
        agenda = Agenda(calls, outlook)
        if self._latest is None or not agenda.asks_no_more_than(self._latest):
            if within(agenda.stops, self.budget, outlook.retains) is None:
                gc.collect()  # Compiling leaves cycles, which hold the first step's outputs.
            agenda, _ = self._plan(outlook)
        if self._forwards is not None and not (outlook.retains or outlook.earlier_gradients):
            agenda.take_forward_from(self._forwards)
            self._announce(agenda)

    def outlive_backward(self, gradients: Iterable[Any]) -> None:
        storages = (each.untyped_storage() for each in gradients if is_plain(each))
        self._retained.gradients += map(weakref.ref, storages)

    def _plan(self, *outlooks: Outlook) -> tuple[Agenda, Schedule]:
        """By the first outlook under which the step fits."""
        calls, refused = [entry.call for entry in self._entries], []
        for outlook in outlooks:
            agenda, schedule, fits = _planned(calls, outlook, self.budget)
            if fits:
                self._follow(agenda, schedule)
                return agenda, schedule
            refused.append((agenda, schedule))
        agenda, least = refused[0]
        raise MemoryBudgetError(refusal(agenda, least, self.budget), least.peak)

    def _follow(self, agenda: Agenda, schedule: Schedule) -> None:
        for entry, (call, picks) in zip(self._entries, agenda.picks_by_call(schedule), strict=True):
            start = agenda.places.index((call, 0))
            for index, (ref, pick) in enumerate(zip(entry.visits, picks, strict=False)):
                if (visit := ref()) is None:
                    continue
                if index >= call.ran:
                    visit.pick, visit.is_lean = pick, agenda.needs_lean(schedule, start + index)
                elif pick != visit.pick:
                    visit.take(pick)
            call.picks = picks
        self._latest = agenda

    def _announce(self, agenda: Agenda) -> None:
        on_plan = next((each.on_plan for each in reversed(self._entries) if each.on_plan), None)
        if on_plan is not None:
            on_plan(agenda, self.budget)


def _planned(
    calls: Sequence[Call], outlook: Outlook, budget: Budget
) -> tuple[Agenda, Schedule, bool]:
    """Code may take more than the model said, so it plans again until its forms are compiled."""
    while True:
        agenda = Agenda(calls, outlook)
        fitting = within(agenda.stops, budget, outlook.retains)
        schedule = fitting or lowest(agenda.stops, outlook.retains)
        if not sum(call.course.prepare(picks) for call, picks in agenda.picks_by_call(schedule)):
            return agenda, schedule, fitting is not None


_every_ledger: "weakref.WeakSet[Ledger]" = weakref.WeakSet()
_of_thread = threading.local()
_last_used: dict[tuple[Budget, torch.device], Ledger] = {}


def ledger_for(budget: Budget, device: torch.device) -> Ledger:
    """Graphs that are compiled apart share a step if they have one thread, budget and device."""
    own, key = vars(_of_thread).setdefault("ledgers", {}), (budget, device)
    if key not in own:
        # A checkpoint runs its forward again on autograd's thread for the device.
        if _torch.tracing.in_backward() and key in _last_used:
            return _last_used[key]
        own[key] = Ledger(budget)
    _last_used[key] = own[key]
    return own[key]


def waiting_parameters() -> set[int]:
    """The ids of those that a graph of any step has read."""
    entries = (entry for ledger in list(_every_ledger) for entry in ledger._entries)
    return {key for entry in entries if entry.waits for key in entry.call.parameters}
