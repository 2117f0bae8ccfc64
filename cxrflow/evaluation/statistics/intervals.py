"""95% intervals from bootstrap replicates, allowing for the patient who was not sampled.

Reweighting 60 correct answers only ever gives 100%. So the lower limit is read from replicates
that also hold part of an imagined patient for whom everything went wrong, and the upper limit from
ones where everything went right. For a plain proportion, a whole such patient gives Clopper and
Pearson's interval, which is known to be too wide, and none gives the collapsing one.
"""

from dataclasses import dataclass

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import REPLICATES, Figure

TAIL = 0.025
Z = 1.959964  # the normal quantile that leaves TAIL above it
_IMAGINED_PATIENTS = 0.5


@dataclass(frozen=True)
class Spread:
    """A value and its 95% limits."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, lower: np.ndarray, upper: np.ndarray) -> "Spread":
        """Read each limit from its own replicates (REPLICATES,)."""
        return cls(value, float(np.quantile(lower, TAIL)), float(np.quantile(upper, 1 - TAIL)))

    def complement(self, scale: float = 1) -> "Spread":
        """The spread of 1 - scale * x."""
        return Spread(1 - scale * self.value, 1 - scale * self.high, 1 - scale * self.low)

    def interval(self) -> list[float]:
        return [min(self.low, self.value), max(self.high, self.value)]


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
    # The imagined patient makes up for one class's understated variance. Expand for the others'.
    expansion = np.sqrt(1 + (_understated(figure.support[classes]) - 1) * (1 - 1 / len(classes)))
    middle = replicates.mean(axis=1, keepdims=True)
    replicates = middle + expansion[:, None] * (replicates - middle)
    shares = np.array([imagined_share(figure.support[c], rng, len(classes)) for c in classes])
    centre = figure.value[classes].mean()
    drift = replicates.mean() - centre
    lower = (replicates * (1 - shares)).mean(axis=0)
    upper = lower + shares.mean(axis=0)
    # With few patients a class, F1 and precision are biased: once in the value and again in its
    # replicates, and more so in a mean over small folds. The limits span each correction.
    shifts = np.array([value, value - 2 * drift, figure.pooled[classes].mean()]) - centre
    return Spread.of(value, (lower + shifts.min()).clip(0, 1), (upper + shifts.max()).clip(0, 1))


def paired_spread(first: Figure, second: Figure, value: float, disagreement: float) -> Spread:
    """The spread of `value`, the difference between two figures' means under the same weights.

    It is Wald's interval with Agresti and Min's adjustment: a few patients on whom the models
    differ all in one direction are no proof, so the variance also holds part of an imagined one.
    `disagreement` is the mean square of the difference on that patient.
    """
    gaps = first.replicates - second.replicates
    defined = ~np.isnan(gaps[:, 0])
    support = first.support[defined]
    seen = gaps[defined].mean(axis=0).var() * _understated(support.mean())
    imagined = _IMAGINED_PATIENTS * disagreement * np.mean(support**-2) / len(support) ** 2
    margin = Z * float(np.sqrt(seen + imagined))
    return Spread(value, max(value - margin, -1.0), min(value + margin, 1.0))


def _understated(groups: np.ndarray) -> np.ndarray:
    """How many times too small the replicates' variance is, for a mean over this many groups."""
    return (groups + 1) / np.maximum(groups - 1, 1)
