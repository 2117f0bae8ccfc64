"""The statistics that exist only with one label an image: accuracy, calibration error, log loss."""

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import Bootstrap, Statistic
from cxrflow.evaluation.statistics.intervals import Estimate, pseudo_share
from cxrflow.tasks.outcomes import Outcomes

_BINS = 10


def accuracy(outcomes: Outcomes, bootstrap: Bootstrap) -> Statistic:
    correct = (outcomes.truth == outcomes.predicted)[:, None]
    return bootstrap.ratio(correct, np.ones_like(correct))


def confidence_bins(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each prediction (n,): its probability, whether it is correct, and its equal-width bin."""
    confidence = outcomes.task.confidence(outcomes.probabilities, outcomes.predicted).astype(float)
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidence)
    return confidence, outcomes.truth == outcomes.predicted, bins


def calibration_error(
    outcomes: Outcomes, bootstrap: Bootstrap, rng: np.random.Generator
) -> Estimate:
    """Top-label expected calibration error: the mean gap between confidence and accuracy.

    Noise can only add to a sum of absolute gaps, so a percentile interval would never reach the 0
    of a calibrated model. The lower limit instead takes off all that noise could have added.
    """
    confidence, correct, bins = confidence_bins(outcomes)
    everyone = np.ones((len(bins), 1))
    shares = bootstrap.shares(everyone)
    residuals = (correct - confidence) * shares[:, 0]

    by_block = np.zeros((bootstrap.fits.max() + 1, _BINS, len(bootstrap.weights)))
    np.add.at(by_block, (bootstrap.fits, bins, bootstrap.blocks), residuals)
    gaps = by_block.reshape(-1, len(bootstrap.weights)) @ bootstrap.weights
    gaps /= bootstrap.totals(shares)
    errors = np.abs(gaps).sum(axis=0)
    noise = np.abs(gaps[:, 1:] - gaps[:, :1]).sum(axis=0)
    share = pseudo_share(bootstrap.support(everyone)[0], rng)
    lower = np.maximum(errors[0] - noise, 0) * (1 - share)
    return Estimate.of(float(errors[0]), lower, errors[1:] * (1 - share) + share)


def log_loss(outcomes: Outcomes, bootstrap: Bootstrap, rng: np.random.Generator) -> Estimate:
    """The mean of -ln(probability of the true class).

    A loss has no worst case, so the pseudo-patient gets the median loss of each image's least
    likely class, or the worst real loss if that is larger.
    """
    floor = np.finfo(np.result_type(outcomes.probabilities, np.float32)).eps
    losses = -np.log(np.maximum(outcomes.probabilities, floor), dtype=np.float64)
    true_losses = np.take_along_axis(losses, outcomes.truth[:, None], axis=1)
    statistic = bootstrap.ratio(true_losses, np.ones_like(true_losses))
    worst = max(true_losses.max(), np.median(losses.max(axis=1)))
    share = pseudo_share(statistic.support[0], rng)
    lower = statistic.replicates[0] * (1 - share)
    return Estimate.of(float(statistic.value[0]), lower, lower + share * worst)
