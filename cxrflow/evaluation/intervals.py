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

    def interval(self) -> list[float]:
        low, high = np.quantile(self.lower, TAIL), np.quantile(self.upper, 1 - TAIL)
        return [min(float(low), self.value), max(float(high), self.value)]


def imagined_share(support: float, rng: np.random.Generator, among: int = 1) -> np.ndarray:
    """The imagined patient's share (REPLICATES,) of the weight, when split `among` classes."""
    return rng.beta(_IMAGINED_PATIENTS / among, support, REPLICATES)


def rate_spread(
    figure: Figure, index: int, rng: np.random.Generator, among: int = 1
) -> Spread | None:
    """The spread of one class's figure, which lies between 0 and 1."""
    if np.isnan(figure.value[index]):
        return None
    share = imagined_share(figure.support[index], rng, among)
    lower = figure.replicates[index] * (1 - share)
    return Spread(_unit(figure.value[index]), lower.clip(0, 1), (lower + share).clip(0, 1))


def mean_spread(figure: Figure, value: float | None, rng: np.random.Generator) -> Spread | None:
    """The spread of `value`, a mean of the figure over the classes that define it."""
    if value is None:
        return None
    defined = np.flatnonzero(~np.isnan(figure.value))
    spreads = [s for index in defined if (s := rate_spread(figure, index, rng, len(defined)))]
    # Where a fit lacks a class, the mean of the fits' means is not quite the mean of the classes'.
    shift = value - figure.value[defined].mean()
    lower = np.mean([spread.lower for spread in spreads], axis=0) + shift
    upper = np.mean([spread.upper for spread in spreads], axis=0) + shift
    return Spread(value, lower.clip(0, 1), upper.clip(0, 1))


def _unit(value: float) -> float:
    return float(np.clip(value, 0, 1))
