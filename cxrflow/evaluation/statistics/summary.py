"""Metrics with 95% confidence intervals: of one model, by subgroup, and between two models."""

from dataclasses import dataclass, replace

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics import single_label
from cxrflow.evaluation.statistics.areas import curve_areas
from cxrflow.evaluation.statistics.bootstrap import Bootstrap, Statistic
from cxrflow.evaluation.statistics.columns import Cells, subgroups
from cxrflow.evaluation.statistics.intervals import (
    Estimate,
    paired_estimate,
    rate_estimate,
    roc_estimate,
)
from cxrflow.tasks import metrics
from cxrflow.tasks.metrics import MEANS, NEED_IMAGES, Metrics
from cxrflow.tasks.outcomes import Outcomes

_COMPARED = ("balanced_accuracy", "roc_auc", "accuracy", "macro_f1")
_RANDOM_RANKS = 1 / 6  # the mean square of the difference between two uniform numbers


@dataclass(frozen=True)
class _Estimates:
    counted: Metrics  # the point estimates that come from counts
    overall: dict[str, Estimate | None]
    per_class: dict[str, dict[str, Estimate | None]]
    statistics: dict[str, Statistic]  # what the overall metrics are means of


def summarise(outcomes: Outcomes, seed: int = 0) -> Metrics:
    """Means over fits, overall and in `per_class`, each level with its `intervals`."""
    found = _estimate(outcomes, seed)
    per_class = {
        name: _with_intervals(counted, found.per_class[name])
        for name, counted in found.counted["per_class"].items()
    }
    return _with_intervals(found.counted, found.overall) | {"per_class": per_class}


def by_value(outcomes: Outcomes, values: Cells, seed: int = 0) -> dict[str, Metrics]:
    """A summary for each value of a column that has one cell a row; many numbers are binned."""
    if len(values) != len(outcomes.truth):
        raise CxrflowError(
            f"The column has {len(values)} cells for {len(outcomes.truth)} rows. Give one a row."
        )
    return {name: summarise(outcomes.take(rows), seed) for name, rows in subgroups(values).items()}


def difference(a: Outcomes, b: Outcomes, seed: int = 0) -> dict[str, Metrics]:
    """The metrics of `a` less those of `b`, with intervals from weighting both alike."""
    if not (
        a.classes == b.classes
        and np.array_equal(a.truth, b.truth)
        and np.array_equal(a.groups, b.groups)
    ):
        raise CxrflowError(
            "Two models are compared on the same classes and the same images, in the same order."
        )
    first, second = _estimate(a, seed), _estimate(b, seed)
    # On a patient who was not sampled, one model may be right and the other wrong, or each may
    # rank the patient at random: unless the two are one model, as far as the metric can see.
    same_scores = np.allclose(a.probabilities, b.probabilities, rtol=0, atol=1e-6)
    same_labels = same_scores and np.array_equal(a.predicted, b.predicted)
    differences = {}
    for name in _COMPARED:
        disagreement = _RANDOM_RANKS * (not same_scores) if name == "roc_auc" else 1 - same_labels
        ours, theirs, gap = first.overall[name], second.overall[name], None
        if ours and theirs:
            value = ours.value - theirs.value
            gap = paired_estimate(
                first.statistics[name], second.statistics[name], value, disagreement
            )
        differences[name] = {"difference": gap and gap.value, "interval": gap and gap.interval()}
    return differences


def _with_intervals(counted: Metrics, estimates: dict[str, Estimate | None]) -> Metrics:
    # Counting is exact, where a weighted sum can be off in its last digit.
    values: Metrics = {name: estimate and estimate.value for name, estimate in estimates.items()}
    values |= counted
    intervals = {
        name: estimate and replace(estimate, value=values[name]).interval()
        for name, estimate in estimates.items()
    }
    return values | {"intervals": intervals}


def _estimate(outcomes: Outcomes, seed: int) -> _Estimates:
    """Outcomes with the same groups get the same weights from one seed, so they can be paired."""
    if not len(outcomes.truth):
        raise CxrflowError("There are no test images to measure. Evaluate on more images.")
    rng, classes = np.random.default_rng(seed), range(len(outcomes.classes))
    bootstrap = Bootstrap(outcomes, rng)
    counted = metrics.mean_metrics(
        [
            metrics.class_metrics(*fit.masks(), fit.classes)
            | metrics.single_label_metrics(fit.truth, fit.predicted, len(classes))
            for fit in (outcomes.take(outcomes.fits == n) for n in np.unique(outcomes.fits))
        ]
    )

    positive, predicted, known = outcomes.masks()
    # A class counts in a mean only in the fits that have images of it.
    tested = bootstrap.in_fit(positive)
    rates, in_means = {}, {}
    for name, (part, whole) in metrics.class_fractions(positive, predicted, known).items():
        rates[name] = in_means[name] = bootstrap.ratio(part * tested, whole * tested)
        if name not in NEED_IMAGES and not tested.all():
            rates[name] = bootstrap.ratio(part, whole)
    statistics = {"accuracy": single_label.accuracy(outcomes, bootstrap)}
    statistics |= {name: in_means[rate] for name, rate in MEANS.items()}
    overall = {
        name: rate_estimate(statistic, range(len(statistic.value)), counted[name], rng)
        for name, statistic in statistics.items()
    }

    statistics |= curve_areas(outcomes, bootstrap)
    roc, rates["pr_auc"] = statistics["roc_auc"], statistics["pr_auc"]
    larger_side = np.maximum(bootstrap.support(positive), bootstrap.support(known & ~positive))
    overall["roc_auc"] = roc_estimate(roc, larger_side, classes)
    defined = rates["pr_auc"].value[~np.isnan(roc.value)]
    mean = float(defined.mean()) if len(defined) else None
    overall["pr_auc"] = rate_estimate(rates["pr_auc"], classes, mean, rng)
    overall["calibration_error"] = single_label.calibration_error(outcomes, bootstrap, rng)
    overall["log_loss"] = single_label.log_loss(outcomes, bootstrap, rng)
    per_class = {
        label: {name: rate_estimate(r, [c], float(r.value[c]), rng) for name, r in rates.items()}
        | {"roc_auc": roc_estimate(roc, larger_side, [c])}
        for c, label in enumerate(outcomes.classes)
    }
    # Metrics that restate another share its replicates, so that their intervals agree.
    overall["sensitivity"] = overall["balanced_accuracy"]
    if (accuracy := overall["accuracy"]) and tested.all():
        # With one label an image, each error is wrong for exactly two classes.
        overall["one_vs_rest_accuracy"] = accuracy.complement().complement(2 / len(classes))
    for estimates in (overall, *per_class.values()):
        specificity = estimates["specificity"]
        estimates["false_positive_rate"] = specificity and specificity.complement()
    return _Estimates(counted, overall, per_class, statistics)
