"""The coordinates of the chart of live memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..summary import Curve, format_bytes

MOST_TICKS = 6


class Line(NamedTuple):
    name: str
    points: str
    peak_x: float
    peak_y: float
    peak: int


@dataclass
class Chart:
    stock: Curve
    ours: Curve
    width = 1040
    height = 300
    left = 80
    right = 1030
    top = 30
    bottom = 270

    def __post_init__(self) -> None:
        highest = max(self.stock.peak[1], self.ours.peak[1])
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

    @property
    def lines(self) -> list[Line]:
        return [self._line("stock", self.stock), self._line("fxpasses", self.ours)]

    def _line(self, name: str, curve: Curve) -> Line:
        corners = [(0, 0), *curve.points, (1, curve.points[-1][1]), (1, 0)]
        points = " ".join(f"{self.x(progress)},{self.y(size)}" for progress, size in corners)
        when, peak = curve.peak
        return Line(name, points, self.x(when), self.y(peak), peak)
