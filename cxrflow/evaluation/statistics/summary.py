"""Metrics with 95% confidence intervals: of one model, by subgroup, and between two models."""

from dataclasses import dataclass, replace

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.emphasis import emphasis
from cxrflow.evaluation.statistics import calibration
from cxrflow.evaluation.statistics.areas import curve_areas
from cxrflow.evaluation.statistics.bootstrap import Bootstrap, Statistic
from cxrflow.evaluation.statistics.columns import Cells, subgroups
from cxrflow.evaluation.statistics.intervals import (
    Estimate,
    paired_estimate,
    rate_estimate,
    roc_estimate,
)
from cxrflow.evaluation.statistics.units import Units
from cxrflow.tasks import metrics
from cxrflow.tasks.metrics import MEANS, NEED_IMAGES, Metrics
from cxrflow.tasks.outcomes import Outcomes

_AREAS = ("roc_auc", "pr_auc")
_LOSSES = {"calibration_error": calibration.calibration_error, "log_loss": calibration.log_loss}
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


def by_value(
    outcomes: Outcomes, values: Cells, seed: int = 0, units: Units | None = None
) -> dict[str, Metrics]:
    """A summary for each value of a column that has one cell a row; many numbers are binned.

    With `units`, each value's images are pooled apart from the others', and its patients counted.
    """
    if len(values) != len(outcomes.truth):
        raise CxrflowError(
            f"The column has {len(values)} cells for {len(outcomes.truth)} rows. Give one a row."
        )
    found = {}
    for name, rows in subgroups(values).items():
        part, own = outcomes.take(rows), units and units.take(rows)
        found[name] = summarise(own.pool(part) if own else part, seed)
        found[name] |= own.patient_counts() if own else {}
    return found


def difference(a: Outcomes, b: Outcomes, seed: int = 0) -> dict[str, Metrics]:
    """The metrics of `a` less those of `b`, with intervals from weighting both alike.

    With findings, each area also has its difference for each of them, in `per_class`.
    """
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

    def gap(name: str, at: int | None = None) -> Metrics:
        ours, theirs = (
            (found.overall if at is None else found.per_class[a.classes[at]])[name]
            for found in (first, second)
        )
        if not (ours and theirs):
            return {"difference": None, "interval": None}
        x, y = first.statistics[name], second.statistics[name]
        if at is not None:
            x, y = x.take([at]), y.take([at])
        disagreement = _RANDOM_RANKS * (not same_scores) if name in _AREAS else 1 - same_labels
        estimate = paired_estimate(x, y, ours.value - theirs.value, disagreement)
        return {"difference": estimate.value, "interval": estimate.interval()}

    differences = {name: gap(name) for name in emphasis(first.counted).headline}
    for name in () if a.task.exclusive else _AREAS:
        differences[name]["per_class"] = {c: gap(name, at) for at, c in enumerate(a.classes)}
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
        [outcomes.take(outcomes.fits == fit).counted() for fit in np.unique(outcomes.fits)]
    )

    positive, predicted, known = outcomes.masks()
    # A class counts in a mean only in the fits that have images of it.
    tested = bootstrap.in_fit(positive)
    rates, in_means = {}, {}
    for name, (part, whole) in metrics.class_fractions(positive, predicted, known).items():
        rates[name] = in_means[name] = bootstrap.ratio(part * tested, whole * tested)
        if name not in NEED_IMAGES and not tested.all():
            rates[name] = bootstrap.ratio(part, whole)
    statistics = {"accuracy": bootstrap.ratio(*metrics.exact_matches(positive, predicted, known))}
    statistics |= {name: in_means[rate] for name, rate in MEANS.items()}
    if not (exclusive := outcomes.task.exclusive):
        statistics["balanced_accuracy"] = _both_sides(outcomes, bootstrap)
    overall = {
        name: rate_estimate(statistic, range(len(statistic.value)), counted[name], rng)
        for name, statistic in statistics.items()
    }

    statistics |= curve_areas(outcomes, bootstrap)
    roc, rates["pr_auc"] = statistics["roc_auc"], statistics["pr_auc"]
    larger_side = np.maximum(bootstrap.support(positive), bootstrap.support(known & ~positive))
    overall["roc_auc"] = roc_estimate(roc, larger_side, classes, exclusive)
    defined = rates["pr_auc"].value[~np.isnan(roc.value)]
    mean = float(defined.mean()) if len(defined) else None
    overall["pr_auc"] = rate_estimate(rates["pr_auc"], classes, mean, rng)
    losses: dict[str, dict[str | None, calibration.Loss]] = {name: {} for name in _LOSSES}
    for forecast in calibration.forecasts(outcomes):
        for name, measure in _LOSSES.items():
            losses[name][forecast.finding] = measure(forecast, bootstrap)
    for name, each in losses.items():
        overall[name] = calibration.mean_estimate(list(each.values()), rng)
    per_class = {
        label: {name: rate_estimate(r, [c], float(r.value[c]), rng) for name, r in rates.items()}
        | {"roc_auc": roc_estimate(roc, larger_side, [c], exclusive)}
        for c, label in enumerate(outcomes.classes)
    }
    # Metrics that restate another share its replicates, so that their intervals agree.
    if exclusive:
        overall["sensitivity"] = overall["balanced_accuracy"]
        if (accuracy := overall["accuracy"]) and tested.all():
            # With one label an image, each error is wrong for exactly two classes.
            overall["one_vs_rest_accuracy"] = accuracy.complement().complement(2 / len(classes))
    else:
        for c, (label, own) in enumerate(per_class.items()):
            value, sides = counted["per_class"][label]["balanced_accuracy"], [c, len(classes) + c]
            own["balanced_accuracy"] = rate_estimate(
                statistics["balanced_accuracy"], sides, value, rng
            )
            for name, each in losses.items():
                own[name] = calibration.mean_estimate([each[label]] if label in each else [], rng)
    for estimates in (overall, *per_class.values()):
        specificity = estimates["specificity"]
        estimates["false_positive_rate"] = specificity and specificity.complement()
    return _Estimates(counted, overall, per_class, statistics)


def _both_sides(outcomes: Outcomes, bootstrap: Bootstrap) -> Statistic:
    """Each finding's sensitivity and then each one's specificity, in the fits that define both."""
    positive, predicted, known = outcomes.masks()
    negative = known & ~positive
    ranked = np.tile(bootstrap.in_fit(positive) & bootstrap.in_fit(negative), 2)
    whole = np.hstack([positive, negative]) & ranked
    return bootstrap.ratio(np.hstack([predicted, ~predicted]) & whole, whole)
