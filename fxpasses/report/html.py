"""A report as one page that needs no other file."""

import difflib
import functools
import html
import math
from importlib import resources
from typing import Any, NamedTuple

from ..planning.budget import format_bytes
from . import folding, summary
from .data import GraphReport, Snapshot, StepPlan
from .summary import Curve

MOST_MODULES = 16
MOST_TICKS = 6
MOST_CHARACTERS = 1_500_000  # Of all diffs together, which keeps the page small.
LONGEST_LINE = 400
KINDS = {"+": "added", "-": "removed", "@": "gap", " ": "same"}


def render(graphs: list[GraphReport]) -> str:
    modules = summary.bytes_by_module(graphs)
    if len(modules) > MOST_MODULES + 1:
        rest = [pair for _, pair in modules[MOST_MODULES:]]
        total = summary.Pair(sum(pair.before for pair in rest), sum(pair.after for pair in rest))
        modules[MOST_MODULES:] = [(f"{len(rest)} others", total)]
    stock, ours = summary.curves(graphs)
    plan = summary.plan_of(graphs)
    offloads = plan and plan.host.peak_bytes and plan.host.live.is_whole
    snapshots = [(n, each) for n, graph in enumerate(graphs, 1) for each in graph.snapshots]
    return _template().render(
        graphs=graphs,
        totals=summary.totals(graphs),
        chart=Chart(stock=stock, fxpasses=ours) if stock.peak[1] else None,
        offloading=plan and summary.offloading(plan),
        host_chart=Chart(fxpasses=summary.host_curve(plan)) if plan and offloads else None,
        plan=plan,
        verdict=plan and summary.verdict(plan),
        curve=plan and TradeoffChart(plan),
        modules=modules,
        largest_module=max((size for _, pair in modules for size in pair), default=0) or 1,
        groups=folding.tensor_groups(graphs, across_shapes=False),
        remarks=folding.remark_rows(graphs, across_places=False),
        diffs=[_diff(n, each, MOST_CHARACTERS // len(snapshots)) for n, each in snapshots],
    )


def render_framed(graphs: list[GraphReport]) -> str:
    """For a notebook. The frame keeps the page's styles and script apart from the notebook's."""
    return (
        '<iframe title="fxpasses report" sandbox="allow-scripts" '
        f'style="width:100%;height:48rem;border:0" srcdoc="{html.escape(render(graphs))}"></iframe>'
    )


@functools.cache
def _template() -> Any:
    import jinja2  # Slow to import, and only needed here.

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["bytes"] = summary.format_bytes
    page = resources.files("fxpasses.report").joinpath("page.html")
    return environment.from_string(page.read_text("utf-8"))


class Line(NamedTuple):
    name: str
    points: str
    peak_x: float
    peak_y: float
    peak: int


class Axes:
    """Bytes go up, and a share from 0 to 1 goes across."""

    width, height = 1040, 300
    left, right, top, bottom = 80, 1030, 30, 270

    def __init__(self, highest: int) -> None:
        step = 2 ** max(0, math.ceil(math.log2(highest / MOST_TICKS)))
        self._limit = math.ceil(highest / step) * step
        sizes = range(0, self._limit + 1, step)
        self.ticks = [(self.y(size), format_bytes(size).replace(".0", "")) for size in sizes]

    def x(self, progress: float) -> float:
        return round(self.left + progress * (self.right - self.left), 1)

    def y(self, size: int) -> float:
        return round(self.bottom - size / self._limit * (self.bottom - self.top), 1)


class Chart(Axes):
    """Live memory over a step."""

    def __init__(self, **curves: Curve) -> None:
        super().__init__(max(1, *(curve.peak[1] for curve in curves.values())))
        self.lines = [self._line(name, curve) for name, curve in curves.items()]

    def _line(self, name: str, curve: Curve) -> Line:
        corners = [(0, 0), *curve.points, (1, curve.points[-1][1]), (1, 0)]
        points = " ".join(f"{self.x(progress)},{self.y(size)}" for progress, size in corners)
        when, peak = curve.peak
        return Line(name, points, self.x(when), self.y(peak), peak)


class TradeoffChart(Axes):
    """Peak against time."""

    def __init__(self, plan: StepPlan) -> None:
        ways = (plan.chosen, *plan.tradeoffs)
        highest = max(1, *(way.peak_bytes for way in ways))
        self.shows_limit = plan.limit <= 2 * highest
        super().__init__(max(highest, plan.limit * self.shows_limit))
        # In steps of whole percents, with room for the last point's label.
        self._percent = max(1, math.ceil(110 * (max(way.time for way in ways) - 1) / MOST_TICKS))
        self.times = [1 + i * self._percent / 100 for i in range(MOST_TICKS + 1)]

    def at(self, time: float) -> float:
        return self.x((100 * (time - 1) / self._percent + 0.3) / (MOST_TICKS + 0.6))


class Diff(NamedTuple):
    graph: int
    snapshot: Snapshot
    lines: list[tuple[str, str]]  # Each a kind and its text.
    added: int
    removed: int
    left_out: int


def _diff(graph: int, snapshot: Snapshot, room: int) -> Diff:
    sides = snapshot.before.split("\n"), snapshot.after.split("\n")
    changes = list(difflib.unified_diff(*sides, n=2, lineterm=""))[2:]
    lines = []
    for line in changes:
        text = line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + " …"
        room -= len(text) + len('<span class="removed"></span>')
        if room < 0:
            break
        lines.append((KINDS[line[0]], text))
    added, removed = (sum(line[0] == sign for line in changes) for sign in "+-")
    return Diff(graph, snapshot, lines, added, removed, len(changes) - len(lines))
