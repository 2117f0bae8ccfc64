"""Charts as data. Positions are percentages of the plot, so text keeps its size at any width."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Axis:
    label: str
    low: float = 0.0
    high: float = 1.0
    ticks: dict[float, str] = field(default_factory=dict)

    def place(self, values: np.ndarray) -> np.ndarray:
        return 100 * (values - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Series:
    """`points` (n, 2) in the axes' units; `style` is a class in the style sheet."""

    points: np.ndarray
    style: str


@dataclass(frozen=True)
class Chart:
    """`lines` are joined up, `marks` have a shape for each style and `dots` are a backdrop."""

    title: str
    x: Axis
    y: Axis
    lines: list[Series] = field(default_factory=list)
    marks: list[Series] = field(default_factory=list)
    dots: list[Series] = field(default_factory=list)

    def positions(self, series: Series) -> list[list[float]]:
        """Percentages from the left and from the top."""
        x, y = series.points.astype(float).T
        return np.column_stack([self.x.place(x), 100 - self.y.place(y)]).round(1).tolist()

    def line(self, series: Series) -> str:
        return "M" + " ".join(f"{x:g},{y:g}" for x, y in self.positions(series))

    def scatter(self, series: Series) -> str:
        # A step of no length is drawn as its round cap alone.
        return "".join(f"M{x:g},{y:g}h0" for x, y in self.positions(series))


def share_axis(label: str, low: float = 0.0) -> Axis:
    """From the quarter at or below `low` up to 100%."""
    low = min(math.floor(low * 4), 3) / 4
    ticks = np.arange(low, 1.001, 0.25 if low < 0.5 else 0.1 if low == 0.5 else 0.05)
    return Axis(label, low, 1.0, {tick: f"{tick:.0%}" for tick in ticks.tolist()})


def number_axis(label: str, low: float, high: float, least_step: float = 1e-6) -> Axis:
    """An axis that covers `low` to `high` and has a few round ticks."""
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
    first = math.floor(low / step)
    ticks = [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return Axis(label, ticks[0], ticks[-1], {tick: f"{tick:g}" for tick in ticks})


def bare_axis(values: np.ndarray) -> Axis:
    """An axis whose units mean nothing, with a margin around `values`."""
    margin = 0.05 * float(np.ptp(values)) or 1.0
    return Axis("", float(values.min()) - margin, float(values.max()) + margin)
