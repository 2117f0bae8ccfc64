"""From probabilities to a class: the decision rule, and thresholds for a target sensitivity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.tasks.metrics import check_probabilities

_ROUNDING = 1e-9  # 1 - 0.9 is a little under a tenth in binary


@dataclass(frozen=True)
class OperatingPoint:
    """`sensitivity` and `specificity` are those of the images that the threshold was chosen on."""

    label: int
    target: float
    threshold: float
    sensitivity: float
    specificity: float


def choose(
    truth: np.ndarray, probabilities: np.ndarray, label: int, target: float
) -> OperatingPoint:
    """The highest threshold that is expected to reach `target` on new images.

    `truth` (n,) and `probabilities` (n, classes) are of held-out training rows. A new positive
    falls below the k-th lowest of m positives with probability k / (m + 1), which fixes k.
    """
    if not 0 < target < 1:
        raise CxrflowError(
            f"The target sensitivity must be above 0 and below 1, such as 0.95, not {target}."
        )
    scores = _scores(probabilities, label)
    positive = np.asarray(truth) == label
    count, miss_rate = int(positive.sum()), (1 - target) * (1 + _ROUNDING)
    rank = min(math.floor(miss_rate * (count + 1)), count)
    if rank < 1:
        raise CxrflowError(
            f"A sensitivity of {target:g} needs {max(1, math.ceil(1 / miss_rate) - 1):,} held-out "
            f"images of the class, and there are {count:,}. Lower the target or train on more."
        )
    if positive.all():
        raise CxrflowError("A threshold needs held-out images of another class. Train on more.")
    threshold = float(np.sort(scores[positive])[rank - 1])
    predicted = scores >= threshold
    sensitivity, specificity = predicted[positive].mean(), (~predicted[~positive]).mean()
    return OperatingPoint(
        int(label), float(target), threshold, float(sensitivity), float(specificity)
    )


def decide(
    probabilities: np.ndarray,
    point: OperatingPoint | None,
    prevalence: Sequence[float] | None = None,
) -> np.ndarray:
    """int (n,): the point's class at or above its threshold, else the best of the others.

    The best is the likeliest, or given `prevalence` (classes,), the one whose probability is the
    largest multiple of it. That maximises the expected balanced accuracy.
    """
    ratios = np.asarray(probabilities, np.float64) / (1 if prevalence is None else prevalence)
    if point is not None:
        predicted = _scores(probabilities, point.label) >= point.threshold
        ratios[:, point.label] = np.where(predicted, np.inf, -1)
    return ratios.argmax(axis=1)


def _scores(probabilities: np.ndarray, label: int) -> np.ndarray:
    probabilities = np.asarray(probabilities, np.float64)
    check_probabilities(probabilities)
    classes = probabilities.shape[1]
    if classes < 2 or not 0 <= label < classes:
        raise CxrflowError(
            f"A threshold is for one of two classes or more, not for number {label} of {classes}."
        )
    return probabilities[:, label]
