"""95% confidence intervals from bootstrap replicates, with a pseudo-count for unseen patients.

Reweighting 60 correct predictions only ever gives 100%. So the lower limit is read from replicates
that also hold half a pseudo-patient who is predicted wrongly, and the upper limit from ones where
that patient is predicted rightly. For a plain proportion, a whole pseudo-patient gives the
Clopper-Pearson interval, which is conservative, and none gives one that collapses.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import REPLICATES, Statistic

TAIL = 0.025
Z = 1.959964  # the normal quantile that leaves TAIL above it
_PSEUDO_COUNT = 0.5
_BISECTIONS = 30


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence limits."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, lower: np.ndarray, upper: np.ndarray) -> "Estimate":
        """Read each limit from its own replicates (REPLICATES,)."""
        return cls(value, float(np.quantile(lower, TAIL)), float(np.quantile(upper, 1 - TAIL)))

    def complement(self, scale: float = 1) -> "Estimate":
        """The estimate of 1 - scale * x."""
        return Estimate(1 - scale * self.value, 1 - scale * self.high, 1 - scale * self.low)

    def interval(self) -> list[float]:
        return [min(self.low, self.value), max(self.high, self.value)]


def pseudo_share(support: float, rng: np.random.Generator, among: int = 1) -> np.ndarray:
    """The pseudo-patient's share (REPLICATES,) of the weight, when split `among` classes."""
    return rng.beta(_PSEUDO_COUNT / among, support, REPLICATES)


def rate_estimate(
    statistic: Statistic, classes: Iterable[int], value: float | None, rng: np.random.Generator
) -> Estimate | None:
    """Limits for `value`, the mean of a rate from 0 to 1 over those `classes` that define it."""
    classes = [index for index in classes if not np.isnan(statistic.value[index])]
    if value is None or not classes:
        return None
    replicates = statistic.replicates[classes]
    # The pseudo-patient makes up for one class's understated variance. Expand for the others'.
    expansion = np.sqrt(1 + (_understated(statistic.support[classes]) - 1) * (1 - 1 / len(classes)))
    middle = replicates.mean(axis=1, keepdims=True)
    replicates = middle + expansion[:, None] * (replicates - middle)
    shares = np.array([pseudo_share(statistic.support[c], rng, len(classes)) for c in classes])
    centre = statistic.value[classes].mean()
    bias = replicates.mean() - centre
    lower = (replicates * (1 - shares)).mean(axis=0)
    upper = lower + shares.mean(axis=0)
    # With few patients a class, F1 and precision are biased: once in the value and again in its
    # replicates, and more so in a mean over small folds. The limits span each correction.
    shifts = np.array([value, value - 2 * bias, statistic.pooled[classes].mean()]) - centre
    return Estimate.of(value, (lower + shifts.min()).clip(0, 1), (upper + shifts.max()).clip(0, 1))


def roc_estimate(
    statistic: Statistic, larger_side: np.ndarray, classes: Iterable[int], exclusive: bool
) -> Estimate | None:
    """A score interval for the mean ROC AUC of those `classes` that define it.

    This is Wilson's construction, so it does not collapse at a perfect score. The binormal model
    gives the variance as a function of the AUC. The bootstrap scales it by a design effect, which
    allows for correlated images, folds and scores that are not binormal.
    `larger_side` (k,) is the effective number of groups opposite to those in `statistic.support`.
    """
    classes = [index for index in classes if not np.isnan(statistic.value[index])]
    if not classes:
        return None
    value = statistic.value[classes].mean().clip(0, 1)
    few, many = statistic.support[classes], larger_side[classes]
    # Where classes are exclusive, a misranked pair counts against both of its classes.
    independent = max(len(classes) / 2, 1) if exclusive else len(classes)

    def variance(auc: np.ndarray) -> np.ndarray:
        return _binormal_variance(auc[..., None], few, many).mean(axis=-1) / independent

    # The model's own design effect of 1 counts as one degree of freedom beside the bootstrap's.
    # The weights understate the variance of n groups by (n - 1) / (n + 1).
    design_effect, groups = 1.0, few.mean()
    if (modelled := variance(value)) > 1e-14:
        seen = statistic.replicates[classes].mean(axis=0).var() / modelled
        design_effect = (independent * (groups + 1) * seen + 1) / (independent * (groups - 1) + 1)

    inside, outside = np.full(2, value), np.array([0.0, 1.0])
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        near = (middle - value) ** 2 <= Z**2 * design_effect * variance(middle)
        inside, outside = np.where(near, middle, inside), np.where(near, outside, middle)
    return Estimate(float(value), *outside.tolist())


def paired_estimate(
    first: Statistic, second: Statistic, value: float, disagreement: float
) -> Estimate:
    """Limits for `value`, the difference between two statistics' means under the same weights.

    It is Wald's interval with Agresti and Min's adjustment: a few patients on whom the models
    differ all in one direction are no proof, so the variance also holds part of a pseudo-patient.
    `disagreement` is the mean square of the difference on that patient.
    """
    gaps = first.replicates - second.replicates
    defined = ~np.isnan(gaps[:, 0])
    support = first.support[defined]
    seen = gaps[defined].mean(axis=0).var() * _understated(support.mean())
    unseen = _PSEUDO_COUNT * disagreement * np.mean(support**-2) / len(support) ** 2
    margin = Z * float(np.sqrt(seen + unseen))
    return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0))


def _understated(groups: np.ndarray) -> np.ndarray:
    """How many times too small the replicates' variance is, for a mean over this many groups."""
    return (groups + 1) / np.maximum(groups - 1, 1)


def _binormal_variance(auc: np.ndarray, m: np.ndarray, n: np.ndarray) -> np.ndarray:
    """The exact variance of the AUC of m against n normal scores of equal variance."""
    from scipy.special import ndtri, owens_t

    of_a_pair = auc * (1 - auc)
    between_pairs = np.maximum(of_a_pair - 2 * owens_t(ndtri(auc), 3**-0.5), 0)
    return (of_a_pair + (m + n - 2) * between_pairs) / (m * n)
