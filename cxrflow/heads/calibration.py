"""Probabilities from scores by temperature scaling, which keeps the order of the classes."""

import numpy as np

from cxrflow.heads.checks import InputError, check_integers, check_positive
from cxrflow.heads.fusion import check_scores, softmax

TEMPERATURES = (1e-3, 1e3)


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """The temperature that best explains class numbers (n,) by held-out scores (n, classes).

    As in Platt scaling, a row of a class with m rows is taken to be right with probability
    (m + 1) / (m + 2). A few perfectly separated rows then cannot claim certainty.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    scores = check_scores(scores)
    rows, classes = scores.shape
    labels = check_integers("labels", labels, rows)
    if not rows or classes < 2 or labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            "Calibration needs one row or more, scores of two classes or more, "
            "and labels that number the columns of those scores from 0."
        )
    doubt = 1 / (np.bincount(labels)[labels, None] + 2)
    targets = np.where(labels[:, None] == np.arange(classes), 1 - doubt, doubt / (classes - 1))

    def loss(log_temperature: float) -> float:
        return -(targets * log_softmax(scores / np.exp(log_temperature), axis=1)).sum() / rows

    return float(np.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x))


def probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Class probabilities, float32 (n, classes)."""
    return softmax(check_scores(scores) / check_positive("temperature", temperature))
