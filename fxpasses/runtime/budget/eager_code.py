"""Counting what Dynamo leaves eager inside a compiled call against that call's budget."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...errors import MemoryBudgetError
from ...graph.describe import running_source
from ...graph.frames import is_running_a_loop
from ...ops.dispatch import EagerMode, new_tensors, plain_tensors, written_tensors
from ...ops.registry import name_of_op
from ...planning.budget import Budget
from ...scoped import setting
from ..replay.stretch import ReplayableCall
from ..replay.tape import Tape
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
        self._calls: dict[torch.device, ReplayableCall] = {}  # Since the last graph.
        self._tape = Tape()
        self._routed: set[int] = set()  # The numbers of rows that loops have picked by value.
        self._managers: set[BudgetManager] = set()
        self._planned_up_to: dict[torch.device, int] = {}
        self._claimed: dict[torch.device, int] = {}
        self._over: tuple[str, torch.device] | None = None  # The line at which it did not fit.

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A view takes no memory, and autograd makes some while it is still filling a node.
        # In inference mode, though, `reshape` and the like come here whole, and may copy.
        if self.is_paused or (
            getattr(op, "is_view", False) and not torch.is_inference_mode_enabled()
        ):
            return op(*args, **kwargs)
        if _torch.tracing.in_backward():  # The call runs a whole step, and that forward is over.
            self.scope, self._calls, self._tape = object(), {}, Tape()
            return op(*args, **kwargs)
        line, operands = running_source(), plain_tensors((args, kwargs))
        if self._over is not None and self._over[0] != line:
            self.refuse_if_over()
        self._before(operands if torch.is_grad_enabled() else (), written_tensors(op, args, kwargs))
        expected = bytes_of_results(op, args, kwargs) if self._budget != "min" else {}
        for device, nbytes in (each for each in expected.items() if each[1]):
            self._call_on(device).expect(nbytes)
            self._make_room(device, line)
        result = op(*args, **kwargs)
        self._tape.record(op, args, kwargs, operands, result)
        if _picks_by_value(op, operands) and is_running_a_loop():
            self._routed.add(result.size(0))
        is_recorded = torch.is_grad_enabled() or _torch.state.in_custom_function()
        trained = [each for each in operands if each.requires_grad and is_recorded]
        for tensor in new_tensors(result, operands):
            if tensor.numel() and not tensor.is_meta:
                self._call_on(tensor.device).count(tensor, trained, line)
                self._make_room(tensor.device, line)
        return result

    def refuse_if_over(self) -> None:
        over, self._over = self._over, None
        if over is not None:
            manager_for(self._budget, over[1]).plan()

    def graph_starts(
        self, manager: BudgetManager, given: Sequence[Any], written: Sequence[Any]
    ) -> None:
        self._managers.add(manager)
        self._before(plain_tensors(given), plain_tensors(written))
        self._close_stretch()

    def graph_returned(self, results: Sequence[Any], given: Sequence[Any]) -> None:
        """For one with no backward, which the manager is about to forget."""
        for tensor in new_tensors(results, plain_tensors(given)):
            if not tensor.is_meta:
                self._call_on(tensor.device).count(tensor, (), running_source())
                self._claimed[tensor.device] = self._calls[tensor.device].peak  # The graph has.

    def call_ends(self) -> None:
        """Its locals are gone, so what is still alive is what eager code's backward holds."""
        for call in self._calls.values():
            call.ends()
        self._count_copies(self._tape.call_ends())
        self._close_stretch()
        for manager in self._managers:
            has_eager = any(n.is_eager and n.has_backward for n in manager.waiting(self.scope))
            if manager.is_behind or (has_eager and self._budget != "min"):
                manager.plan(may_hope=False)

    def _close_stretch(self) -> None:
        self.refuse_if_over()
        self._tape.stretch_ends()
        for call in self._calls.values():
            call.ran = 1
            call.ends()
        self._calls = {}

    def is_routed(self, tensor: Tensor) -> bool:
        return self._tape.can_recompute(tensor) and not self._routed.isdisjoint(tensor.shape[:1])

    def _before(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for holder in self._tape.saved_for(read):
            self._call_on(holder.device).add(holder)
        self._count_copies(self._tape.before_writing(written))

    def _count_copies(self, copies: Iterable[Tensor]) -> None:
        for copy in copies:
            self._call_on(copy.device).count(copy, (), "a private copy to recompute from")

    def _call_on(self, device: torch.device) -> ReplayableCall:
        if device not in self._calls:
            self._calls[device] = ReplayableCall(self._tape, is_dropping=self._budget == "min")
            self._planned_up_to[device] = self._claimed[device] = 0
            self._managers.add(manager := manager_for(self._budget, device))
            manager.add_eager(self._calls[device], self.scope)
        return self._calls[device]

    def _make_room(self, device: torch.device, line: str) -> None:
        call, manager = self._calls[device], manager_for(self._budget, device)
        grown, self._claimed[device] = call.peak - self._claimed[device], call.peak
        if manager.claim(call, grown) or self._budget == "min":
            return
        if call.need <= self._planned_up_to[device] or self._over is not None:
            return
        if manager.bounds(manager.waiting(self.scope)):
            try:
                schedule = manager.plan()
            except MemoryBudgetError:
                if self._budget == "auto":  # There the memory is really gone.
                    raise
                self._over = line, device
            else:
                room = int(manager.limit) - max(schedule.forward[-1], schedule.backward[-1])
                self._planned_up_to[device], self._claimed[device] = call.need + room, call.peak


_watcher = contextvars.ContextVar[_Watcher | None]("fxpasses_eager_code", default=None)


@contextlib.contextmanager
def around_compiled_call(budget: Budget | None) -> Iterator[None]:
    """Past its limit of recompiles Dynamo would run everything eagerly, so that is lifted."""
    with _torch.dynamo.recompiling_freely():
        is_counted = _watcher.get() is None and (torch.is_grad_enabled() or isinstance(budget, int))
        if budget is None or not is_counted:
            yield
            return
        with setting(_watcher, watcher := _Watcher(budget)), watcher:
            yield
        watcher.call_ends()


@contextlib.contextmanager
def between_eager_code(
    manager: BudgetManager, given: Sequence[Any], written: Sequence[Any]
) -> Iterator[object]:
    """For a compiled graph, which is planned and not watched. It yields its compiled call."""
    watcher = _watcher.get()
    if watcher is None or watcher.is_paused:
        yield object()
        return
    watcher.is_paused = True
    try:
        with _torch.tracing.without_mode(watcher):
            watcher.graph_starts(manager, given, written)
            yield watcher.scope
    finally:
        watcher.is_paused = False


def is_on_routed_rows(inputs: Sequence[Any]) -> bool:
    """Whether a loop in eager code has picked the rows of one of these by their values."""
    watcher = _watcher.get()
    return watcher is not None and any(map(watcher.is_routed, plain_tensors(inputs)))


def _picks_by_value(op: Any, operands: Sequence[Tensor]) -> bool:
    name = name_of_op(op)
    return name == "nonzero" or (
        name == "index" and any(n.dtype == torch.bool for n in operands[1:])
    )


def is_watched() -> bool:
    return _watcher.get() is not None


def count_as_eager(results: Sequence[Any], given: Sequence[Any]) -> None:
    if (watcher := _watcher.get()) is not None:
        watcher.graph_returned(results, given)
