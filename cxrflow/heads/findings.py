"""Multi-label targets, int8 (n, findings): 1, 0 or ``UNKNOWN``.

Every head estimates a finding's *lift*: its log odds for a row, less those of its prevalence.
A balanced head's score is the lift, and any other's is the log odds. Either is called above 0.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cxrflow.heads.checks import InputError

UNKNOWN = -1
# With this many rows on its rarer side, a finding counts half as much as a common one in a search.
_HALF_WEIGHT_ROWS = 20
_ABOVE_CHANCE, _CLEAR_FALL = 0.6, 0.003


def are_findings(y: Any) -> bool:
    """Whether y has a column for each finding. A lone column of other values holds classes."""
    y = np.asarray(y)
    return y.ndim == 2 and (y.shape[1] > 1 or bool(_allowed(y).all()))


def check_findings(y: Any) -> np.ndarray:
    y = np.asarray(y)
    if not (allowed := _allowed(y)).all():
        raise InputError(
            f"A y of shape {y.shape} has a column for each finding, but it holds {y[~allowed][0]}. "
            "Write 1 for present, 0 for absent and -1 for unknown."
        )
    if not varies(y).any():
        raise InputError(
            "No column of y holds both a 1 and a 0, so each finding has only one class. "
            "Give rows with and without a finding, or give classes as a y of shape (n,)."
        )
    return y.astype(np.int8, order="C")


def _allowed(y: np.ndarray) -> np.ndarray:
    return (y == 1) | (y == 0) | (y == UNKNOWN)


def prior_log_odds(targets: np.ndarray) -> np.ndarray:
    """The log odds (findings,) of each finding among its known labels, kept finite."""
    return np.log((targets == 1).sum(axis=0).clip(0.5) / (targets == 0).sum(axis=0).clip(0.5))


def offsets(targets: np.ndarray, balanced: bool) -> np.ndarray:
    """What turns lifts into scores (findings,). A finding with one value is always given it."""
    return np.where(balanced & varies(targets), 0, prior_log_odds(targets))


def varies(targets: np.ndarray) -> np.ndarray:
    """bool (findings,): those with a positive and a negative, so with something to learn."""
    return (targets == 1).any(axis=0) & (targets == 0).any(axis=0)


def lift_targets(targets: np.ndarray) -> np.ndarray:
    """Values (n, findings) whose regression is the lift, to first order; 0 where unknown.

    They are Fisher's: 1 / p for a positive and -1 / (1 - p) for a negative, at prevalence p.
    """
    odds = np.exp(prior_log_odds(targets))
    return ((targets == 1) * (1 + 1 / odds) - (targets == 0) * (1 + odds)) * varies(targets)


def best_ranking(path: Iterable[np.ndarray], targets: np.ndarray) -> tuple[int, np.ndarray]:
    """The position and the scores (n, findings) of the candidate with the best `mean_auc`.

    The path goes from the strongest penalty to the weakest, and the middle one of equals wins. It
    is left once it is clearly overfitting, since the weakest penalties take the longest to fit.
    """
    seen, areas = [], []
    for scores in path:
        seen.append(scores)
        areas.append(mean_auc(scores, targets))
        if max(areas) > _ABOVE_CHANCE and areas[-1] < max(areas) - _CLEAR_FALL:
            break
    equals = np.flatnonzero(np.array(areas) == max(areas))
    best = int(equals[len(equals) // 2])
    return best, seen[best]


def roc_auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The share of pairs of these scores that are in order, with a tie counting half."""
    positive, negative = np.sort(positive), np.sort(negative)
    below = np.searchsorted(negative, positive) + np.searchsorted(negative, positive, "right")
    return float(below.mean() / (2 * len(negative)))


def mean_auc(scores: np.ndarray, targets: np.ndarray) -> float:
    """The findings' mean ROC AUC. That of a handful of rows is mostly noise, so it counts less."""
    areas, weights = [], []
    for finding in np.flatnonzero(varies(targets)):
        positive, negative = (scores[targets[:, finding] == v, finding] for v in (1, 0))
        fewer = min(len(positive), len(negative))
        areas.append(roc_auc(positive, negative))
        weights.append(fewer / (fewer + _HALF_WEIGHT_ROWS))
    return float(np.average(areas, weights=weights)) if areas else 0.5
