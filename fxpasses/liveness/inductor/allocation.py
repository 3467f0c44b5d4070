"""When Inductor's code allocates, overwrites, reuses and frees each buffer."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from torch.fx import Node

from ...config import DeviceConstants
from ...ops.registry import SCRATCH
from ..graph_pair import GraphPair
from ..lifetimes import Lifetime, totals_of
from .lowering import Buffer, Kernel
from .scheduler import for_least_peak, fused, share_outer_loops


def allocate_for(
    kernels: Sequence[Kernel],
    at_start: Collection[Buffer],
    at_end: Collection[Buffer],
    pair: GraphPair,
    inputs: Collection[Buffer] = (),
    outputs: Collection[Buffer] = (),
) -> tuple[list[int], list[Node], list[Lifetime]]:
    """The bytes at the start and in each call, the nodes alive at the peak, and the lifetimes.

    Inductor overwrites neither forward's `inputs` nor its `outputs`, and expects to free no input.
    """
    read_only, constants = {*inputs, *outputs}, pair.constants
    expected = dict.fromkeys(kernels, 0)
    if pair.fuses:
        expected = for_least_peak(fused(kernels, at_end), {*at_end, *inputs})
    if constants.groups_loops:
        share_outer_loops(list(expected), at_end)
    calls = list(_calls(list(expected), constants))
    loops = [[member for kernel in call for member in kernel.members or [kernel]] for call in calls]
    last_reader = {buffer: loop for loop in itertools.chain(*loops) for buffer in loop.reads}
    pool = _Pool([0, *(max(expected[kernel] for kernel in call) for call in calls)])
    alive = dict.fromkeys(at_start, 0)  # Each with the turn at which its memory was taken.
    taken, lives = list[Lifetime](), dict[Buffer, range]()

    def free(buffer: Buffer, stop: int) -> None:
        taken.append(Lifetime(buffer.node, buffer.nbytes, range(alive.pop(buffer), stop)))

    for turn, (call, members) in enumerate(zip(calls, loops, strict=True), 1):
        stored = {buffer for kernel in call for buffer in kernel.writes}
        ending = []
        for member in members:
            touched = (*member.reads, *member.writes)
            last = [b for b in touched if last_reader.get(b, member) is member and b not in at_end]
            ending += last
            # A loop writes over an operand that it is the last to read, element by element.
            spare = [b for b in last if member.reads.get(b) and b not in read_only]
            for buffer in filter(stored.__contains__, member.writes):
                twin = next((b for b in spare if b in alive and b.size == buffer.size), None)
                if twin is not None:
                    free(twin, turn)
                waiting = pool.take(buffer, turn) if twin is None else range(0)
                alive[buffer] = waiting.start if waiting else turn
                lives[buffer] = range(turn, len(calls) + 1)
        if (node := call[0].call) and (scratch := SCRATCH(node)):
            taken.append(Lifetime(node, scratch, range(turn, turn + 1), "scratch"))
        for buffer in ending:
            if buffer in lives:
                lives[buffer] = range(lives[buffer].start, turn + 1)
            if buffer in alive:
                free(buffer, turn + 1)
                if pair.reuses_buffers and buffer in lives and not buffer.is_part:
                    pool.give(buffer, turn)
    for buffer in list(alive):
        free(buffer, len(calls) + 1)
    totals = totals_of(((life.nbytes, life.turns) for life in taken), len(calls) + 1)
    peak = totals.index(max(totals))
    return totals, [buffer.node for buffer, life in lives.items() if peak in life], taken


class _Pool:
    """A freed buffer waits for a later one of its size, unless Inductor expects a higher peak."""

    def __init__(self, expected: list[int]) -> None:
        self._expected, self._peak = expected, max(expected)
        self._freed_at: dict[tuple[int, int], list[int]] = defaultdict(list)

    def give(self, buffer: Buffer, turn: int) -> None:
        self._freed_at[buffer.size].append(turn)

    def take(self, buffer: Buffer, turn: int) -> range:
        """The turns through which memory waits for `buffer`. None if it is newly allocated."""
        freed = self._freed_at[buffer.size]
        if not (freed and buffer.is_pooled):
            return range(0)
        between = range(freed[-1] + 1, turn)
        if any(self._expected[i] + buffer.nbytes > self._peak for i in between):
            return range(0)
        freed.pop()
        for i in between:
            self._expected[i] += buffer.nbytes
        return between


def _calls(kernels: Sequence[Kernel], constants: DeviceConstants) -> Iterator[list[Kernel]]:
    for is_loop, found in itertools.groupby(kernels, lambda kernel: kernel.elements is not None):
        together = list(found)
        yield from [together] if is_loop and constants.groups_loops else ([k] for k in together)
