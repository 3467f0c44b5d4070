"""When Inductor's code allocates, overwrites, reuses and frees each buffer."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from .device import Constants
from .fusion import fused, share_outer_loops
from .kernels import Buffer, Kernel
from .ordering import for_least_peak
from .step import Step


class Life(NamedTuple):
    """Memory that is taken during some turns."""

    node: Node
    nbytes: int
    turns: range
    is_scratch: bool = False


class Run(NamedTuple):
    totals: list[int]  # The bytes alive at the start, and then during each call.
    at_peak: list[Node]  # What has been made and is still to be read at the most, oldest first.
    lives: list[Life]  # What the totals are made of.


def run(
    kernels: Sequence[Kernel],
    at_start: Collection[Buffer],
    at_end: Collection[Buffer],
    step: Step,
    inputs: Collection[Buffer] = (),
    outputs: Collection[Buffer] = (),
) -> Run:
    """`inputs` and `outputs` are forward's. Inductor overwrites neither, and orders as if
    the inputs could not be freed.
    """
    read_only = {*inputs, *outputs}
    constants = step.constants
    expected = dict.fromkeys(kernels, 0)
    if step.fuses:
        expected = for_least_peak(fused(kernels, at_end), {*at_end, *inputs})
    if constants.groups_loops:
        share_outer_loops(list(expected), at_end)
    calls = list(_calls(list(expected), constants))
    loops = [[member for kernel in call for member in kernel.members or [kernel]] for call in calls]
    last_reader = {buffer: loop for loop in itertools.chain(*loops) for buffer in loop.reads}
    pool = _Pool([0, *(max(expected[kernel] for kernel in call) for call in calls)])
    alive = dict.fromkeys(at_start, 0)  # Each with the turn at which its memory was taken.
    taken, lives = list[Life](), dict[Buffer, range]()

    def free(buffer: Buffer, stop: int) -> None:
        taken.append(Life(buffer.node, buffer.nbytes, range(alive.pop(buffer), stop)))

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
                twin = next((b for b in spare if b in alive and _key(b) == _key(buffer)), None)
                if twin is not None:
                    free(twin, turn)
                waiting = pool.take(buffer, turn) if twin is None else range(0)
                alive[buffer] = waiting.start if waiting else turn
                lives[buffer] = range(turn, len(calls) + 1)
        if call[0].scratch and call[0].call:
            taken.append(Life(call[0].call, call[0].scratch, range(turn, turn + 1), True))
        for buffer in ending:
            if buffer in lives:
                lives[buffer] = range(lives[buffer].start, turn + 1)
            if buffer in alive:
                free(buffer, turn + 1)
                if step.reuses_buffers and buffer in lives and not buffer.is_part:
                    pool.give(buffer, turn)
    for buffer in list(alive):
        free(buffer, len(calls) + 1)
    totals = totals_of(((life.nbytes, life.turns) for life in taken), len(calls) + 1)
    peak = totals.index(max(totals))
    return Run(totals, [buffer.node for buffer, life in lives.items() if peak in life], taken)


def totals_of(amounts: Iterable[tuple[int, range]], length: int) -> list[int]:
    """For each of `length` turns, the sum of the amounts whose range has it."""
    changes = [0] * (length + 1)
    for amount, turns in amounts:
        if turns and turns.start < length:
            changes[turns.start] += amount
            changes[min(turns.stop, length)] -= amount
    return list(itertools.accumulate(changes[:-1]))


class _Pool:
    """A freed buffer waits for a later one of its size, unless Inductor expects a higher peak."""

    def __init__(self, expected: list[int]) -> None:
        self._expected, self._peak = expected, max(expected)
        self._freed_at: dict[tuple[int, int], list[int]] = defaultdict(list)

    def give(self, buffer: Buffer, turn: int) -> None:
        self._freed_at[_key(buffer)].append(turn)

    def take(self, buffer: Buffer, turn: int) -> range:
        """The turns through which memory waits for `buffer`. None if it is newly allocated."""
        freed = self._freed_at[_key(buffer)]
        if not (freed and buffer.is_pooled):
            return range(0)
        between = range(freed[-1] + 1, turn)
        if any(self._expected[i] + buffer.nbytes > self._peak for i in between):
            return range(0)
        freed.pop()
        for i in between:
            self._expected[i] += buffer.nbytes
        return between


def _calls(kernels: Sequence[Kernel], constants: Constants) -> Iterator[list[Kernel]]:
    for is_loop, found in itertools.groupby(kernels, lambda kernel: kernel.elements is not None):
        together = list(found)
        yield from [together] if is_loop and constants.groups_loops else ([k] for k in together)


def _key(buffer: Buffer) -> tuple[int, int]:
    return buffer.nbytes, buffer.elements
