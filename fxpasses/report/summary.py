"""Sums over a report's graphs, which every renderer shows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..liveness.lifetimes import across_graphs
from ..planning.budget import format_bytes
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


def total_bytes(tensors: Iterable[SavedTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def totals(graphs: Sequence[GraphReport]) -> Totals:
    def total(name: str) -> Pair:
        sides = (f"{name}_before", f"{name}_after")
        return Pair(*(sum(total_bytes(getattr(graph, side)) for graph in graphs) for side in sides))

    return Totals(total("saved"), total("held"), Pair(*(curve.peak[1] for curve in curves(graphs))))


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


def offloading(plan: StepPlan) -> str:
    """Empty without a host budget."""
    host, start = plan.host, f"Host budget {format_bytes(plan.host.limit)}:"
    if not host.peak_bytes:
        return f"{start} nothing is offloaded." if host.limit else ""
    return (
        f"{start} {format_bytes(host.peak_bytes)} is offloaded, and {host.hidden_share:.0%} of the "
        "copying is hidden behind compute (estimated)."
    )


def host_curve(plan: StepPlan) -> Curve:
    """It has to be a plan that offloads."""
    return _curve([(plan.host.live, 0)], [0.5])


def curves(graphs: Sequence[GraphReport]) -> tuple[Curve, Curve]:
    """Without and with the passes, as if the graphs ran in order and then backward in reverse."""
    timed = [g for g in graphs if g.live_before.is_whole and g.live_after.is_whole]
    lengths = [len(graph.live_before.forward) for graph in timed]
    widths = [length / sum(lengths) / 2 for length in lengths]
    stock = _curve([(g.live_before, total_bytes(g.held_before)) for g in timed], widths)
    if (plan := plan_of(graphs)) and plan.live.is_whole:
        return stock, _curve([(plan.live, 0)], [0.5])
    return stock, _curve([(g.live_after, total_bytes(g.held_after)) for g in timed], widths)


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
        for sums, tensors in ((before, graph.held_before), (after, graph.held_after)):
            for tensor in tensors:
                sums[layer_pattern(tensor.module)] += tensor.nbytes
    return [(name, Pair(before[name], after[name])) for name, _ in (before | after).most_common()]
