"""95% intervals from bootstrap replicates, allowing for the patient who was not sampled.

Reweighting 60 correct answers only ever gives 100%. So the lower limit is read from replicates
that also hold part of an imagined patient for whom everything went wrong, and the upper limit from
ones where everything went right. For a plain proportion, a whole such patient gives Clopper and
Pearson's interval, which is known to be too wide, and none gives the collapsing one.
"""

from dataclasses import dataclass

import numpy as np

from cxrflow.evaluation.bootstrap import REPLICATES, Figure

TAIL = 0.025
_IMAGINED_PATIENTS = 0.5


@dataclass(frozen=True)
class Spread:
    """A value, and the replicates (REPLICATES,) from which each of its limits is read."""

    value: float
    lower: np.ndarray
    upper: np.ndarray

    def __sub__(self, other: "Spread") -> "Spread":
        return Spread(self.value - other.value, self.lower - other.upper, self.upper - other.lower)

    def complement(self, scale: float = 1) -> "Spread":
        """The spread of 1 - scale * x."""
        return Spread(1 - scale * self.value, 1 - scale * self.upper, 1 - scale * self.lower)

    def interval(self) -> list[float]:
        low, high = np.quantile(self.lower, TAIL), np.quantile(self.upper, 1 - TAIL)
        return [min(float(low), self.value), max(float(high), self.value)]


def imagined_share(support: float, rng: np.random.Generator, among: int = 1) -> np.ndarray:
    """The imagined patient's share (REPLICATES,) of the weight, when split `among` classes."""
    return rng.beta(_IMAGINED_PATIENTS / among, support, REPLICATES)


def rate_spread(figure: Figure, index: int, rng: np.random.Generator) -> Spread | None:
    """The spread of one class's figure, which lies between 0 and 1."""
    if np.isnan(figure.value[index]):
        return None
    return _spread(figure, [index], float(figure.value[index]), rng)


def mean_spread(figure: Figure, value: float | None, rng: np.random.Generator) -> Spread | None:
    """The spread of `value`, a mean of the figure over the classes that define it."""
    if value is None:
        return None
    return _spread(figure, np.flatnonzero(~np.isnan(figure.value)).tolist(), value, rng)


def _spread(figure: Figure, classes: list[int], value: float, rng: np.random.Generator) -> Spread:
    replicates = figure.replicates[classes]
    shares = np.array([imagined_share(figure.support[c], rng, len(classes)) for c in classes])
    centre = figure.value[classes].mean()
    drift = replicates.mean() - centre
    lower = (replicates * (1 - shares)).mean(axis=0)
    upper = lower + shares.mean(axis=0)
    # With few patients a class, F1 and precision are biased: once in the value and again in its
    # replicates, and more so in a mean over small folds. The limits span each correction.
    shifts = np.array([value, value - 2 * drift, figure.pooled[classes].mean()]) - centre
    return Spread(value, (lower + shifts.min()).clip(0, 1), (upper + shifts.max()).clip(0, 1))
