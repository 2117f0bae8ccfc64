"""Inner folds, and the choice of a setting by its out-of-fold scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrflow.heads.calibration import fit_with_intercepts, probabilities
from cxrflow.heads.checks import check_integers
from cxrflow.heads.findings import UNKNOWN
from cxrflow.heads.reading import Selection
from cxrflow.rows import Rows

DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class HeldOut:
    """Scores (m, classes) of training rows (m,), each from a fit that left out the row's fold.

    A head that scores only a sample takes it from one fixed order, so samples of heads nest.
    """

    rows: np.ndarray
    scores: np.ndarray


def inner_folds(folds: Any, labels: np.ndarray, *, search: bool, seed: int = 0) -> np.ndarray:
    """Each row's fold, numbered from 0.

    With none given, a search gets stratified folds, and otherwise all rows share one fold.
    """
    if folds is not None:
        return np.unique(check_integers("folds", folds, len(labels)), return_inverse=True)[1]
    dealt = np.zeros(len(labels), np.int64)
    if search:
        if labels.ndim == 2:
            labels = np.unique(labels, axis=0, return_inverse=True)[1]
        # Dealing the rows out class by class also works for a class smaller than the fold count.
        shuffled = np.random.default_rng(seed).permutation(len(labels))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        dealt[by_class] = np.arange(len(labels)) % DEFAULT_FOLDS
    return dealt


def labelled_rows(
    X: Rows, labels: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, Rows, np.ndarray, np.ndarray]:
    """The numbers of the rows that have a known label, and those rows' X, labels and folds."""
    rows = np.flatnonzero((labels != UNKNOWN).reshape(len(labels), -1).any(axis=1))
    return rows, Selection(X, rows), labels[rows], np.unique(folds[rows], return_inverse=True)[1]


def fold_sides(folds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The training rows and the held-out rows of each fold."""
    for fold in np.unique(folds):
        yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def fold_targets(targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Findings (n, folds * findings): a copy for each fold, in which its own rows are unknown."""
    masked = [np.where(folds[:, None] == fold, UNKNOWN, targets) for fold in np.unique(folds)]
    return np.hstack(masked)


def own_fold(scores: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Of the scores (folds * findings, n) for `fold_targets`, those held out: (n, findings)."""
    present, place = np.unique(folds, return_inverse=True)
    return scores.reshape(len(present), -1, len(folds))[place, :, np.arange(len(folds))]


def best_candidate(scores: np.ndarray, labels: np.ndarray, balanced: bool) -> int:
    """The first of the candidates whose scores (candidates, n, classes) are most accurate.

    If `balanced`, it is the one with the least log loss once calibrated, with each class counting
    equally. Balanced accuracy itself would turn on a few rows of the rarest class.
    """
    if not balanced:
        return int((scores.argmax(axis=2) == labels).sum(axis=1).argmax())
    even, counts = np.ones(scores.shape[2]), np.bincount(labels)

    def loss(candidate: np.ndarray) -> float:
        calibrated = probabilities(
            candidate, *fit_with_intercepts(candidate, labels, even, 0 * even)
        )
        own = np.maximum(calibrated[np.arange(len(labels)), labels], 1e-38)
        return float(-(np.log(own) / counts[labels]).sum())

    return int(np.argmin([loss(candidate) for candidate in scores]))
