"""The order in which Inductor runs its kernels: of a few, the one that it expects to peak least.

Its own estimate is cruder than what then happens. It knows of no overwriting, and counts what a
fused loop keeps in registers.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from .kernels import Buffer, Kernel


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
        self._drops = [
            sum(b.nbytes for b in buffers if b not in self._readers and b not in results)
            for buffers in made
        ]
        self._weights = [
            takes + sum(buffer.nbytes for buffer in kernel.reads)
            for takes, kernel in zip(self._takes, kernels, strict=True)
        ]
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

        def rank(i: int) -> tuple[int, int]:
            return self._weights[i], i

        order: dict[int, None] = {}
        pending = sorted(range(len(self._needs)), key=rank, reverse=True)
        while pending:
            if lacking := [i for i in self._needs[pending[-1]] if i not in order]:
                pending.append(min(lacking, key=rank))
            else:
                order[pending.pop()] = None
        return list(order)

    def _released_by(self, kernel: int, waiting: list[int]) -> list[int]:
        for other in self._followers[kernel]:
            waiting[other] -= 1
        return [other for other in self._followers[kernel] if not waiting[other]]
