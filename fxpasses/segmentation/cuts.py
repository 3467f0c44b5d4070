"""Choosing the cuts: at the repeats of a block, and then wherever the peak falls by one."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch.fx import GraphModule, Node

from .. import config
from ..config import Policy
from ..graph.nodes import bodies_of, constants_of
from ..graph.segments import steps_of, told_sizes
from ..graph.values import tensors_in
from ..liveness.coarse_peak import CoarsePeak, made_by
from ..ops.registry import NEVER_TILED, ONE_OPERATOR, is_custom
from .crossings import Crossings
from .structural_hash import repeat_hash


class Run(NamedTuple):
    """From `start` to `stop`, each item equals the one `period` later."""

    start: int
    stop: int
    period: int

    @property
    def repeated(self) -> int:
        """How many items are in whole periods after the first."""
        return ((self.stop - self.start) // self.period - 1) * self.period


class CutChooser:
    """Steps go by their positions, and a cut by that of the step after it."""

    def __init__(
        self, graph_module: GraphModule, policy: Policy, remark: Callable[..., None]
    ) -> None:
        self._graph, self._policy = graph_module.graph, policy
        self._steps, self._remark = steps_of(graph_module.graph), remark
        numbers: dict[object, int] = {}
        keys = (repeat_hash(node, graph_module) for node in self._steps)
        self._calls = [numbers.setdefault(key, len(numbers)) for key in keys]
        bodies = (() if n in ONE_OPERATOR else bodies_of(n, graph_module) for n in self._steps)
        self._inner = [[n for body in found for n in steps_of(body.graph)] for found in bodies]
        self._model = CoarsePeak(self._steps)
        self._peak = max(self._model.live([]))
        devices = constants_of(self._graph).smallest_segment_bytes
        self._least_bytes = int(min(devices, policy.smallest_segment_bytes))
        self._most_bytes = max(self._least_bytes, policy.most_segment_share * self._model.held[-1])
        self._repeats: set[int] = set()  # Where they start.
        self.cuts: list[int] = []
        self._cut_repeats(0, len(self._steps))
        self._cut_for_peak()
        for piece in itertools.pairwise([0, *self.cuts, len(self._steps)]):
            self._cut_large(*piece)

    def after_told_sizes(self) -> list[int]:
        """The first places at which a budget could plan for each size that depends on data."""
        found, places = set(), range(len(self._steps))
        for node in told_sizes(self._steps).values() if self._policy.waits_for_sizes else ():
            later = places[self._steps.index(node) + 1 :]
            # The assertions about the size stay with it.
            free = (cut for cut in later if tensors_in([self._steps[cut]]))
            found.add(next((cut for cut in free if self._crossings.obstacles[cut] is None), 0))
        return sorted(found - {0})

    def surely_pays(self, fewer: Collection[int] = ()) -> bool:
        """Whether a budget reaches lower with these cuts than with `fewer`, beyond doubt."""
        crossing = (self._crossings.bytes[cut] for cut in self.cuts if cut not in fewer)
        return self._model.surely_held >= config.CROSSINGS_THAT_PAY * max(crossing, default=0)

    def in_bulges(self, cuts: Sequence[int]) -> dict[int, int]:
        """Those that cut a stretch which may run in tiles, each with the bytes that cross it."""
        found, smallest = {}, constants_of(self._graph).smallest_tiled_bytes
        for cut in cuts:
            crossing = self._crossings.bytes
            narrow = [i for i, n in enumerate(crossing) if n * config.NARROWING <= crossing[cut]]
            after = bisect.bisect(narrow, cut)
            if crossing[cut] <= smallest or not 0 < after < len(narrow):
                continue
            start, stop = narrow[after - 1 : after + 1]
            is_open = not any(n in NEVER_TILED or is_custom(n) for n in self._steps[start:stop])
            is_light = self._model.gradient_bytes(start, stop) < crossing[cut]
            if is_open and is_light and stop - start <= config.MOST_STEPS_IN_TILES:
                found[cut] = crossing[cut]
        return found

    @functools.cached_property
    def _crossings(self) -> Crossings:
        return Crossings(self._graph, self._steps)

    def _cut_repeats(self, start: int, stop: int) -> None:
        run = longest_run(self._calls, start, stop)
        if run is None or not self._is_worth_cutting(run, is_nested=start in self._repeats):
            return
        edges = self._edges(run)
        cuts = [edge for edge in edges if start < edge < stop]
        self._repeats.update(edges[:-1])
        self.cuts = sorted([*self.cuts, *cuts])
        outside = [(start, run.start), (run.stop, stop)]
        for piece in itertools.pairwise([start, *cuts, stop]) if cuts else outside:
            self._cut_repeats(*piece)

    def _inside(self, run: Run) -> list[Node]:
        """What the checkpoints of one block hold."""
        return [node for steps in self._inner[run.start : run.start + run.period] for node in steps]

    def _is_worth_cutting(self, run: Run, *, is_nested: bool) -> bool:
        gradients = self._model.gradient_bytes(run.stop - run.repeated, run.stop)
        is_large = gradients >= max(self._least_bytes, config.LEAST_SHARE_OF_REPEATS * self._peak)
        inside = self._inside(run)
        # In one graph, Inductor fuses several checkpoints' loops, and so recomputes all at once.
        is_recomputed = made_by(inside) >= self._least_bytes
        steps = run.repeated + run.repeated // run.period * len(inside)
        held = self._model.held
        if not is_nested:
            is_large |= held[run.stop] - held[run.start] > self._most_bytes
        is_stage = len(self._steps) >= 2 * config.FEWEST_REPEATED_STEPS and not is_nested
        is_long = steps >= config.FEWEST_REPEATED_STEPS
        is_long |= is_stage and steps >= config.FEWEST_STEPS_IN_A_STAGE
        return is_large or is_recomputed or is_long

    def _edges(self, run: Run) -> list[int]:
        """Where the run's segments start, and where the last ends. Empty if it stays whole."""
        crossings, held, inside = self._crossings, self._model.held, self._inside(run)
        block = run.stop - run.period, run.stop
        saved = held[block[1]] - held[block[0]]
        touched = max(1, saved + made_by(inside) + self._model.gradient_bytes(*block))
        steps = run.period + len(inside)
        together = min(-(-config.FEWEST_STEPS // steps), -(-self._least_bytes // touched))
        stride = together * run.period

        def rank(first: int) -> tuple[object, ...]:
            edges, inner = range(first, run.stop + 1, stride), first + run.period
            forbidden = sum(crossings.obstacles[edge] is not None for edge in edges)
            crossing = crossings.added[inner], crossings.bytes[inner]
            is_checkpoint = bool(self._inner[first])
            return forbidden, not is_checkpoint, crossing, -len(edges), self._shared_modules(inner)

        first = min(range(run.start, run.start + run.period), key=rank)
        edges = list(range(first, run.stop + 1, stride))
        if reason := self._harm(first, first + stride, saves_inputs=bool(inside)):
            self._remark(self._steps[first + run.period - 1], reason, applied=False)
            return []
        obstacles = dict.fromkeys(filter(None, (crossings.obstacles[edge] for edge in edges)))
        for obstacle in obstacles:
            self._remark(obstacle.node, f"no cut between blocks: {obstacle.reason}", applied=False)
        return [edge for edge in edges if crossings.obstacles[edge] is None and len(edges) > 1]

    def _harm(self, start: int, stop: int, *, saves_inputs: bool) -> str | None:
        """Why segments like this one would raise the peak, if they would."""
        model, stop = self._model, min(stop, len(self._steps))
        held, gradients = model.held, model.gradient_bytes(0, len(self._steps))
        added = 0 if saves_inputs else self._crossings.added[stop]
        most_added = self._policy.most_added_share * (held[stop] - held[start])
        if gradients < held[-1] and added > most_added:
            return "backward could not recompute a block's result across a cut, and would save it"
        twice = model.summed_twice(start, stop)
        most_twice = max(self._least_bytes, config.MOST_RISE_BY_CUTS * gradients)
        if gradients + twice > held[-1] and twice > most_twice:
            return "the blocks share their weights, whose gradients a cut would hold twice"
        return None

    def _shared_modules(self, cut: int) -> int:
        """How many modules' calls a cut would fall inside."""
        stacks = (node.meta.get("nn_module_stack") or {} for node in self._steps[cut - 1 : cut + 1])
        before, after = stacks
        return len(before.keys() & after.keys())

    def _cut_large(self, start: int, stop: int) -> None:
        """Halve a stretch that makes more of the step than the policy lets one segment."""
        held = self._model.held
        made = held[stop] - held[start]
        if start in self._repeats or made <= self._most_bytes:
            return
        crossings, crossing = self._crossings, self._crossings.within(start, stop)

        def price(cut: int) -> tuple[float, int]:
            longer = max(held[cut] - held[start], held[stop] - held[cut])
            return longer + 2 * crossing[cut], self._shared_modules(cut)

        allowed = (cut for cut in range(start + 1, stop) if crossings.obstacles[cut] is None)
        inside = (cut for cut in allowed if held[start] < held[cut] < held[stop])
        cut = min(inside, key=price, default=None)
        if cut is not None and price(cut)[0] <= made:
            self.cuts = sorted([*self.cuts, cut])
            self._cut_large(start, cut)
            self._cut_large(cut, stop)

    def _cut_for_peak(self) -> None:
        """Halve the segment that holds the peak. Several cuts may be needed before any pays."""
        live = self._model.live(self.cuts)
        trial, added, best = self.cuts, 0, max(live)
        if best - self._model.held[-1] < max(self._least_bytes, config.LEAST_GAIN_OF_A_CUT * best):
            return
        for _ in range(config.MOST_LONE_CUTS):
            cut = self._halving(trial, live.index(max(live)))
            if cut is None:
                return
            trial, added = sorted([*trial, cut]), added + self._crossings.added[cut]
            live = self._model.live(trial)
            least_gain = max(self._least_bytes, config.LEAST_GAIN_OF_A_CUT * best)
            if best - (max(live) + added) >= least_gain:
                self.cuts, best = trial, max(live) + added

    def _halving(self, cuts: list[int], inside: int) -> int | None:
        crossings, edges = self._crossings, [0, *cuts, len(self._steps)]
        index = bisect.bisect_right(edges, inside)
        start, stop = edges[index - 1 : index + 1]
        if start in self._repeats:  # It would be compiled apart from its equals.
            return None
        uses = sorted({found[0] for found, _ in self._model.weights if start <= found[0] < stop})
        gaps = (range(before + 1, after + 1) for before, after in itertools.pairwise(uses))
        allowed = ([cut for cut in gap if crossings.obstacles[cut] is None] for gap in gaps)

        def price(cut: int) -> int:
            return crossings.bytes[cut] + crossings.added[cut]

        def peak(cut: int) -> int:
            return max(self._model.live(sorted([*cuts, cut]))[start:stop]) + price(cut)

        return min((min(gap, key=price) for gap in allowed if gap), key=peak, default=None)


def longest_run(items: Sequence[int], start: int, stop: int) -> Run | None:
    last_seen: dict[int, int] = {}
    periods = set()
    # Nearly every block has an item that occurs only once in it.
    for position in range(start, stop):
        if items[position] in last_seen:
            periods.add(position - last_seen[items[position]])
        last_seen[items[position]] = position
    runs = []
    for period in sorted(periods):
        position = start
        matches = map(int.__eq__, items[start:stop], items[start + period : stop])
        for is_equal, found in itertools.groupby(matches):
            length = len(list(found))
            if is_equal and length >= period:
                runs.append(Run(position, position + length + period, period))
            position += length
    return max(runs, key=lambda run: run.repeated, default=None)
