"""The calls that make up a step: of compiled graphs, and of eager code between them."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _torch, config
from ..graph.segments import uncut
from ..graph.storage import storage_of
from ..graph.values import tensor_of
from ..plan import Bus, Choice, Cost, Offload, SegmentCosts
from .lifetimes import END, allocated
from .segment_chain import Port, SegmentChain, SegmentOptions, Sized


class Call:
    """One call of a graph. It knows its tensors by their storages, and keeps none alive."""

    is_eager = False

    def __init__(self, chain: SegmentChain, args: Sequence[Any], bus: Bus | None = None) -> None:
        self.chain, self.sizes = chain, chain.symbols.sizes_of(args)
        self.choices = [Choice()] * len(chain.segments)
        # As each segment's forward was planned: its peak, and the bytes beside its own.
        self.planned_forward = [(0, 0)] * len(chain.segments)
        self.ran = 0  # How many of its segments have run forward.
        self.parameters = {id(arg) for arg in args if isinstance(arg, torch.nn.Parameter)}
        # The user's hooks may keep nothing of what is saved, and expect the same of each call.
        self.is_hooked = _torch.state.has_saved_tensor_hooks()
        self.bus = None if self.is_hooked else bus  # With one, it may offload.
        # The inputs that the caller has let go of since, so that one segment alone holds each.
        self.left_inputs: dict[Hashable, Port] = {}
        given = [(args[index], port) for index, port in chain.inputs.items()]
        self.weights = {id(arg): port for arg, port in given if arg.requires_grad and arg.is_leaf}
        self._leaves = {id(arg): weakref.ref(arg) for arg, _ in given if id(arg) in self.weights}
        self.had_gradients = self.with_gradients()  # When forward ran.
        batch = (arg for arg, port in given if arg.ndim and not _torch.dynamo.is_weight(port.node))
        self.rows = next((arg.size(0) for arg in batch if id(arg) not in self.parameters), 0)
        made = ((arg, port) for arg, port in given if id(arg) not in self.weights)
        self.inputs = [(_identity(arg), port, arg.requires_grad) for arg, port in made]
        self.outputs: dict[int, Hashable] = {index: object() for index in chain.outputs}
        # For eager code: the storages that it holds, each with its bytes and the user's line.
        self.alive: dict[Hashable, tuple[int, str]] = {}
        self.pinned: set[Hashable] = set()  # And those that it recomputes from, whoever made them.

    @property
    def sized(self) -> Sized:
        return self.chain.sized(self.sizes)

    @property
    def has_backward(self) -> bool:
        return any(options.names for options in self.chain.options)

    def prepare(self, choices: Sequence[Choice]) -> bool:
        """Get ready to run with these. Returns whether its figures have changed by that."""
        return self.chain.prepare(choices)

    def offloadable_inputs(self, index: int) -> list[Node]:
        left = (port.node for port in self.left_inputs.values() if port.saver == index)
        return [*self.chain.offloadable[index], *left]

    def offloaded_slots(self, index: int, choice: Choice) -> set[int]:
        options = self.chain.options[index]
        inputs = self.offloadable_inputs(index) if choice.offloads else ()
        own = options.offloadable - options.frontier[choice.option].dropped
        slots = {slot for node in inputs for slot in self.chain.slots_of(index, node)}
        return slots | own if choice.offloads is Offload.ALL else slots

    def with_gradients(self) -> set[int]:
        """The weights that have a `.grad` now, to which a plain backward adds in place."""
        return {
            key for key, ref in self._leaves.items() if getattr(ref(), "grad", None) is not None
        }

    def returned(self, results: Mapping[int, Any]) -> None:
        """By index. One that is not given counts as held through all of backward."""
        self.outputs |= {i: _identity(results[i]) for i in self.outputs if i in results}


class EagerCall(Call):
    """Eager code between a step's graphs, as a segment with a single option.

    Its forward is counted as it runs. Its backward is estimated as what it holds then, the
    gradients of its weights, and two gradients as large as its largest tensor that takes one. The
    backward of an `autograd.Function` is also taken to need what its forward did.
    """

    is_eager = True

    def __init__(self) -> None:
        super().__init__(_empty_chain(), ())
        self.is_hooked = False  # What hooks let go of is seen to be freed.
        self._held = self._highest = self._expected = self._largest = 0
        self._in_function = self._before_function = 0  # The most that one has added, and to what.
        self._gradients: dict[Any, int] = {}
        self._finalizers: dict[Hashable, weakref.finalize] = {}

    def forget_emptied(self) -> None:
        """FSDP frees a storage by resizing it, which no operator shows."""
        for finalizer in list(self._finalizers.values()):
            if (watched := finalizer.peek()) and not watched[0].nbytes():
                finalizer()

    def expect(self, nbytes: int) -> None:
        """An operator is about to allocate so much."""
        self._expected = nbytes

    def count(self, made: torch.Tensor, trained: Sequence[torch.Tensor], line: str) -> None:
        """`trained` are the operands that take a gradient."""
        storage, key = made.untyped_storage(), storage_of(made)
        if key in self.alive:
            return
        size = allocated(storage.nbytes(), made.device)
        self.alive[key] = size, line
        self._finalizers[key] = weakref.finalize(storage, self._free, key)
        self._finalizers[key].atexit = False
        self._held += size
        self._highest, self._expected = max(self._highest, self._held), 0
        if _torch.state.in_custom_function():
            self._in_function = max(self._in_function, self._held - self._before_function)
        else:
            self._before_function = self._held
        if trained and (made.is_floating_point() or made.is_complex()):
            self._largest = max(self._largest, size)
        for leaf in (t for each in trained for t in _torch.state.with_base(each) if t.is_leaf):
            name: Any = id(leaf)  # It stands where a graph has a node.
            self._gradients[name] = allocated(leaf.nbytes, leaf.device)
            self._leaves[name] = weakref.ref(leaf)
            if any(
                each.nbytes < leaf.nbytes
                for each in trained
                if leaf is _torch.state.with_base(each)[-1]
            ):
                self._largest = max(self._largest, self._gradients[name])  # A part's is padded.
            self.weights[name] = Port(name, -1, END, 0)

    @property
    def has_backward(self) -> bool:
        return bool(self._largest)

    @property
    def peak(self) -> int:
        return self.peak_without(0)

    def peak_without(self, spared: int) -> int:
        """If so many bytes were freed before the next operator runs."""
        return max(self._highest, self._held - spared + self._expected)

    @property
    def need(self) -> int:
        """The most that it takes in either half."""
        return max(self.peak, self._backward)

    @property
    def sized(self) -> Sized:
        cost = Cost(self._held, self.peak, self._backward, 0)
        return Sized((SegmentCosts((cost,)),), [0], self._gradients)

    @property
    def made_in_backward(self) -> int:
        return self._in_function + 2 * self._largest + sum(self._gradients.values())

    @property
    def _backward(self) -> int:
        seen = self._held + self.made_in_backward
        return seen + int(config.MARGIN_OF_MODEL * seen)

    def _free(self, key: Hashable) -> None:
        self._held -= self.alive.pop(key)[0]
        del self._finalizers[key]


class ExpectedCall(EagerCall):
    """Code that will run unwatched after the graphs, and is thought to take so many bytes."""

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self._highest = self._in_function = nbytes


@functools.cache
def _empty_chain() -> SegmentChain:
    graph = Graph()
    graph.output(())
    return SegmentChain(graph, [uncut(graph)], [SegmentOptions()])


def _identity(tensor: torch.Tensor) -> Hashable:
    """A subclass may have no storage."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor_of(tensor) is not None
    return storage_of(tensor) if is_plain else id(tensor)
