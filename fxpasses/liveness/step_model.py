"""The live bytes of a whole step: all the calls that wait for backward."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _torch
from ..graph.values import value_of
from ..plan import NO_HOST, Choice, Host, Offload, Schedule, SegmentCosts
from .calls import Call, EagerCall
from .lifetimes import END, Lifetime, Profile, totals_of
from .segment_chain import Option
from .simulator import Segments, prefetch_span, simulate


@dataclass(frozen=True)
class Assumptions:
    """What is known, or assumed, of the step's backward."""

    holds_outputs: bool = True  # Whether the caller keeps the outputs that are alive now.
    is_hopeful: bool = False  # Whether eager code's backward is left out for now.
    is_certain: bool = False  # Backward has started, so what no graph saved is the caller's.
    retains: bool = False  # With `retain_graph`, backward frees nothing that was saved.
    earlier_gradients: int = 0  # The bytes that such a backward has left.
    accumulates: bool = True  # Whether it adds to `.grad`, which takes no more if that exists.
    reuses_freed: bool = False  # Whether a `.grad` that was cleared since forward leaves its room.
    host: Host = NO_HOST


class StepModel:
    """Each segment's own profile, and around it the lifetimes of what passes between segments.

    Turn `i` is the forward of the step's segment `i`. The backwards follow, in reverse.
    """

    def __init__(self, calls: Sequence[Call], assumptions: Assumptions | None = None) -> None:
        self.calls, self.assumptions = calls, assumptions or Assumptions()
        self.places = [(call, i) for call in calls for i in range(len(call.choices))]
        for call in calls:
            if isinstance(call, EagerCall):
                call.forget_emptied()
        self._groups = _torch.fsdp.groups()
        self._existing = {w for call in calls for w in self._with_gradients(call)}
        self._lives = [*self._lifetimes(), *self._weights_gradients()]
        amounts = [(life.nbytes, life.turns) for _, life in self._lives]
        amounts += self._sharding_buffers()
        amounts.append((self.assumptions.earlier_gradients, range(END)))
        totals = totals_of(amounts, 2 * len(self.places))
        self.costs = tuple(map(self._costs, self.places, totals, reversed(totals)))

    @property
    def choices(self) -> list[Choice]:
        return [call.choices[index] for call, index in self.places]

    @property
    def open_costs(self) -> Segments:
        """As if no forward had run yet."""
        return tuple(costs._replace(chosen=None) for costs in self.costs)

    def gradient_bytes(self) -> int:
        """Of the weights' gradients that backward allocates."""
        sizes = {w: c.sized.nbytes[port.node] for c in self.calls for w, port in c.weights.items()}
        groups = {self._groups[w] for w in sizes if w in self._groups and self._groups[w].reduces}
        new = (size for w, size in sizes.items() if w not in self._existing)
        kept = sum(new) - sum(size for w, size in sizes.items() if self._groups.get(w) in groups)
        return max(0, kept) + sum(group.new_shard_bytes for group in groups)

    def adopt(self, schedule: Schedule) -> None:
        for place, (call, index) in enumerate(self.places):
            call.choices[index] = schedule.choices[place]
            if index >= call.ran:
                beside = self.costs[place].beside_forward
                call.planned_forward[index] = schedule.forward[place], beside

    def as_run(self) -> Schedule:
        """The choices that were adopted. A forward may have run before later ones dropped more."""
        schedule = simulate(self.open_costs, self.choices, self.assumptions.retains)
        planned = (call.planned_forward[index][0] for call, index in self.places)
        return schedule._replace(forward=tuple(map(max, schedule.forward, planned)))

    def chosen(self, schedule: Schedule) -> Iterator[tuple[Call, int, Option, Choice]]:
        """For each segment: its call, its index there, and what the schedule takes."""
        for (call, index), choice in zip(self.places, schedule.choices, strict=True):
            yield call, index, call.chain.options[index].frontier[choice.option], choice

    def needs_lean(self, schedule: Schedule, place: int) -> bool:
        """Whether the segment's forward itself has to leave out what is dropped.

        Backward's peak gives it no room, since that may fall once more of the step is known.
        """
        (call, index), option = self.places[place], schedule.choices[place].option
        beside = schedule.forward[place] - self.costs[place].options[option].forward
        has_lean = call.chain.options[index].frontier[option].lean_forward is not None
        return has_lean and beside + call.sized.whole_forward[index] > max(schedule.forward)

    def timelines(self, schedule: Schedule) -> Iterator[tuple[list[int], list[int]]]:
        """For each segment, the step's bytes over its forward and over its backward."""
        for place, (call, index, option, _) in enumerate(self.chosen(schedule)):
            with call.chain.symbols.assuming(call.sizes):
                first = option.lean_forward or call.chain.options[index].forward
                forward, backward = first.totals(), option.backward.totals()
            peaks = schedule.forward[place], schedule.backward[place]
            yield _raised_to(peaks[0], forward), _raised_to(peaks[1], backward)

    def at_peak(self, schedule: Schedule) -> list[tuple[Call, list[Lifetime]]]:
        """What is alive then. Each call that holds anything is listed, an eager one too."""
        is_forward, peak = schedule.peak_at
        turn = peak if is_forward else self._back(peak)
        away = self._on_host(schedule)
        gone = {each for place in away for each in self._offloadable_inputs(place)}
        alive = ((call, life) for call, life in self._lives if turn in life.turns)
        found = [(call, [life]) for call, life in alive if (call, life.node) not in gone]
        is_all_held = self.assumptions.retains and not is_forward
        for place, (call, index, option, choice) in enumerate(self.chosen(schedule)):
            if (place > peak and not is_all_held) or (call.is_hooked and place != peak):
                continue
            if place in away and choice.offloads is Offload.ALL:
                continue
            forward = option.lean_forward or call.chain.options[index].forward
            profile = option.held if place != peak else forward if is_forward else option.backward
            reruns = place == peak and choice.drops_input and not is_forward
            rerun = call.chain.options[index - 1].rerun if reruns else None
            with call.chain.symbols.assuming(call.sizes):
                profile = max(profile, rerun.profile, key=Profile.peak) if rerun else profile
                lives = profile.at_peak()
            size = self.costs[place].input_bytes if place == peak or not choice.drops_input else 0
            nodes = call.chain.droppable_nodes(index)[:1] if size and place not in away else ()
            lives += [Lifetime(node, size, range(0), "saved") for node in nodes]
            found.append((call, lives))
        return found

    def _on_host(self, schedule: Schedule) -> set[int]:
        """The segments whose offloaded tensors are off the device at the peak."""
        (is_forward, peak), choices, found = schedule.peak_at, schedule.choices, set()
        for place, choice in enumerate(choices):
            if is_forward:
                here = range(place, place + 1 + choice.overlaps)
            else:
                span = prefetch_span(self.costs, choices, place)
                here = range(place, span.stop if choice.is_prefetched else span.start)
            found |= {place} if choice.offloads and peak not in here else set()
        return found

    def _offloadable_inputs(self, place: int) -> Iterator[tuple[Call, Node]]:
        """As its own call knows them, and as the calls that made them do."""
        call, index = self.places[place]
        yield from ((call, node) for node in call.offloadable_inputs(index))
        left = {key for key, port in call.left_inputs.items() if port.saver == index}
        for maker in self.calls if left else ():
            made = (i for i, key in maker.outputs.items() if key in left)
            yield from ((maker, maker.chain.outputs[i].node) for i in made)

    def _back(self, segment: int) -> int:
        """The turn of its backward."""
        return 2 * len(self.places) - 1 - segment

    def _costs(self, place: tuple[Call, int], forward: int, backward: int) -> SegmentCosts:
        call, index = place
        costs, chosen = call.sized.costs[index], None
        if call.is_hooked:
            costs = SegmentCosts((costs.options[0]._replace(held=0),))
        elif call.is_eager and self.assumptions.is_hopeful:
            costs = SegmentCosts((costs.options[0]._replace(backward=0),))
        elif call.bus:
            size = sum(call.sized.nbytes[node] for node in call.offloadable_inputs(index))
            costs = costs._replace(bus=call.bus, offloadable_input=size)
        if index < call.ran:  # What has died since was alive in its forward all the same.
            forward, chosen = max(forward, call.planned_forward[index][1]), call.choices[index]
        return costs._replace(beside_forward=forward, beside_backward=backward, chosen=chosen)

    def _saved(self, since: int, saver: int) -> range:
        """The turns of a value from one segment's forward through another's backward."""
        return range(since, END if self.assumptions.retains else self._back(saver) + 1)

    def _gradient(self, since: int, reader: int) -> range:
        """It exists from the backward of its last reader, whose profile has it."""
        return range(self._back(reader) + 1, self._back(since) + 1)

    def _lifetimes(self) -> Iterator[tuple[Call, Lifetime]]:
        start, eagers = 0, {key for call in self.calls for key in list(call.alive)}
        outputs: dict[Hashable, tuple[Call, Node, int]] = {}  # With the segment after its maker.
        is_saved: dict[Hashable, bool] = {}  # For each input.

        def life(call: Call, node: Node, turns: range, kind: Any) -> tuple[Call, Lifetime]:
            return call, Lifetime(node, call.sized.nbytes[node], turns, kind)

        for call in self.calls:
            for node, maker, saver, reader, trains, _ in call.chain.made.values():
                since = start + maker + 1  # The maker's own profile has it too.
                if trains:
                    yield life(call, node, self._gradient(since, start + reader), "gradient")
                if node not in call.chain.counted_elsewhere and not call.is_hooked:
                    kept = self._saved(since, max(since, start + saver))
                    passing = range(since, start + reader + 1)
                    yield life(call, node, kept if saver < END else passing, "saved")
            for key, (node, _, saver, reader, *_), trains in call.inputs:
                since = outputs[key][2] if key in outputs else start
                is_new = not (key in outputs or key in eagers or key in is_saved)
                if trains:
                    yield life(call, node, self._gradient(since, start + reader), "gradient")
                if trains and is_new and saver < END and not call.is_hooked:
                    yield life(call, node, self._saved(start + saver, start + saver), "saved")
                is_saved[key] = is_saved.get(key, False) or saver < END
            for index, key in call.outputs.items():
                node, maker, *_ = call.chain.outputs[index]
                if key not in outputs and key not in is_saved:
                    outputs[key] = call, node, start + maker + 1
            start += len(call.choices)
        is_saved |= {key: True for call in self.calls for key in call.pinned}
        left = {key for call in self.calls for key in call.left_inputs}
        for key, (call, node, since) in outputs.items():
            turns = self._of_output(key, node, since, is_saved.get(key))
            # Offloading frees its storage, but it comes back.
            yield life(call, node, self._saved(since, since) if key in left else turns, "saved")

    def _with_gradients(self, call: Call) -> set[int]:
        freed = call.had_gradients if self.assumptions.reuses_freed else ()
        return call.with_gradients().union(freed) if self.assumptions.accumulates else set()

    def _weights_gradients(self) -> Iterator[tuple[Call, Lifetime]]:
        """One stays to the end, unless it is added to a `.grad` or FSDP reduces it to a shard."""
        firsts: dict[Hashable, int] = {}  # The first reader of each weight, and of each group.
        lasts: dict[int, tuple[Call, Node, int]] = {}
        start = 0
        for call in self.calls:
            for weight, port in call.weights.items():
                for key in (weight, self._groups.get(weight)):
                    firsts[key] = min(firsts.get(key, END), start + port.first_reader)
                lasts[weight] = call, port.node, start + port.reader
            start += len(call.choices)
        for weight, (call, node, last) in lasts.items():
            group = self._groups.get(weight)
            until = firsts[group] if group and group.reduces else 0
            until = firsts[weight] if weight in self._existing else until
            turns = self._gradient(until, last)
            yield call, Lifetime(node, call.sized.nbytes[node], turns, "gradient")

    def _sharding_buffers(self) -> Iterator[tuple[int, range]]:
        """What FSDP allocates in its hooks, between the graphs."""
        places = [(i, call) for i, (call, index) in enumerate(self.places) if not index]
        found = {self._groups[p]: i for i, c in places for p in c.parameters & self._groups.keys()}
        if not found:
            return
        # A group is gathered through a buffer while the one before is in use, and so for gradients.
        gathered = max(group.gathered_bytes for group in found)
        reduced = max(group.reduced_bytes * group.reduces for group in found)
        yield 3 * gathered, range(END)
        yield reduced, range(len(self.places), END)
        for group, place in found.items():
            yield group.new_shard_bytes * group.reduces, range(self._back(place), END)

    def _of_output(self, key: Hashable, node: Node, since: int, is_saved: bool | None) -> range:
        """`is_saved` is None if no later graph reads it."""
        is_loss = not value_of(node).ndim  # That is held, and too small to matter.
        if isinstance(key, StorageWeakRef) and key.expired() and not is_loss:
            return range(0)
        if not (self.assumptions.holds_outputs or is_loss or is_saved):
            return range(since, len(self.places))
        is_graphs = is_saved or (is_saved is not None and not self.assumptions.is_certain)
        return self._saved(since, since) if is_graphs else range(since, END)


def _raised_to(peak: int, totals: list[int]) -> list[int]:
    beside = peak - max(totals)
    return [max(0, total + beside) for total in totals]
