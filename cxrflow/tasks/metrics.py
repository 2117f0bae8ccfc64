"""Classification metrics as JSON-ready dicts, with None wherever a figure is undefined."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from cxrflow.errors import CxrflowError

Metrics = dict[str, Any]

_CLASS_RATES = (
    "sensitivity",
    "specificity",
    "false_positive_rate",
    "precision",
    "f1",
    "one_vs_rest_accuracy",
)
# For a class with no images these could only be 0, whatever the model, so they are undefined.
NEED_IMAGES = ("precision", "f1")
# Each of these is the mean, over the classes that have images and define it, of a class's rate.
MEANS = {
    "macro_f1": "f1",
    "balanced_accuracy": "sensitivity",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "false_positive_rate": "false_positive_rate",
    "precision": "precision",
    "one_vs_rest_accuracy": "one_vs_rest_accuracy",
}


def class_fractions(hits: Any, actual: Any, called: Any, images: Any) -> dict[str, tuple[Any, Any]]:
    """The numerator and denominator of each rate of a class, from counts or arrays of them."""
    rejections = images - actual - called + hits
    return {
        "sensitivity": (hits, actual),
        "specificity": (rejections, images - actual),
        "false_positive_rate": (called - hits, images - actual),
        "precision": (hits, called),
        "f1": (2 * hits, actual + called),
        "one_vs_rest_accuracy": (hits + rejections, images),
    }


def classification_metrics(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> Metrics:
    """Metrics of `predicted` (n,) against `truth` (n,), both indices into `classes`.

    `confusion[i][j]` counts images of class i that were called j.
    """
    confusion = _confusion(np.asarray(truth), np.asarray(predicted), len(classes))
    images = int(confusion.sum())
    per_class = {}
    for index, name in enumerate(classes):
        hits = int(confusion[index, index])
        actual, called = int(confusion[index].sum()), int(confusion[:, index].sum())
        fractions = class_fractions(hits, actual, called, images)
        per_class[name] = {"images": actual} | {
            rate: _ratio(*fractions[rate]) if actual or rate not in NEED_IMAGES else None
            for rate in _CLASS_RATES
        }
    tested = [row for row in per_class.values() if row["images"]]
    return {
        "images": images,
        "accuracy": _ratio(int(confusion.trace()), images),
        **{name: _mean(row[rate] for row in tested) for name, rate in MEANS.items()},
        "confusion": confusion.tolist(),
        "per_class": per_class,
    }


def mean_metrics(fits: Sequence[Metrics]) -> Metrics:
    """Average each rate over the fits that define it, and sum the counts.

    `accuracy_sd` is the sample standard deviation of the fits' accuracies.
    """
    if len({tuple(fit["per_class"]) for fit in fits}) != 1:
        raise CxrflowError("Metrics are averaged over one fit or more, all with the same classes.")
    accuracies = [fit["accuracy"] for fit in fits if fit["accuracy"] is not None]
    return {
        **_combine(fits, ("accuracy", *MEANS)),
        "accuracy_sd": stdev(accuracies) if len(accuracies) > 1 else None,
        "confusion": np.sum([fit["confusion"] for fit in fits], axis=0).tolist(),
        "per_class": {
            name: _combine([fit["per_class"][name] for fit in fits], _CLASS_RATES)
            for name in fits[0]["per_class"]
        },
    }


def _confusion(truth: np.ndarray, predicted: np.ndarray, size: int) -> np.ndarray:
    if truth.ndim != 1 or truth.shape != predicted.shape:
        raise CxrflowError(
            f"Metrics need one prediction an image, not shapes {truth.shape} and {predicted.shape}."
        )
    if not np.isin([truth, predicted], np.arange(size)).all():
        raise CxrflowError(f"Metrics need labels that are class numbers from 0 to {size - 1}.")
    cells = truth.astype(np.int64) * size + predicted.astype(np.int64)
    return np.bincount(cells, minlength=size * size).reshape(size, size)


def _combine(rows: Sequence[Metrics], rates: Sequence[str]) -> Metrics:
    means = {rate: _mean(row[rate] for row in rows) for rate in rates}
    return {"images": sum(row["images"] for row in rows), **means}


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def check_probabilities(probabilities: np.ndarray) -> None:
    if probabilities.ndim != 2 or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise CxrflowError(
            "Probabilities must be a table (images, classes) of numbers from 0 to 1."
        )
