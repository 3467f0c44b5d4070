"""Memory as tensors that are alive through some turns. Every figure of bytes is a sum of these."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from .. import config
from ..graph.strides import aligned
from ..graph.values import device_of, example_sizes, tensors_in
from ..ops.registry import KERNEL_COPIES, SCRATCH

END = sys.maxsize // 2  # Later than any turn.

# Bytes at the sizes that are being assumed, and the turns through which they count.
Amount = tuple[Callable[[], int], range]


class Lifetime(NamedTuple):
    node: Node
    nbytes: int
    turns: range
    kind: Literal["in use", "saved", "gradient", "scratch"] = "in use"


def totals_of(amounts: Iterable[tuple[int, range]], length: int) -> list[int]:
    """For each of `length` turns, the sum of the amounts whose range has it."""
    changes = [0] * (length + 1)
    for amount, turns in amounts:
        if turns and turns.start < length:
            changes[turns.start] += amount
            changes[min(turns.stop, length)] -= amount
    return list(itertools.accumulate(changes[:-1]))


def allocated(nbytes: int, device: torch.device) -> int:
    """What the allocator counts. A GPU's gives away the rest of a segment if that is small."""
    if device.type == "cpu":
        return nbytes
    size = aligned(nbytes, 512)
    if size <= config.MIB:
        return size
    segment = 20 * config.MIB if size < 10 * config.MIB else aligned(size, 2 * config.MIB)
    count, rest = divmod(segment, size)
    return size + rest // count if rest <= config.MIB else size


def across_graphs(graphs: Sequence[tuple[Sequence[int], Sequence[int], int]]) -> list[list[int]]:
    """Finished totals, stacked as a step runs them: the forwards in order, then the backwards.

    A graph is given as its forward's and its backward's bytes, and what it holds between them.
    """
    halves, others = [], 0
    for forward, _, held in graphs:
        halves.append([others + total for total in forward])
        others += held
    for _, backward, held in reversed(graphs):
        others -= held
        halves.append([others + total for total in backward])
        others += backward[-1]
    return halves


class Profile:
    """Memory over the turns of one graph. Inductor fixes their order for the example's sizes."""

    def __init__(self, lives: Sequence[Lifetime] = ()) -> None:
        self._turns = max((life.turns.stop for life in lives), default=1)
        self._lives = [(life, *_example_of(life.node)) for life in lives if life.nbytes]
        self.is_settled = self._has_traced_strides = False
        self._changes: Sequence[Amount] | None = None

    def settle(self, changes: Sequence[Amount] | None, *, has_traced_strides: bool = False) -> None:
        """`changes` are what a dry run did to the bytes at the start, if there could be one."""
        self.is_settled, self._changes = True, changes
        self._has_traced_strides = has_traced_strides

    def peak(self) -> int:
        """At the sizes that are being assumed."""
        totals = self.totals()
        if self._changes is None:
            return max(totals)
        length = 1 + max((turns.start for _, turns in self._changes), default=0)
        return totals[0] + max(totals_of(((size(), at) for size, at in self._changes), length))

    def bound(self, held: int = 0) -> int:
        """The peak with its margin. Code that is yet to be generated has the benefit of doubt."""
        is_unchecked = self.is_settled and self._changes is None
        margin = config.MARGIN_OF_MODEL if is_unchecked else config.MARGIN_OF_DRY_RUN
        return (peak := self.peak()) + int(margin * max(0, peak - held))

    def totals(self) -> list[int]:
        """Turn by turn, as the model has them."""
        return totals_of(((life.nbytes, life.turns) for life in self._resized()), self._turns)

    def at_peak(self) -> list[Lifetime]:
        turn = (totals := self.totals()).index(max(totals))
        return [life for life in self._resized() if turn in life.turns]

    def _resized(self) -> Iterator[Lifetime]:
        for life, shape, elements, device in self._lives:
            size = life.nbytes * math.prod(example_sizes(shape)) // elements
            if life.kind == "scratch":
                copies = KERNEL_COPIES(life.node) if self._has_traced_strides else 0
                size = SCRATCH(life.node) + copies
            yield life._replace(nbytes=allocated(size, device))


def _example_of(node: Node) -> tuple[tuple[Any, ...], int, torch.device]:
    """The shape of its first tensor, the elements in that for the example, and its device."""
    shape = next((tuple(tensor.shape) for tensor in tensors_in([node])), ())
    return shape, max(1, math.prod(example_sizes(shape))), device_of([node])
