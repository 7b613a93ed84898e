"""The layout of a small chart's points and ticks, in the unit square."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

Point = Sequence[float]


class Axis(NamedTuple):
    title: str
    ticks: list[float]

    @classmethod
    def over(cls, title: str, values: Iterable[float]) -> Self:
        """Make an axis with a few round ticks, of which the outer two enclose all the values."""
        values = list(values)
        low, high = min(values), max(values)
        span = (high - low) if high - low > 1e-9 * abs(high) else abs(high) / 5 or 1
        unit = 10 ** math.floor(math.log10(span / 5))
        step = next(unit * times for times in (1, 2, 5, 10) if span / (unit * times) <= 5)
        first = math.floor(round(low / step, 6))
        last = max(math.ceil(round(high / step, 6)), first + 1)
        return cls(title, [n * step for n in range(first, last + 1)])

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Chart(NamedTuple):
    x: Axis
    y: Axis
    lines: Sequence[Sequence[Point]]
    dots: Sequence[Point]


def chart(x: str, y: str, lines: Sequence[Sequence[Point]], dots: Sequence[Point] = ()) -> Chart:
    points = [*dots, *(point for line in lines for point in line)]
    axes = Axis.over(x, (p[0] for p in points)), Axis.over(y, (p[1] for p in points))
    return Chart(*axes, lines, dots)
