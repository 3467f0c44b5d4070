"""A stretch of eager code as a segment that can drop what is recomputable."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...liveness.calls import EagerCall
from ...liveness.segment_chain import Sized
from ...plan import Choice, Cost, SegmentCosts
from .tape import Tape
from .values import Holder


class ReplayableCall(EagerCall):
    """Its second option drops every holder whose roots take less than what comes of them."""

    def __init__(self, tape: Tape, *, is_dropping: bool) -> None:
        super().__init__()
        self._is_free, self._is_dropping = tape.is_free, is_dropping
        self._unpaid: list[weakref.ref[Holder]] = []
        self._ready: list[weakref.ref[Holder]] = []
        # By position. A replayed value lives from its first reader to the node that made it.
        self._replayed: dict[int, int] = defaultdict(int)
        self._most_replayed = 0

    def add(self, holder: Holder) -> None:
        """Each time that a node is found to have saved it."""
        for value in (n for n in (*holder.value.ancestors, holder.value) if n.recipe):
            for position in range(value.read_at or value.position - 1, holder.read_at + 1):
                self._replayed[position] += value.nbytes
                self._most_replayed = max(self._most_replayed, self._replayed[position])
            value.read_at = max(value.read_at, holder.read_at + 1)
        if not holder.is_offered:
            holder.is_offered = True
            costly = self._costly_roots(holder)
            total = max(1, sum(root.value.nbytes for root in costly))
            for root in costly:
                root.credit += holder.value.nbytes / total
            self._unpaid.append(weakref.ref(holder))
            self._settle()

    def ends(self) -> None:
        for holder in _alive(self._unpaid):
            holder.roots = ()
        self._unpaid.clear()
        self._is_free = lambda root: False  # The tape is not to outlive the call.

    def prepare(self, choices: Sequence[Choice]) -> bool:
        """Its figures are then those that it has, and no longer those that it expects."""
        drops = choices[0].option > 0
        self._is_dropping |= drops
        self._settle()
        return drops

    @property
    def sized(self) -> Sized:
        (costs,), *others = super().sized
        (kept,), spared = costs.options, sum(holder.value.nbytes for holder in _alive(self._ready))
        if not spared:
            return Sized((costs,), *others)  # type: ignore[arg-type]
        backward = kept.backward - spared + self._most_replayed
        # Much of it is cheap, so it goes before what a graph saves, and only if something has to.
        dropped = Cost(max(0, kept.held - spared), self.peak_without(spared), backward, 1)
        return Sized((SegmentCosts((kept, dropped)),), *others)  # type: ignore[arg-type]

    @property
    def made_in_backward(self) -> int:
        return super().made_in_backward + self._most_replayed * self._is_dropping

    def _costly_roots(self, holder: Holder) -> list[Holder]:
        return [root for root in holder.roots if not self._is_free(root)]

    def _settle(self) -> None:
        unpaid, self._unpaid = _alive(self._unpaid), []
        for holder in unpaid:
            is_paid = all(root.credit > 1 for root in self._costly_roots(holder))
            (self._ready if is_paid else self._unpaid).append(weakref.ref(holder))
            for root in holder.roots if is_paid else ():
                self.pinned.add(root.value.storage)
                self.parameters.update(filter(None, [root.value.parameter]))
        if self._is_dropping:
            for holder in (each for each in _alive(self._ready) if not each.is_changed):
                holder.tensor = None
            self._ready = []


def _alive(holders: Iterable["weakref.ref[Holder]"]) -> list[Holder]:
    return [holder for ref in holders if (holder := ref()) is not None]
