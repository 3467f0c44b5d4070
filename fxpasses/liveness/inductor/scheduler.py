"""Which loops Inductor fuses, and the order in which the kernels then run.

Of a few orders it takes the one that it expects to peak least. That estimate of its own knows of no
overwriting, and counts what a fused loop keeps in registers.
"""

import functools
import heapq
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ... import config
from ...graph.nodes import in_postorder
from .lowering import Buffer, Kernel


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
    members = {leader: [kernels[i] for i in groups.members[leader]] for leader in groups.in_order()}
    return [_as_one(group, leader, readers, results) for leader, group in members.items()]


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
                is_near = i - other <= config.FARTHEST_FUSION or maker.get(buffer) == other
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
        others = {self.leader[i] for i in self._needs[first] | self._needs[second]}
        others -= {first, second}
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
        needs = {i: sorted({self.leader[k] for k in self._needs[i]} - {i}) for i in self.members}
        return in_postorder(self.members, needs.__getitem__)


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


def for_least_peak(kernels: Sequence[Kernel], results: Collection[Buffer]) -> dict[Kernel, int]:
    """The kernels in order, each with the bytes that Inductor expects to be alive at it."""
    flow = _Flow(kernels, results)
    orders = range(len(kernels)), flow.greedy(), flow.breadth_first(), flow.depth_first()
    best = min(map(flow.expected, orders), key=lambda each: max(each.values(), default=0))
    return {kernels[i]: total for i, total in best.items()}


class _Flow:
    """Kernels go by their indices."""

    def __init__(self, kernels: Sequence[Kernel], results: Collection[Buffer]) -> None:
        made = [[b for member in k.members or [k] for b in member.writes] for k in kernels]
        maker = {buffer: i for i, buffers in enumerate(made) for buffer in buffers}
        self._readers: dict[Buffer, list[int]] = defaultdict(list)
        self._followers: list[list[int]] = [[] for _ in kernels]
        self._needs = [sorted({maker[b] for b in kernel.reads if b in maker}) for kernel in kernels]
        for i, kernel in enumerate(kernels):
            for buffer in kernel.reads:
                self._readers[buffer].append(i)
            for other in self._needs[i]:
                self._followers[other].append(i)
        self._may_free = [[b for b in k.reads if b not in results and b.nbytes] for k in kernels]
        self._takes = [sum(buffer.nbytes for buffer in buffers) for buffers in made]
        unread = ([b for b in buffers if b not in self._readers] for buffers in made)
        self._drops = [sum(b.nbytes for b in buffers if b not in results) for buffers in unread]
        reads = (sum(buffer.nbytes for buffer in kernel.reads) for kernel in kernels)
        self._weights = list(map(operator.add, self._takes, reads))
        self._at_start = sum(buffer.nbytes for buffer in self._readers if buffer not in maker)
        self._at_end = sum(buffer.nbytes for buffer in results if buffer in maker)

    def expected(self, order: Sequence[int]) -> dict[int, int]:
        reads: Counter[Buffer] = Counter()
        alive, totals = self._at_start, {}
        for i in order:
            alive += self._takes[i]
            totals[i] = alive
            reads.update(self._may_free[i])
            done = (b for b in self._may_free[i] if reads[b] == len(self._readers[b]))
            alive -= self._drops[i] + sum(buffer.nbytes for buffer in done)
        return totals

    def greedy(self) -> list[int]:
        """Next a kernel that fits under the peak so far, and of those the one that frees most."""
        frees, unread = list(self._drops), {b: set(found) for b, found in self._readers.items()}
        for i, buffers in enumerate(self._may_free):
            frees[i] += sum(buffer.nbytes for buffer in buffers if len(unread[buffer]) == 1)
        waiting = [len(needs) for needs in self._needs]
        ready = {i for i, count in enumerate(waiting) if not count}
        alive, highest, takes = self._at_start, max(self._at_start, self._at_end), self._takes
        order = []
        while ready:
            room = highest - alive
            *_, i = min((takes[k] if takes[k] > room else 0, takes[k] - frees[k], k) for k in ready)
            ready.remove(i)
            order.append(i)
            highest = max(highest, alive + takes[i])
            alive += takes[i] - frees[i]
            ready.update(self._released_by(i, waiting))
            for buffer in self._may_free[i]:
                unread[buffer].remove(i)
                if len(unread[buffer]) == 1:
                    frees[next(iter(unread[buffer]))] += buffer.nbytes
        return order

    def breadth_first(self) -> list[int]:
        """Next the kernel whose operands have waited longest."""
        waiting = [len(needs) for needs in self._needs]
        ready: list[tuple[list[int], int]] = [([], i) for i, n in enumerate(waiting) if not n]
        turn: dict[int, int] = {}
        while ready:
            _, i = heapq.heappop(ready)
            turn[i] = len(turn)
            for other in self._released_by(i, waiting):
                heapq.heappush(ready, (sorted(turn[k] for k in self._needs[other]), other))
        return list(turn)

    def depth_first(self) -> list[int]:
        """The kernels that touch least memory first, each after all that it needs."""
        by_rank = functools.partial(sorted, key=lambda i: (self._weights[i], i))
        return in_postorder(by_rank(range(len(self._needs))), lambda i: by_rank(self._needs[i]))

    def _released_by(self, kernel: int, waiting: list[int]) -> list[int]:
        for other in self._followers[kernel]:
            waiting[other] -= 1
        return [other for other in self._followers[kernel] if not waiting[other]]
