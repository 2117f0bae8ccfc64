"""How far probabilities can be taken at their word: calibration error and log loss."""

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import Bootstrap
from cxrflow.evaluation.statistics.intervals import Spread, imagined_share
from cxrflow.evaluation.statistics.outcomes import Outcomes

BINS = 10


def calibration_error(outcomes: Outcomes, bootstrap: Bootstrap, rng: np.random.Generator) -> Spread:
    """The mean gap between confidence in the predicted class and accuracy, over bins of confidence.

    Noise can only add to a sum of absolute gaps, so a percentile interval would never reach the 0
    of a calibrated model. The lower limit instead takes off all that noise could have added.
    """
    rows = np.arange(len(outcomes.truth))
    confidence = outcomes.probabilities[rows, outcomes.predicted].astype(np.float64)
    bins = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence)
    everyone = np.ones((len(rows), 1))
    shares = bootstrap.shares(everyone)
    misses = ((outcomes.truth == outcomes.predicted) - confidence) * shares[:, 0]

    by_block = np.zeros((bootstrap.fits.max() + 1, BINS, len(bootstrap.weights)))
    np.add.at(by_block, (bootstrap.fits, bins, bootstrap.blocks), misses)
    gaps = by_block.reshape(-1, len(bootstrap.weights)) @ bootstrap.weights
    gaps /= bootstrap.totals(shares)
    errors = np.abs(gaps).sum(axis=0)
    noise = np.abs(gaps[:, 1:] - gaps[:, :1]).sum(axis=0)
    share = imagined_share(bootstrap.support(everyone)[0], rng)
    lower = np.maximum(errors[0] - noise, 0) * (1 - share)
    return Spread.of(float(errors[0]), lower, errors[1:] * (1 - share) + share)


def log_loss(outcomes: Outcomes, bootstrap: Bootstrap, rng: np.random.Generator) -> Spread:
    """The mean of -ln(probability of the true class).

    A loss has no worst case, so the imagined patient is given the model's boldest denial: the
    lowest probability that it typically gives to any class, or its worst real loss if larger.
    """
    floor = np.finfo(np.result_type(outcomes.probabilities, np.float32)).eps
    losses = -np.log(np.maximum(outcomes.probabilities, floor), dtype=np.float64)
    suffered = np.take_along_axis(losses, outcomes.truth[:, None], axis=1)
    figure = bootstrap.ratio(suffered, np.ones_like(suffered))
    worst = max(suffered.max(), np.median(losses.max(axis=1)))
    share = imagined_share(figure.support[0], rng)
    lower = figure.replicates[0] * (1 - share)
    return Spread.of(float(figure.value[0]), lower, lower + share * worst)
