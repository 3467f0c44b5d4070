"""Counting what Dynamo leaves eager inside a compiled call against that call's budget."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from ... import _torch
from ...errors import MemoryBudgetError
from ...graph.describe import running_source
from ...liveness.calls import EagerCall
from ...ops.dispatch import EagerMode, new_tensors, plain_tensors
from ...planning.budget import Budget
from ...scoped import setting
from .manager import BudgetManager, manager_for
from .result_sizes import bytes_of_results


class _Watcher(EagerMode):
    """Graphs that wait for backward make room before each operator allocates, while they can.

    A refusal waits for the end of the user's line, so that it can tell what all of it takes.
    """

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.scope, self.is_paused = object(), False
        self._budget = budget
        self._calls: dict[torch.device, EagerCall] = {}  # Since the last graph.
        self._managers: set[BudgetManager] = set()
        self._planned_up_to: dict[torch.device, int] = {}
        self._over: tuple[str, torch.device] | None = None  # The line at which it did not fit.

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.is_paused:
            return op(*args, **kwargs)
        if _torch.tracing.in_backward():  # The call runs a whole step, and that forward is over.
            self.scope, self._calls = object(), {}
            return op(*args, **kwargs)
        line = running_source()
        if self._over is not None and self._over[0] != line:
            self.refuse_if_over()
        for device, nbytes in bytes_of_results(op, args, kwargs).items():
            self._call_on(device).expect(nbytes)
            self._make_room(device, line)
        result = op(*args, **kwargs)
        operands = plain_tensors((args, kwargs))
        is_recorded = torch.is_grad_enabled() or _torch.state.in_custom_function()
        trained = [each for each in operands if each.requires_grad and is_recorded]
        for tensor in new_tensors(result, operands):
            if not tensor.is_meta:
                self._call_on(tensor.device).count(tensor, trained, line)
                self._make_room(tensor.device, line)
        return result

    def refuse_if_over(self) -> None:
        over, self._over = self._over, None
        if over is not None:
            manager_for(self._budget, over[1]).plan()

    def close_stretch(self) -> None:
        self.refuse_if_over()
        for call in self._calls.values():
            call.ran = 1
        self._calls = {}

    def call_ends(self) -> None:
        """Its locals are gone, so what is still alive is what eager code's backward holds."""
        self.close_stretch()
        for manager in self._managers:
            if any(call.is_eager and call.has_backward for call in manager.waiting(self.scope)):
                manager.plan(may_hope=False)

    def _call_on(self, device: torch.device) -> EagerCall:
        if device not in self._calls:
            self._calls[device], self._planned_up_to[device] = EagerCall(), 0
            self._managers.add(manager := manager_for(self._budget, device))
            manager.add_eager(self._calls[device], self.scope)
        return self._calls[device]

    def _make_room(self, device: torch.device, line: str) -> None:
        call = self._calls[device]
        if call.need <= self._planned_up_to[device] or self._over is not None:
            return
        manager = manager_for(self._budget, device)
        if manager.bounds(manager.waiting(self.scope)):
            try:
                schedule = manager.plan()
            except MemoryBudgetError:
                if self._budget == "auto":  # There the memory is really gone.
                    raise
                self._over = line, device
            else:
                room = int(manager.limit) - max(schedule.forward[-1], schedule.backward[-1])
                self._planned_up_to[device] = call.need + room


_watcher = contextvars.ContextVar[_Watcher | None]("fxpasses_eager_code", default=None)


@contextlib.contextmanager
def around_compiled_call(budget: Budget | None) -> Iterator[None]:
    """Past its limit of recompiles Dynamo would run everything eagerly, so that is lifted."""
    with _torch.dynamo.recompiling_freely():
        is_counted = _watcher.get() is None and (torch.is_grad_enabled() or budget != "auto")
        if budget is None or budget == "min" or not is_counted:
            yield
            return
        with setting(_watcher, watcher := _Watcher(budget)), watcher:
            yield
        watcher.call_ends()


@contextlib.contextmanager
def between_eager_code() -> Iterator[object]:
    """For a compiled graph, which is planned and not watched. It yields its compiled call."""
    watcher = _watcher.get()
    if watcher is None or watcher.is_paused:
        yield object()
        return
    watcher.is_paused = True
    try:
        with _torch.tracing.without_mode(watcher):
            watcher.close_stretch()
            yield watcher.scope
    finally:
        watcher.is_paused = False
