"""Choosing the cuts: at the repeats of a block, and then wherever the peak falls by one."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection

from torch.fx import GraphModule, Node

from ...graph.likeness import call_key
from ...graph.segments import steps_of, told_sizes
from ...graph.storage import tensors_in
from ...memory.device import constants_of
from ...memory.handover import Handover, inner_steps, made_by
from ...memory.live_bytes import NEGLIGIBLE_BYTES
from .crossings import Crossings
from .repeats import Run, longest_run

# Repeats are cut if that spares compiling this many steps, or hands over this share of the peak.
FEWEST_REPEATED_STEPS = 64
LEAST_SHARE_OF_REPEATS = 0.1
# A graph with twice as many steps may have several shorter runs, as a network of stages has.
FEWEST_IN_A_STAGE = 16
# A segment's call costs as much as a few kernels, so it has this many steps, or large tensors.
FEWEST_STEPS = 24
# Unless gradients make the peak, a cut may add this share to what its block saves.
MOST_ADDED_SHARE = 1 / 8
MOST_RISE = 0.01  # Of a peak that gradients make.
# Where nothing repeats, each cut means one more compile.
LEAST_GAIN = 0.2
MOST_LONE_CUTS = 7
# Under a budget, a stretch that makes more than this share of the bytes is cut if it can be.
MOST_SHARE_UNDER_BUDGET = 1 / 8
# A segment's input and its gradient, and their copies in another layout, are alive beside its own
# values. So cuts surely pay only if the step holds this many times what crosses one.
CROSSINGS_THAT_PAY = 6


class Choice:
    """Steps go by their positions, and a cut by that of the step after it."""

    def __init__(
        self, graph_module: GraphModule, remark: Callable[..., None], *, has_budget: bool = False
    ) -> None:
        self._has_budget = has_budget
        self._steps, self._remark = steps_of(graph_module.graph), remark
        numbers: dict[object, int] = {}
        keys = (call_key(node, graph_module) for node in self._steps)
        self._calls = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._inner = [inner_steps(node, graph_module) for node in self._steps]
        self._handover = Handover(self._steps)
        self._peak = max(self._handover.live([]))
        self._least_bytes = constants_of(graph_module.graph).smallest_segment_bytes
        self._least_bytes = NEGLIGIBLE_BYTES if has_budget else self._least_bytes
        self._graph = graph_module.graph
        self._repeats: set[int] = set()  # Where they start.
        self.cuts: list[int] = []
        self._cut_repeats(0, len(self._steps))
        self._cut_for_peak()
        for piece in itertools.pairwise([0, *self.cuts, len(self._steps)]) if has_budget else ():
            self._cut_for_budget(*piece)

    def after_told_sizes(self) -> list[int]:
        """The first places at which a budget could plan for each size that depends on data."""
        found, places = set(), range(len(self._steps))
        for node in told_sizes(self._steps).values():
            later = places[self._steps.index(node) + 1 :]
            # The assertions about the size stay with it.
            free = (cut for cut in later if tensors_in([self._steps[cut]]))
            found.add(next((cut for cut in free if self._crossings.obstacles[cut] is None), 0))
        return sorted(found - {0})

    def surely_pays(self, fewer: Collection[int] = ()) -> bool:
        """Whether a budget reaches lower with these cuts than with `fewer`, beyond doubt."""
        crossing = (self._crossings.bytes[cut] for cut in self.cuts if cut not in fewer)
        return self._handover.surely_held >= CROSSINGS_THAT_PAY * max(crossing, default=0)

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
        gradients = self._handover.gradient_bytes(run.stop - run.repeated, run.stop)
        is_large = gradients >= max(self._least_bytes, LEAST_SHARE_OF_REPEATS * self._peak)
        inside = self._inside(run)
        # In one graph, Inductor fuses the loops of several checkpoints and so rebuilds all at once.
        is_rebuilt = made_by(inside) >= self._least_bytes
        steps = run.repeated + run.repeated // run.period * len(inside)
        held = self._handover.held
        if self._has_budget and not is_nested:
            is_large |= held[run.stop] - held[run.start] > self._longest_lone_bytes
        is_stage = len(self._steps) >= 2 * FEWEST_REPEATED_STEPS and not is_nested
        fewest = (
            min(FEWEST_IN_A_STAGE, FEWEST_REPEATED_STEPS) if is_stage else FEWEST_REPEATED_STEPS
        )
        return is_large or is_rebuilt or steps >= fewest

    def _edges(self, run: Run) -> list[int]:
        """Where the run's segments start, and where the last ends. Empty if it stays whole."""
        crossings, held, inside = self._crossings, self._handover.held, self._inside(run)
        block = run.stop - run.period, run.stop
        saved = held[block[1]] - held[block[0]]
        touched = max(1, saved + made_by(inside) + self._handover.gradient_bytes(*block))
        steps = run.period + len(inside)
        together = min(-(-FEWEST_STEPS // steps), -(-self._least_bytes // touched))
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
        handover, stop = self._handover, min(stop, len(self._steps))
        held, gradients = handover.held, handover.gradient_bytes(0, len(self._steps))
        added = 0 if saves_inputs or self._has_budget else self._crossings.added[stop]
        if gradients < held[-1] and added > MOST_ADDED_SHARE * (held[stop] - held[start]):
            return (
                "backward could not rebuild a block's result across a cut, so more would be saved"
            )
        twice = handover.summed_twice(start, stop)
        if gradients + twice > held[-1] and twice > max(self._least_bytes, MOST_RISE * gradients):
            return "the blocks share their weights, whose gradients a cut would hold twice"
        return None

    def _shared_modules(self, cut: int) -> int:
        """How many modules' calls a cut would fall inside."""
        before, after = (
            n.meta.get("nn_module_stack") or {} for n in self._steps[cut - 1 : cut + 1]
        )
        return len(before.keys() & after.keys())

    @property
    def _longest_lone_bytes(self) -> float:
        return max(self._least_bytes, MOST_SHARE_UNDER_BUDGET * self._handover.held[-1])

    def _cut_for_budget(self, start: int, stop: int) -> None:
        """All that a segment repeats may be alive at once, so none may make much of the step."""
        held = self._handover.held
        made = held[stop] - held[start]
        if start in self._repeats or made <= self._longest_lone_bytes:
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
            self._cut_for_budget(start, cut)
            self._cut_for_budget(cut, stop)

    def _cut_for_peak(self) -> None:
        """Halve the segment that holds the peak. Several cuts may be needed before any pays."""
        live = self._handover.live(self.cuts)
        trial, added, best = self.cuts, 0, max(live)
        if best - self._handover.held[-1] < max(self._least_bytes, LEAST_GAIN * best):
            return
        for _ in range(MOST_LONE_CUTS):
            cut = self._halving(trial, live.index(max(live)))
            if cut is None:
                return
            trial, added = sorted([*trial, cut]), added + self._crossings.added[cut]
            live = self._handover.live(trial)
            if best - (max(live) + added) >= max(self._least_bytes, LEAST_GAIN * best):
                self.cuts, best = trial, max(live) + added

    def _halving(self, cuts: list[int], inside: int) -> int | None:
        crossings, edges = self._crossings, [0, *cuts, len(self._steps)]
        index = bisect.bisect_right(edges, inside)
        start, stop = edges[index - 1 : index + 1]
        if start in self._repeats:  # It would be compiled apart from its equals.
            return None
        uses = sorted({found[0] for found, _ in self._handover.weights if start <= found[0] < stop})
        gaps = (range(before + 1, after + 1) for before, after in itertools.pairwise(uses))
        allowed = ([cut for cut in gap if crossings.obstacles[cut] is None] for gap in gaps)

        def price(cut: int) -> int:
            return crossings.bytes[cut] + crossings.added[cut]

        def peak(cut: int) -> int:
            return max(self._handover.live(sorted([*cuts, cut]))[start:stop]) + price(cut)

        return min((min(gap, key=price) for gap in allowed if gap), key=peak, default=None)
