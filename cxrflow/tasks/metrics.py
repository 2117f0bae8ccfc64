"""Classification metrics as JSON-ready dicts, with None wherever a figure is undefined."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from cxrflow.errors import CxrflowError

Metrics = dict[str, Any]

_COUNTS = ("images", "unknown", "confusion")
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


def class_fractions(
    positive: np.ndarray, predicted: np.ndarray, known: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """What each image adds to the numerator and denominator of each class's rates.

    All arrays are (n, classes). A label that is not `known` adds nothing.
    """
    positive, predicted, known = (m.astype(np.int8) * known for m in (positive, predicted, known))
    true_positive, true_negative = positive * predicted, known - (positive | predicted)
    return {
        "sensitivity": (true_positive, positive),
        "specificity": (true_negative, known - positive),
        "false_positive_rate": (predicted - true_positive, known - positive),
        "precision": (true_positive, predicted),
        "f1": (2 * true_positive, positive + predicted),
        "one_vs_rest_accuracy": (true_positive + true_negative, known),
    }


def class_metrics(
    positive: np.ndarray, predicted: np.ndarray, known: np.ndarray, classes: Sequence[str]
) -> Metrics:
    """Each class against the rest, and the macro means, from bool (n, classes) of any task."""
    per_class = [{"images": images} for images in (positive & known).sum(axis=0).tolist()]
    for rate, fraction in class_fractions(positive, predicted, known).items():
        for row, part, whole in zip(per_class, *np.sum(fraction, axis=1).tolist(), strict=True):
            row[rate] = (
                part / whole if whole and (row["images"] or rate not in NEED_IMAGES) else None
            )
    tested = [row for row in per_class if row["images"]]
    means = {name: mean_defined(row[rate] for row in tested) for name, rate in MEANS.items()}
    return {"images": len(known), **means, "per_class": dict(zip(classes, per_class, strict=True))}


def single_label_metrics(truth: np.ndarray, predicted: np.ndarray, size: int) -> Metrics:
    """Accuracy, and `confusion[i][j]`: the images of class i that were predicted as j."""
    if truth.ndim != 1 or truth.shape != predicted.shape:
        raise CxrflowError(
            f"Metrics need one prediction an image, not shapes {truth.shape} and {predicted.shape}."
        )
    if not np.isin([truth, predicted], np.arange(size)).all():
        raise CxrflowError(f"Metrics need labels that are class numbers from 0 to {size - 1}.")
    cells = truth.astype(np.int64) * size + predicted.astype(np.int64)
    return {
        "accuracy": float(np.mean(truth == predicted)) if len(truth) else None,
        "confusion": np.bincount(cells, minlength=size * size).reshape(size, size).tolist(),
    }


def classification_metrics(
    truth: np.ndarray, predicted: np.ndarray, classes: Sequence[str]
) -> Metrics:
    """Both kinds of metric, for `truth` and `predicted` (n,) that are indices into `classes`."""
    metrics = single_label_metrics(truth, predicted, len(classes))
    positive, called = np.eye(len(classes), dtype=bool)[np.array([truth, predicted], int)]
    return metrics | class_metrics(positive, called, np.ones_like(positive), classes)


def multi_label_metrics(
    positive: np.ndarray, predicted: np.ndarray, known: np.ndarray, classes: Sequence[str]
) -> Metrics:
    """`class_metrics`, where balanced accuracy is each finding's own, of its two sides."""
    metrics = class_metrics(positive, predicted, known, classes)
    rows = metrics["per_class"].values()
    for row, unknown in zip(rows, (~known).sum(axis=0).tolist(), strict=True):
        sides: list[Any] = [row["sensitivity"], row["specificity"]]
        row["balanced_accuracy"] = None if None in sides else fmean(sides)
        row["unknown"] = unknown
    right, labelled = (int(mask.sum()) for mask in exact_matches(positive, predicted, known))
    return metrics | {
        "accuracy": right / labelled if labelled else None,
        "balanced_accuracy": mean_defined(row["balanced_accuracy"] for row in rows),
    }


def exact_matches(
    positive: np.ndarray, predicted: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Accuracy's fraction, bool (n, 1): all known labels are right, and some label is known."""
    labelled = known.sum(axis=1, keepdims=True) > 0
    return labelled & ~((positive != predicted) & known).any(axis=1, keepdims=True), labelled


def mean_metrics(fits: Sequence[Metrics]) -> Metrics:
    """Average each rate over the fits that define it, and sum the counts.

    `accuracy_sd` is the sample standard deviation of the fits' accuracies.
    """
    if len({tuple(fit["per_class"]) for fit in fits}) != 1:
        raise CxrflowError("Metrics are averaged over one fit or more, all with the same classes.")
    accuracies = [fit["accuracy"] for fit in fits if fit.get("accuracy") is not None]
    return {**_combine(fits), "accuracy_sd": stdev(accuracies) if len(accuracies) > 1 else None}


def _combine(values: Sequence[Any], name: str = "") -> Any:
    if isinstance(values[0], dict):
        return {key: _combine([value[key] for value in values], key) for key in values[0]}
    return np.sum(values, axis=0).tolist() if name in _COUNTS else mean_defined(values)


def mean_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def check_probabilities(probabilities: np.ndarray) -> None:
    if probabilities.ndim != 2 or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise CxrflowError(
            "Probabilities must be a table (images, classes) of numbers from 0 to 1."
        )
