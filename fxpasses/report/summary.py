"""Sums over a report's graphs, which every renderer shows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..memory.budget import format_bytes
from ..memory.live_bytes import across_graphs
from .data import GraphReport, SavedTensor, StepPlan, Timeline
from .folding import layer_pattern


class Pair(NamedTuple):
    before: int
    after: int

    def __str__(self) -> str:
        share = f" ({self.after / self.before:.0%})" if self.before else ""
        return f"{format_bytes(self.before)} -> {format_bytes(self.after)}{share}"


class Totals(NamedTuple):
    saved: Pair
    held: Pair
    peak: Pair


class Curve(NamedTuple):
    """Live bytes over a step. Forward runs from 0 to 0.5, and backward on to 1."""

    points: list[tuple[float, int]]

    @property
    def peak(self) -> tuple[float, int]:
        return max(self.points, key=lambda point: point[1], default=(0, 0))


def held_before(graph: GraphReport) -> list[SavedTensor]:
    return graph.saved_before + graph.copies_before


def held_after(graph: GraphReport) -> list[SavedTensor]:
    return graph.saved_after + graph.copies_after


def total_bytes(tensors: Iterable[SavedTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def totals(graphs: Sequence[GraphReport]) -> Totals:
    def total(tensors_of: Callable[[GraphReport], list[SavedTensor]]) -> int:
        return sum(total_bytes(tensors_of(graph)) for graph in graphs)

    return Totals(
        Pair(total(lambda graph: graph.saved_before), total(lambda graph: graph.saved_after)),
        Pair(total(held_before), total(held_after)),
        Pair(*(curve.peak[1] for curve in curves(graphs))),
    )


def headline(graphs: Sequence[GraphReport]) -> list[str]:
    saved, held, peak = totals(graphs)
    remarks = [remark for graph in graphs for remark in graph.remarks]
    applied = sum(remark.applied for remark in remarks)
    first = (
        f"Saved for backward: {saved}. "
        f"Rewrites: {applied} made, {len(remarks) - applied} declined. Graphs: {len(graphs)}."
    )
    more = [f"With copies of inputs: {held}."] if held != saved else []
    more += [f"Estimated peak: {peak}."] if peak.before else []
    return [first, " ".join(more)] if more else [first]


def plan_of(graphs: Sequence[GraphReport]) -> StepPlan | None:
    return next((graph.plan for graph in reversed(graphs) if graph.plan.limit), None)


def verdict(plan: StepPlan) -> str:
    budget, peak = format_bytes(plan.limit), format_bytes(plan.chosen.peak_bytes)
    if not plan.fits:
        return (
            f"Budget {budget}: does not fit. The least is {peak} "
            f"(memory_budget={plan.chosen.peak_bytes}), at {plan.chosen.time:.2f} of the time."
        )
    return f"Budget {budget}: fits in {peak}, at {plan.chosen.time:.2f} of the time (estimated)."


def curves(graphs: Sequence[GraphReport]) -> tuple[Curve, Curve]:
    """Without and with the passes, as if the graphs ran in order and then backward in reverse."""
    timed = [g for g in graphs if all(_halves(g.live_before) + _halves(g.live_after))]
    lengths = [len(graph.live_before.forward) for graph in timed]
    widths = [length / sum(lengths) / 2 for length in lengths]
    stock = _curve([(g.live_before, total_bytes(held_before(g))) for g in timed], widths)
    if (plan := plan_of(graphs)) and all(_halves(plan.live)):
        return stock, _curve([(plan.live, 0)], [0.5])
    return stock, _curve([(g.live_after, total_bytes(held_after(g))) for g in timed], widths)


def _halves(timeline: Timeline) -> tuple[tuple[int, ...], ...]:
    return timeline.forward, timeline.backward


def _curve(graphs: list[tuple[Timeline, int]], widths: list[float]) -> Curve:
    halves = across_graphs([(live.forward, live.backward, held) for live, held in graphs])
    points, start = [], 0.0
    for values, width in zip(halves, widths + widths[::-1], strict=True):
        step = width / len(values)
        points += [(start + (i + 0.5) * step, value) for i, value in enumerate(values)]
        start += width
    return Curve(points)


def bytes_by_module(graphs: Sequence[GraphReport]) -> list[tuple[str, Pair]]:
    """Held bytes, largest first, with the layers of a stack summed."""
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for graph in graphs:
        for sums, tensors in ((before, held_before(graph)), (after, held_after(graph))):
            for tensor in tensors:
                sums[layer_pattern(tensor.module)] += tensor.nbytes
    return [
        (module, Pair(before[module], after[module]))
        for module, _ in (before | after).most_common()
    ]
