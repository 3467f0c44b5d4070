"""Running a segment with the option that the budget asks for, and dropping more of it later.

Forward hands autograd aliases of what it saves. Dropping or offloading one gives that alias an
empty storage. Backward then finds its option on the ticket, which is saved with them.
"""

import contextvars
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils.weak import TensorWeakRef

from ... import _torch
from ...graph.storage import storage_of
from ...liveness.segment_chain import SegmentOptions
from ...plan import Choice
from ..offload import Offloaded
from ..offload.pool import PinnedPool

Code = Callable[[list[Any]], Any]


class Variants(Protocol):
    """A segment's code, which may be compiled when it is first asked for."""

    options: SegmentOptions

    def forward(self, option: int) -> Code: ...
    def backward(self, option: int) -> Code: ...
    def rerun(self) -> Code: ...


@dataclass(eq=False)
class SegmentState:
    """One run of one segment. Its ticket keeps it alive while autograd holds what it saved."""

    on_backward: Callable[["SegmentState", list[Any]], Any]  # Its manager runs that.
    droppable: Mapping[int, Sequence[int]]  # As in `SegmentChain`.
    earlier: "weakref.ref[SegmentState] | None"
    pool: PinnedPool | None = None
    choice: Choice = field(default_factory=Choice)
    to_offload: Collection[int] = ()  # The slots that go with that choice.
    offloaded: Offloaded | None = None  # With a pool, once forward has run.
    prefetches: "weakref.ref[SegmentState] | None" = None  # Whose copy back its backward starts.
    is_lean: bool = False  # Whether forward itself has to leave out what is dropped.
    variants: Variants | None = None  # Until forward has run.
    _saved: list[Any] = field(default_factory=list)
    _versions: list[int] = field(default_factory=list)  # Of what its outputs are recomputed from.
    _lacks_input: bool = False

    def drop(self, choice: Choice) -> None:
        if self.variants is not None:
            inputs = self.droppable.values() if choice.drops_input else ()
            slots = self.variants.options.frontier[choice.option].dropped.union(*inputs)
            if self.offloaded is not None:
                self.offloaded.forget(slots)
            for tensor in self._tensors(slots).values():
                tensor.data = tensor.new_empty(0)
            self.choice, self._lacks_input = choice, choice.drops_input

    def offload(self, *, overlaps: bool = False) -> None:
        """With `overlaps`, the next segment's forward waits for the copy when it ends."""
        if self.offloaded is not None:
            self.offloaded.send(self._tensors(self.to_offload))
            if not overlaps:
                self.offloaded.wait()

    def holds_alone(self, slots: Sequence[int], storage: Hashable, nbytes: int) -> bool:
        """Whether offloading these would free that storage, and copy at most so many bytes."""
        tensors = list(self._tensors(slots).values()) if self._saved else []
        if {*map(storage_of, tensors)} != {storage}:
            return False
        is_whole = tensors[0].untyped_storage().nbytes() <= nbytes
        return is_whole and _torch.state.holders_of(tensors[0]) == len(tensors)

    def watch(self, variants: Variants, outputs: list[Any], saved: list[Any]) -> list[Any]:
        """Returns what autograd is to save instead."""
        self.variants, saved[0] = variants, torch.empty(0, device="cpu")
        vars(saved[0])["fxpasses_state"] = self
        # Autograd would make an alias of its own for a view.
        own = set(variants.options.frontier[-1].dropped).union(*self.droppable.values())
        # So it would for an output, and the next segment's input could not be made from that.
        read = variants.options.rerun.slots if variants.options.rerun else ()
        own.update(slot for slot in read if any(saved[slot] is each for each in outputs))
        if self.pool is not None:
            self.offloaded = Offloaded(self.pool)
            inputs = (slot for slots in variants.options.saved_inputs.values() for slot in slots)
            made = (slot for slot in inputs if not isinstance(saved[slot], torch.nn.Parameter))
            own.update(variants.options.offloadable, made)
        tensors = {slot: value for slot, value in enumerate(saved) if torch.is_tensor(value)}
        for slot, tensor in tensors.items():
            if slot in own or _torch.state.with_base(tensor)[1:]:
                saved[slot] = tensor.detach()
        self._saved = [TensorWeakRef(value) if torch.is_tensor(value) else value for value in saved]
        self._versions = _versions([saved[slot] for slot in read])
        self.drop(self.choice)
        self.offload(overlaps=self.choice.overlaps)
        return saved

    def restore(self) -> None:
        """Have all that its backward reads on the device."""
        if self.offloaded is not None:
            self.offloaded.reload()
            self.offloaded.wait()
        if not self._lacks_input:
            return
        earlier = self.earlier() if self.earlier else None
        if earlier is None or earlier.variants is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: an earlier segment has freed "
                "what it saved. Pass retain_graph=True to the first backward"
            )
        earlier.restore()
        rerun = earlier.variants.options.rerun
        assert rerun is not None
        given = [_alive(earlier._saved[slot]) for slot in rerun.slots]
        if _versions(given) != earlier._versions:  # Autograd checks only the segments that it runs.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: backward runs an earlier segment again to meet memory_budget"
            )
        values = earlier.variants.rerun()(given)
        for output, value in zip(rerun.outputs, values, strict=True):
            for slot in self.droppable.get(output, ()):
                _alive(self._saved[slot]).data = value
        self._lacks_input = False

    def _tensors(self, slots: Iterable[int]) -> dict[int, torch.Tensor]:
        saved = ((slot, _alive(self._saved[slot])) for slot in slots)
        return {slot: tensor for slot, tensor in saved if tensor is not None}


def _versions(values: Sequence[Any]) -> list[int]:
    return [_torch.state.version_of(value) for value in values if torch.is_tensor(value)]


def _alive(value: Any) -> Any:
    return value() if isinstance(value, TensorWeakRef) else value


# One for each segment that has a backward, in order. With None a segment drops nothing.
upcoming = contextvars.ContextVar[Iterator[SegmentState | None]]("fxpasses_states")


def run_forward(variants: Variants, inputs: list[Any]) -> Any:
    state = next(upcoming.get(iter(())), None)
    results = list(variants.forward(state.choice.option if state and state.is_lean else 0)(inputs))
    if state is not None:
        if (earlier := state.earlier and state.earlier()) and earlier.offloaded:
            earlier.offloaded.wait()
        first = len(results) - len(variants.options.names)
        results[first:] = state.watch(variants, results[:first], results[first:])
    return results


def run_backward(variants: Variants, ticket: int, inputs: list[Any]) -> Any:
    state = getattr(inputs[ticket], "fxpasses_state", None)
    return variants.backward(0)(inputs) if state is None else state.on_backward(state, inputs)
