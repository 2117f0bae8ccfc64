"""Metrics with 95% intervals: of one model, by the values of a column, and between two models."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.columns import CONFLICTING, MISSING, Column, as_numbers, as_text
from cxrflow.evaluation.statistics.estimates import Spreads, estimate
from cxrflow.evaluation.statistics.intervals import paired_spread
from cxrflow.evaluation.statistics.outcomes import Outcomes
from cxrflow.tasks.metrics import Metrics

MOST_VALUES = 50
_MOST_UNBINNED_NUMBERS = 12
_NUMBER_BINS = 4
_COMPARED = ("balanced_accuracy", "roc_auc", "accuracy", "macro_f1")
_RANDOM_RANKS = 1 / 6  # the mean square of the difference between two uniform numbers


def summarise(outcomes: Outcomes, seed: int = 0) -> Metrics:
    """Means over fits, overall and in `per_class`, each level with its `intervals`."""
    found = estimate(outcomes, seed)
    per_class = {
        name: _with_intervals(counted, found.per_class[name])
        for name, counted in found.counted["per_class"].items()
    }
    return _with_intervals(found.counted, found.overall) | {"per_class": per_class}


def by_value(outcomes: Outcomes, values: Column, seed: int = 0) -> dict[str, Metrics]:
    """A summary for each value of a column that has one cell a row; many numbers are binned."""
    if len(values) != len(outcomes.truth):
        raise CxrflowError(
            f"The column has {len(values)} cells for {len(outcomes.truth)} rows. Give one a row."
        )
    return {name: summarise(outcomes.take(rows), seed) for name, rows in _strata(values).items()}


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
    first, second = estimate(a, seed), estimate(b, seed)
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
            gap = paired_spread(first.figures[name], second.figures[name], value, disagreement)
        differences[name] = {"difference": gap and gap.value, "interval": gap and gap.interval()}
    return differences


def _with_intervals(counted: Metrics, spreads: Spreads) -> Metrics:
    # Counting is exact, where a weighted sum can be off in its last digit.
    metrics: Metrics = {name: spread and spread.value for name, spread in spreads.items()}
    metrics |= counted
    intervals = {
        name: spread and replace(spread, value=metrics[name]).interval()
        for name, spread in spreads.items()
    }
    return metrics | {"intervals": intervals}


def _strata(values: Column) -> dict[str, np.ndarray]:
    """A mask of rows for each value or range, in order, with the conflicting and missing last."""
    text = as_text(values)
    names, numbers = sorted(set(text) - {"", CONFLICTING, MISSING}), as_numbers(text)
    if numbers is not None and len(names) > _MOST_UNBINNED_NUMBERS:
        strata = _ranges(numbers)
    elif len(names) > MOST_VALUES:
        raise CxrflowError(
            f"The column has {len(names):,} different values, and at most {MOST_VALUES} can be "
            "listed. Choose a column with fewer, such as view, sex or site."
        )
    else:
        ordered = names if numbers is None else sorted(names, key=float)
        strata = {name: text == name for name in ordered}
    unknown = {CONFLICTING: text == CONFLICTING, MISSING: np.isin(text, ["", MISSING])}
    return strata | {name: rows for name, rows in unknown.items() if rows.any()}


def _ranges(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Bins of about equal size, each named by the lowest and highest number in it."""
    cuts = np.nanquantile(numbers, np.arange(1, _NUMBER_BINS) / _NUMBER_BINS)
    ranges = {}
    for low, high in pairwise([-np.inf, *cuts, np.inf]):
        rows = (numbers > low) & (numbers <= high)
        if rows.any():
            ends = np.unique([numbers[rows].min(), numbers[rows].max()])
            ranges[" to ".join(np.format_float_positional(end, trim="-") for end in ends)] = rows
    return ranges
