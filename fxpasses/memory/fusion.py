"""Which loops Inductor fuses, and the order in which the kernels then run."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from .kernels import Buffer, Kernel

# Loops that only read the same buffer are not fused across more kernels than this.
FARTHEST_FUSION = 64


def fused(kernels: Sequence[Kernel], results: Collection[Buffer]) -> list[Kernel]:
    """Loops of one size that share a buffer become one, unless a kernel has to run between."""
    maker = {buffer: i for i, kernel in enumerate(kernels) for buffer in kernel.writes}
    needs = [{maker[buffer] for buffer in kernel.reads if buffer in maker} for kernel in kernels]
    groups = _Groups(needs)
    for _, first, second in sorted(_candidates(kernels, maker)):
        both = {groups.leader[first], groups.leader[second]}
        if len(both) == 2 and _may_fuse([kernels[i] for g in both for i in groups.members[g]]):
            groups.join(first, second)
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for i, kernel in enumerate(kernels):
        for buffer in kernel.reads:
            readers[buffer].add(groups.leader[i])
    return [
        _as_one([kernels[i] for i in groups.members[leader]], leader, readers, results)
        for leader in groups.in_order()
    ]


def share_outer_loops(kernels: Sequence[Kernel], results: Collection[Buffer]) -> None:
    """On a CPU, a loop over the rows that the one before has reduced gets one row from it."""
    readers = Counter(buffer for kernel in kernels for buffer in kernel.reads)
    for first, second in itertools.pairwise(kernels):
        reduces = [any(member.reduction for member in each.members) for each in (first, second)]
        if first.elements == second.elements and reduces == [True, False]:
            passed = (b for b in first.writes if second.reads.get(b) and b not in results)
            row = next((buffer for buffer in passed if readers[buffer] == 1), None)
            first.writes = [buffer for buffer in first.writes if buffer is not row]


def _candidates(kernels: Sequence[Kernel], maker: dict[Buffer, int]) -> list[tuple[int, int, int]]:
    """Pairs of loops, those that share the most first."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    shared: dict[tuple[int, int], int] = defaultdict(int)
    for i, kernel in enumerate(kernels):
        if kernel.elements is None:
            continue
        for buffer in (buffer for buffer, is_in_step in kernel.reads.items() if is_in_step):
            for other in users[buffer]:
                is_near = i - other <= FARTHEST_FUSION or maker.get(buffer) == other
                if is_near and kernels[other].elements == kernel.elements:
                    shared[other, i] += buffer.elements
            users[buffer].append(i)
        for buffer in () if kernel.reduction else kernel.writes:
            users[buffer].append(i)
    return [(-size, first, second) for (first, second), size in shared.items()]


def _may_fuse(loops: Sequence[Kernel]) -> bool:
    """Not if they reduce differently, or if one needs more of another than its own element."""
    written = {buffer for loop in loops for buffer in loop.writes}
    reads = (read for loop in loops for read in loop.reads.items())
    is_local = all(is_in_step for buffer, is_in_step in reads if buffer in written)
    return is_local and len({loop.reduction for loop in loops} - {None}) <= 1


class _Groups:
    """Sets of kernels that run as one. A set of kernels is an integer with a bit for each."""

    def __init__(self, needs: Sequence[set[int]]) -> None:
        self.leader = list(range(len(needs)))
        self.members = {i: [i] for i in self.leader}
        self._needs = {i: set(direct) for i, direct in enumerate(needs)}
        self._ancestors: dict[int, int] = {}
        for i, direct in enumerate(needs):
            self._ancestors[i] = 1 << i
            for other in direct:
                self._ancestors[i] |= self._ancestors[other]

    def join(self, first: int, second: int) -> None:
        first, second = sorted((self.leader[first], self.leader[second]))
        both = 1 << first | 1 << second
        others = {self.leader[i] for i in self._needs[first] | self._needs[second]} - {
            first,
            second,
        }
        if any(self._ancestors[other] & both for other in others):
            return
        joined = self._ancestors[first] | self._ancestors.pop(second)
        for i, ancestors in self._ancestors.items():
            if ancestors & both:
                self._ancestors[i] = ancestors | joined
        for i in self.members[second]:
            self.leader[i] = first
        self.members[first] = sorted(self.members[first] + self.members.pop(second))
        self._needs[first] = others

    def in_order(self) -> list[int]:
        """Each group at the place of its first kernel, with what it needs pulled ahead of it."""
        order: dict[int, None] = {}
        for leader in self.members:
            pending = [leader]
            while pending:
                needed = {self.leader[i] for i in self._needs[pending[-1]]} - {pending[-1]}
                if lacking := [i for i in needed if i not in order]:
                    pending.append(min(lacking))
                else:
                    order[pending.pop()] = None
        return list(order)


def _as_one(
    members: list[Kernel], leader: int, readers: dict[Buffer, set[int]], results: Collection[Buffer]
) -> Kernel:
    if members[0].elements is None:
        return members[0]
    written = [buffer for kernel in members for buffer in kernel.writes]
    reads: dict[Buffer, bool] = {}
    for kernel in members:
        for buffer, is_in_step in kernel.reads.items():
            if buffer not in written:
                reads[buffer] = reads.get(buffer, True) and is_in_step
    # What only the loop itself reads stays in registers.
    kept = [buffer for buffer in written if buffer in results or readers[buffer] - {leader}]
    return Kernel(members[0].elements, reads, kept, members=members)
