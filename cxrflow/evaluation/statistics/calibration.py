"""How well probabilities match what happens: calibration error and log loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import Bootstrap, divide
from cxrflow.evaluation.statistics.intervals import Estimate, pseudo_share
from cxrflow.tasks.outcomes import Outcomes

BINS = 10


@dataclass(frozen=True)
class Forecast:
    """Probabilities of answers that rule each other out: classes, or a finding's no and yes."""

    finding: str | None
    known: np.ndarray  # bool (n,)
    probabilities: np.ndarray  # (n, answers)
    truth: np.ndarray  # int (n,)
    claim: np.ndarray  # int (n,): the answer whose probability is checked

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.claim)), self.claim].astype(float)

    @property
    def correct(self) -> np.ndarray:
        return self.truth == self.claim

    @property
    def bins(self) -> np.ndarray:
        """Of equal width."""
        return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], self.confidence)


@dataclass(frozen=True)
class Loss:
    """A value, and the replicates (REPLICATES,) that its limits are read from."""

    value: float
    lower: np.ndarray
    upper: np.ndarray
    worst: float  # what the pseudo-patient scores at the upper limit
    support: float


def forecasts(outcomes: Outcomes) -> Iterator[Forecast]:
    """One of the predicted class, or one of the presence of each finding that is ever known."""
    positive, _, known = outcomes.masks()
    if outcomes.task.exclusive:
        everyone = known[:, 0]
        yield Forecast(None, everyone, outcomes.probabilities, outcomes.truth, outcomes.predicted)
        return
    for at in np.flatnonzero(known.any(axis=0)):
        chance, truth = outcomes.probabilities[:, at], positive[:, at].astype(int)
        both = np.column_stack([1 - chance, chance])
        yield Forecast(outcomes.classes[at], known[:, at], both, truth, np.ones_like(truth))


def calibration_error(forecast: Forecast, bootstrap: Bootstrap) -> Loss:
    """Expected calibration error: the mean gap between a probability and how often it comes true.

    Noise can only add to a sum of absolute gaps, so a percentile interval would never reach the 0
    of a calibrated model. The lower limit instead takes off all that noise could have added.
    """
    known = forecast.known[:, None]
    shares = bootstrap.shares(known) * known
    residuals = (forecast.correct - forecast.confidence) * shares[:, 0]

    by_block = np.zeros((bootstrap.fits.max() + 1, BINS, len(bootstrap.weights)))
    np.add.at(by_block, (bootstrap.fits, forecast.bins, bootstrap.blocks), residuals)
    gaps = by_block.reshape(-1, len(bootstrap.weights)) @ bootstrap.weights
    gaps = divide(gaps, bootstrap.totals(shares))
    errors = np.abs(gaps).sum(axis=0)
    noise = np.abs(gaps[:, 1:] - gaps[:, :1]).sum(axis=0)
    return Loss(float(errors[0]), errors[0] - noise, errors[1:], 1, bootstrap.support(known)[0])


def log_loss(forecast: Forecast, bootstrap: Bootstrap) -> Loss:
    """The mean of -ln(probability of the true answer).

    A loss has no worst case, so the pseudo-patient gets the median loss of each image's least
    likely answer, or the worst real loss if that is larger.
    """
    known = forecast.known[:, None]
    floor = np.finfo(np.result_type(forecast.probabilities, np.float32)).eps
    losses = -np.log(np.maximum(forecast.probabilities, floor), dtype=np.float64)
    true_losses = np.take_along_axis(losses, forecast.truth[:, None], axis=1) * known
    statistic = bootstrap.ratio(true_losses, known)
    worst = max(true_losses.max(), np.median(losses[forecast.known].max(axis=1)))
    replicates = statistic.replicates[0]
    return Loss(float(statistic.value[0]), replicates, replicates, worst, statistic.support[0])


def mean_estimate(losses: Sequence[Loss], rng: np.random.Generator) -> Estimate | None:
    if not losses:
        return None
    lower, upper = [], []
    for loss in losses:
        share = pseudo_share(loss.support, rng, len(losses))
        lower.append(loss.lower * (1 - share))
        upper.append(loss.upper * (1 - share) + share * loss.worst)
    value = float(np.mean([loss.value for loss in losses]))
    return Estimate.of(value, np.mean(lower, axis=0).clip(0), np.mean(upper, axis=0))
