"""Eager code between a step's graphs, as the planner sees it: a segment with a single level."""

import functools
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from .. import _torch
from ..graph.segments import uncut
from ..graph.storage import storage_of
from .agenda import Call
from .course import Course, Port, Sized
from .device import allocated
from .levels import EMPTY, MARGIN_OF_MODEL
from .schedule import Option, Stop


class EagerCall(Call):
    """Its forward is counted as it runs. Its backward is estimated as what it holds then, the
    gradients of its weights, and two gradients as large as its largest tensor that takes one.
    """

    is_eager = True

    def __init__(self) -> None:
        super().__init__(_empty_course(), ())
        self.is_hooked = False  # What hooks let go of is seen to be freed.
        self._alive: dict[Hashable, tuple[int, str]] = {}
        self._held = self._peak = self._largest = 0
        self._gradients: dict[Any, int] = {}

    def count(self, made: torch.Tensor, trained: Sequence[torch.Tensor], line: str) -> None:
        """`trained` are the operands that take a gradient."""
        storage, key = made.untyped_storage(), storage_of(made)
        if key in self._alive:
            return
        size = allocated(storage.nbytes(), made.device)
        self._alive[key] = size, line
        weakref.finalize(storage, self._free, key).atexit = False
        self._held += size
        self._peak = max(self._peak, self._held)
        if trained and (made.is_floating_point() or made.is_complex()):
            self._largest = max(self._largest, size)
        for leaf in (t for each in trained for t in _torch.tensors.with_base(each) if t.is_leaf):
            name: Any = id(leaf)  # It stands where a graph has a node.
            self._gradients[name] = allocated(leaf.nbytes, leaf.device)
            self.weights[name] = Port(0, name, 0, 0)

    @property
    def has_backward(self) -> bool:
        return bool(self._largest)

    @property
    def need(self) -> int:
        """The most that it takes in either half."""
        return max(self._peak, self._backward)

    @property
    def sized(self) -> Sized:
        option = Option(self._held, self._peak, self._backward, 0)
        return Sized((Stop((option,)),), [], [0], self._gradients)

    def made(self) -> set[Hashable]:
        return set(self._alive)

    def bytes_by_line(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for size, line in list(self._alive.values()):
            found[line] += size
        return found

    @property
    def _backward(self) -> int:
        seen = self._held + 2 * self._largest + sum(self._gradients.values())
        return seen + int(MARGIN_OF_MODEL * seen)

    def _free(self, key: Hashable) -> None:
        self._held -= self._alive.pop(key)[0]


@functools.cache
def _empty_course() -> Course:
    graph = Graph()
    graph.output(())
    return Course(GraphModule({}, graph), [uncut(graph)], [EMPTY])
