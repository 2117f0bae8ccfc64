"""Probabilities from scores: a softmax with a temperature, and perhaps an intercept a class."""

import numpy as np

from cxrflow.heads.checks import InputError, check_indices, check_positive
from cxrflow.heads.fusion import check_scores, softmax

TEMPERATURES = (1e-3, 1e3)


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """The temperature that best explains class numbers (n,) by held-out scores (n, classes)."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    scores, labels = _checked(scores, labels)
    targets = _smoothed(labels, scores.shape[1])

    def loss(log_temperature: float) -> float:
        logs = log_softmax(scores / np.exp(log_temperature), axis=1)
        return -(targets * logs).sum() / len(labels)

    return float(np.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x))


def fit_with_intercepts(
    scores: np.ndarray, labels: np.ndarray, prevalence: np.ndarray, start: np.ndarray
) -> tuple[float, np.ndarray]:
    """A temperature and intercepts (classes,) for images whose classes occur at `prevalence`.

    The held-out rows are weighted to that prevalence, so they may be drawn at another. A class
    with no row keeps its intercept from `start`.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    scores, labels = _checked(scores, labels)
    present, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    intercepts = np.array(start, np.float64)
    if len(present) < 2:
        return 1.0, intercepts
    weights = (prevalence[present] / counts)[labels, None]
    scores, targets = scores[:, present], weights * _smoothed(labels, len(present))

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(parameters[0] * scores + parameters[1:], axis=1)
        errors = weights * np.exp(logs) - targets
        return -(targets * logs).sum(), np.append((errors * scores).sum(), errors.sum(axis=0))

    # The loss is convex in 1 / temperature, and its bounds are symmetric about 1.
    found = minimize(
        loss,
        np.append(1.0, intercepts[present]),
        jac=True,
        method="L-BFGS-B",
        bounds=[TEMPERATURES, *[(None, None)] * len(present)],
        options={"ftol": 1e-12, "gtol": 1e-9},
    ).x
    intercepts[present] = found[1:]
    return float(1 / found[0]), intercepts


def probabilities(
    scores: np.ndarray, temperature: float, intercepts: np.ndarray | float = 0.0
) -> np.ndarray:
    """Class probabilities, float32 (n, classes)."""
    return softmax(check_scores(scores) / check_positive("temperature", temperature) + intercepts)


def _checked(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = check_scores(scores)
    labels = check_indices("labels", labels, *scores.shape)
    if not len(labels) or scores.shape[1] < 2:
        raise InputError("Calibration needs labels of one row or more, and two classes or more.")
    return scores, labels


def _smoothed(labels: np.ndarray, classes: int) -> np.ndarray:
    """Targets (n, classes) as in Platt scaling, so that a few separated rows claim no certainty.

    A row of a class with m rows is taken to be right with probability (m + 1) / (m + 2).
    """
    smoothing = 1 / (np.bincount(labels)[labels, None] + 2)
    return np.where(labels[:, None] == np.arange(classes), 1 - smoothing, smoothing / (classes - 1))
