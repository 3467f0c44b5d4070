"""Holding a budget over a step, however many graphs it calls.

No step is foreseen. Before each graph runs, all that waits for backward is planned anew together
with it, and earlier graphs drop what the new plan no longer keeps.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from ..errors import MemoryBudgetError
from ..memory.agenda import Agenda, Call
from ..memory.budget import Budget, refusal, within
from ..memory.course import Course
from ..memory.schedule import Schedule, lowest
from .forms import Visit, visiting


class Ledger:
    def __init__(self) -> None:
        self._waiting: list[tuple[Call, list[weakref.ref[Visit]]]] = []
        self._lock = threading.RLock()

    def admit(self, call: Call, budget: Budget) -> tuple[list[Visit], Agenda] | None:
        """Make room for the call. None if it is no part of a step with a backward."""
        with self._lock:
            self._waiting = [each for each in self._waiting if any(ref() for ref in each[1])]
            if not (self._waiting or any(menu.num_saved for menu in call.course.menus)):
                return None
            agenda, schedule = _planned([*(earlier for earlier, _ in self._waiting), call], budget)
            *others, (_, call.picks) = agenda.picks_by_call(schedule)
            for (earlier, picks), (_, refs) in zip(others, self._waiting, strict=True):
                for ref, old, new in zip(refs, earlier.picks or (), picks, strict=True):
                    if new != old and (visit := ref()) is not None:
                        visit.take(new)
                earlier.picks = picks
            visits = _visits(call, agenda, schedule)
            self._waiting.append((call, list(map(weakref.ref, visits))))
            return visits, agenda


def _planned(calls: Sequence[Call], budget: Budget) -> tuple[Agenda, Schedule]:
    """Code may take more than the model said, so it plans again until its forms are compiled."""
    while True:
        agenda = Agenda(calls)
        fitting = within(agenda.stops, budget)
        schedule = fitting or lowest(agenda.stops)
        if not sum(call.course.prepare(picks) for call, picks in agenda.picks_by_call(schedule)):
            break
    if fitting is None:
        raise MemoryBudgetError(refusal(agenda, schedule, budget), schedule.peak)
    return agenda, schedule


def _visits(call: Call, agenda: Agenda, schedule: Schedule) -> list[Visit]:
    visits: list[Visit] = []
    count = len(call.sized.stops)
    halves = zip(agenda.stops[-count:], schedule.forward[-count:], strict=True)
    for index, (pick, (stop, planned)) in enumerate(zip(call.picks or (), halves, strict=True)):
        whole = planned - stop.options[pick.level].forward + call.sized.whole_forward[index]
        has_lean = call.course.menus[index].levels[pick.level].lean_forward is not None
        earlier = weakref.ref(visits[-1]) if visits else None
        is_lean = has_lean and whole > schedule.peak
        visits.append(Visit(pick, is_lean, call.course.remade[index], earlier))
    return visits


# Graphs that are compiled apart share a step if they have the same budget and device.
_ledgers: dict[tuple[Budget, torch.device], Ledger] = defaultdict(Ledger)


@dataclass
class WithinBudget:
    """What runs in place of one of Dynamo's graphs."""

    function: Callable[..., Any]
    course: Course
    budget: Budget
    on_plan: Callable[[Agenda, Budget], None]

    def __call__(self, *args: Any) -> Sequence[Any]:
        if _torch.dynamo.is_ddp_bucket():  # DDP is trying it on fake tensors.
            return self.function(*args)
        call = Call(self.course, args)
        admitted = _ledgers[self.budget, self.course.device].admit(call, self.budget)
        if admitted is None:
            return self.function(*args)
        visits, agenda = admitted
        self.on_plan(agenda, self.budget)
        pairs = zip(visits, self.course.menus, strict=True)
        with visiting([None if call.is_hooked else v for v, menu in pairs if menu.num_saved]):
            results = self.function(*args)
        call.returned(dict(enumerate(results)))
        return results
