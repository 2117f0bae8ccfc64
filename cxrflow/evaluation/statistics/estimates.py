"""Every metric of a set of outcomes, with the replicates behind its interval."""

from dataclasses import dataclass

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.areas import curve_areas
from cxrflow.evaluation.statistics.bootstrap import Bootstrap, Figure
from cxrflow.evaluation.statistics.intervals import Spread, mean_spread, rate_spread
from cxrflow.evaluation.statistics.outcomes import Outcomes
from cxrflow.evaluation.statistics.reliability import calibration_error, log_loss
from cxrflow.evaluation.statistics.roc_interval import roc_spread
from cxrflow.tasks.metrics import (
    MEANS,
    NEED_IMAGES,
    Metrics,
    class_fractions,
    classification_metrics,
    mean_metrics,
)

Spreads = dict[str, Spread | None]


@dataclass(frozen=True)
class Estimates:
    counted: Metrics  # as mean_metrics gives them
    overall: Spreads
    per_class: dict[str, Spreads]
    figures: dict[str, Figure]  # what the overall metrics are means of


def estimate(outcomes: Outcomes, seed: int) -> Estimates:
    """Outcomes with the same groups get the same weights from one seed, so they can be paired."""
    if not len(outcomes.truth):
        raise CxrflowError("There are no test images to measure. Evaluate on more images.")
    rng = np.random.default_rng(seed)
    bootstrap = Bootstrap(outcomes, rng)
    masks = [outcomes.fits == fit for fit in np.unique(outcomes.fits)]
    counted = mean_metrics(
        [
            classification_metrics(outcomes.truth[rows], outcomes.predicted[rows], outcomes.classes)
            for rows in masks
        ]
    )

    identity = np.eye(len(outcomes.classes), dtype=np.int8)
    actual, called = identity[outcomes.truth], identity[outcomes.predicted]
    hits, images = actual * called, np.ones_like(actual)
    # A class counts in a mean only in the fits that have images of it.
    tested = bootstrap.in_fit(actual)
    rates, counting = {}, {}
    for name, (part, whole) in class_fractions(hits, actual, called, images).items():
        rates[name] = counting[name] = bootstrap.ratio(part * tested, whole * tested)
        if name not in NEED_IMAGES and not tested.all():
            rates[name] = bootstrap.ratio(part, whole)
    figures = {"accuracy": bootstrap.ratio(hits.sum(axis=1, keepdims=True), images[:, :1])}
    figures |= {name: counting[rate] for name, rate in MEANS.items()}
    overall: Spreads = {name: mean_spread(f, counted[name], rng) for name, f in figures.items()}

    figures |= curve_areas(outcomes, bootstrap)
    roc, rates["pr_auc"] = figures["roc_auc"], figures["pr_auc"]
    larger_side = np.maximum(bootstrap.support(actual), bootstrap.support(1 - actual))
    overall["roc_auc"] = roc_spread(roc, larger_side, list(range(len(outcomes.classes))))
    defined = rates["pr_auc"].value[~np.isnan(roc.value)]
    mean = float(defined.mean()) if len(defined) else None
    overall["pr_auc"] = mean_spread(rates["pr_auc"], mean, rng)
    overall["calibration_error"] = calibration_error(outcomes, bootstrap, rng)
    overall["log_loss"] = log_loss(outcomes, bootstrap, rng)
    per_class = {
        label: {name: rate_spread(figure, index, rng) for name, figure in rates.items()}
        | {"roc_auc": roc_spread(roc, larger_side, [index])}
        for index, label in enumerate(outcomes.classes)
    }
    # Metrics that restate another share its replicates, so that their intervals agree.
    overall["sensitivity"] = overall["balanced_accuracy"]
    if (right := overall["accuracy"]) and tested.all():
        # A mistake is wrong for two of the classes.
        overall["one_vs_rest_accuracy"] = right.complement().complement(2 / len(outcomes.classes))
    for spreads in (overall, *per_class.values()):
        specificity = spreads["specificity"]
        spreads["false_positive_rate"] = specificity and specificity.complement()
    return Estimates(counted, overall, per_class, figures)
