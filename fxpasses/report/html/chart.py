"""The coordinates of the page's charts."""

import math
from typing import NamedTuple

from ..data import StepPlan
from ..summary import Curve, format_bytes

MOST_TICKS = 6


class Line(NamedTuple):
    name: str
    points: str
    peak_x: float
    peak_y: float
    peak: int


class Axes:
    """Bytes go up, and a share from 0 to 1 goes across."""

    width = 1040
    height = 300
    left = 80
    right = 1030
    top = 30
    bottom = 270

    def __init__(self, highest: int) -> None:
        self._step = 2 ** max(0, math.ceil(math.log2(highest / MOST_TICKS)))
        self._limit = math.ceil(highest / self._step) * self._step

    def x(self, progress: float) -> float:
        return round(self.left + progress * (self.right - self.left), 1)

    def y(self, size: int) -> float:
        return round(self.bottom - size / self._limit * (self.bottom - self.top), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        sizes = range(0, self._limit + 1, self._step)
        return [(self.y(size), format_bytes(size).replace(".0", "")) for size in sizes]


class Chart(Axes):
    """Live memory over a step."""

    def __init__(self, stock: Curve, ours: Curve) -> None:
        super().__init__(max(stock.peak[1], ours.peak[1]))
        self.stock, self.ours = stock, ours

    @property
    def lines(self) -> list[Line]:
        return [self._line("stock", self.stock), self._line("fxpasses", self.ours)]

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

    def at(self, time: float) -> float:
        return self.x((100 * (time - 1) / self._percent + 0.3) / (MOST_TICKS + 0.6))

    @property
    def times(self) -> list[float]:
        return [1 + i * self._percent / 100 for i in range(MOST_TICKS + 1)]
