"""Running a segment at the level that the budget asks for, and dropping more of it later.

Forward hands autograd aliases of what it saves. Dropping one gives that alias an empty storage, so
its memory is free at once. Backward then finds its level on the ticket, which is saved with them.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils.weak import TensorWeakRef

from .. import _torch
from ..memory.levels import Menu
from ..memory.schedule import Pick

Code = Callable[[list[Any]], Any]


class Forms(Protocol):
    """A segment's code, which may be compiled when it is first asked for."""

    menu: Menu

    def forward(self, level: int) -> Code: ...
    def backward(self, level: int) -> Code: ...
    def remaking(self) -> Code: ...


class Keeper(Protocol):
    """The ledger of the step."""

    lock: Any

    def backward_starts(self) -> None: ...
    def outlive_backward(self, gradients: Iterable[Any]) -> None: ...


@dataclass(eq=False)
class Visit:
    """One run of one segment. Its ticket keeps it alive while autograd holds what it saved."""

    keeper: Keeper
    remade: Mapping[int, Sequence[int]]  # As in `Course`.
    earlier: "weakref.ref[Visit] | None"
    pick: Pick = field(default_factory=Pick)
    is_lean: bool = False  # Whether forward itself has to leave out what is dropped.
    forms: Forms | None = None  # Until forward has run.
    _saved: list[Any] = field(default_factory=list)
    _versions: list[int] = field(default_factory=list)  # Of what its outputs are made again from.
    _lacks_input: bool = False

    def take(self, pick: Pick) -> None:
        if self.forms is not None:
            for place in self.forms.menu.levels[pick.level].dropped:
                self._drop(place)
            for places in self.remade.values() if pick.drops_input else ():
                for place in places:
                    self._drop(place)
            self.pick, self._lacks_input = pick, pick.drops_input

    def watch(self, forms: Forms, outputs: list[Any], saved: list[Any]) -> list[Any]:
        """Returns what autograd is to save instead."""
        self.forms, saved[0] = forms, torch.empty(0, device="cpu")
        vars(saved[0])["fxpasses_visit"] = self
        # Autograd would make an alias of its own for a view.
        own = {*forms.menu.levels[-1].dropped, *(p for each in self.remade.values() for p in each)}
        # So it would for an output, and the next segment's input could not be made from that.
        read = forms.menu.remaking.places if forms.menu.remaking else ()
        own.update(place for place in read if any(saved[place] is each for each in outputs))
        saved = [
            value.detach() if torch.is_tensor(value) and (i in own or value._is_view()) else value
            for i, value in enumerate(saved)
        ]
        self._saved = [TensorWeakRef(value) if torch.is_tensor(value) else value for value in saved]
        self._versions = _versions([saved[place] for place in read])
        self.take(self.pick)
        return saved

    def restore_input(self) -> None:
        if not self._lacks_input:
            return
        earlier = self.earlier() if self.earlier else None
        if earlier is None or earlier.forms is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: an earlier segment has freed "
                "what it saved. Pass retain_graph=True to the first backward"
            )
        earlier.restore_input()
        remaking = earlier.forms.menu.remaking
        assert remaking is not None
        given = [_alive(earlier._saved[place]) for place in remaking.places]
        if _versions(given) != earlier._versions:  # Autograd checks only the segments that it runs.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: backward runs an earlier segment again to meet memory_budget"
            )
        values = earlier.forms.remaking()(given)
        for output, value in zip(remaking.outputs, values, strict=True):
            for place in self.remade.get(output, ()):
                _alive(self._saved[place]).data = value
        self._lacks_input = False

    def _drop(self, place: int) -> None:
        if (tensor := _alive(self._saved[place])) is not None:
            tensor.data = tensor.new_empty(0)


def _versions(values: Sequence[Any]) -> list[int]:
    return [_torch.tensors.version_of(value) for value in values if torch.is_tensor(value)]


def _alive(value: Any) -> Any:
    return value() if isinstance(value, TensorWeakRef) else value


_upcoming: contextvars.ContextVar[Iterator[Visit | None]] = contextvars.ContextVar(
    "fxpasses_visits"
)


@contextlib.contextmanager
def visiting(visits: Sequence[Visit | None]) -> Iterator[None]:
    """One for each segment that has a backward, in order. With None a segment drops nothing."""
    token = _upcoming.set(iter(visits))
    try:
        yield
    finally:
        _upcoming.reset(token)


def run_forward(forms: Forms, inputs: list[Any]) -> Any:
    visit = next(_upcoming.get(iter(())), None)
    results = list(forms.forward(visit.pick.level if visit and visit.is_lean else 0)(inputs))
    if visit is not None:
        first = len(results) - forms.menu.num_saved
        results[first:] = visit.watch(forms, results[:first], results[first:])
    return results


def run_backward(forms: Forms, ticket: int, inputs: list[Any]) -> Any:
    visit = getattr(inputs[ticket], "fxpasses_visit", None)
    if visit is None:
        return forms.backward(0)(inputs)
    with visit.keeper.lock:
        visit.keeper.backward_starts()
        visit.restore_input()
        gradients = forms.backward(visit.pick.level)(inputs)
        if _torch.tracing.backward_retains_graph():
            visit.take(visit.pick)  # The input that was made again would stay too.
            visit.keeper.outlive_backward(gradients)
        return gradients
