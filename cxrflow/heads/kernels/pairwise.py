"""One-against-one SVMs on a precomputed kernel, and class scores from their decisions."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from sklearn.svm import SVC

# How far the winner of a tied vote is put above the other classes: enough to outlast rounding.
_LIFT = 1e-3


@dataclass(frozen=True)
class PairwiseFit:
    """Decisions are `kernel[:, support] @ weights + intercepts`.

    There is a column for each pair of classes i < j, and a positive value favours i.
    """

    support: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray


def fit_pairs(kernel: np.ndarray, labels: np.ndarray, C: float, balanced: bool) -> PairwiseFit:
    """Fit scikit-learn's SVC to a kernel (n, n) and labels (n,) of two classes or more."""
    by_class = "balanced" if balanced else None
    svc = SVC(C=C, kernel="precomputed", class_weight=by_class, random_state=0).fit(kernel, labels)
    classes = len(svc.classes_)
    owner = np.repeat(np.arange(classes), svc.n_support_)
    weights = np.zeros((len(owner), len(svc.intercept_)))
    for pair, (i, j) in enumerate(combinations(range(classes), 2)):
        weights[owner == i, pair] = svc.dual_coef_[j - 1, owner == i]
        weights[owner == j, pair] = svc.dual_coef_[i, owner == j]
    sign = -1 if classes == 2 else 1  # scikit-learn turns a lone pair round
    return PairwiseFit(svc.support_, sign * weights, sign * svc.intercept_)


def pair_scores(decisions: np.ndarray, classes: int) -> np.ndarray:
    """Class scores, float32 (n, classes), from pairwise decisions (n, pairs).

    A class scores its worst margin against any other, which calibrates far better than a count of
    votes. The largest score always goes to the class that `SVC(break_ties=True)` predicts.
    """
    rows = np.arange(len(decisions))
    worst = np.full((len(rows), classes), np.inf, np.float32)
    votes, margins = np.zeros((2, len(rows), classes))
    for decision, (i, j) in zip(decisions.T, combinations(range(classes), 2), strict=True):
        first_wins = decision > 0 if classes == 2 else decision >= 0
        for side, margin, wins in ((i, decision, first_wins), (j, -decision, ~first_wins)):
            worst[:, side] = np.minimum(worst[:, side], margin)
            margins[:, side] += margin
            votes[:, side] += wins
    winners = np.where(votes == votes.max(axis=1, keepdims=True), margins, -np.inf).argmax(axis=1)
    behind = worst.argmax(axis=1) != winners
    best = worst[behind].max(axis=1)
    worst[rows[behind], winners[behind]] = best + _LIFT * np.maximum(1, np.abs(best))
    return worst


def mean_margins(classes: int) -> np.ndarray:
    """Factors (classes, pairs) on the decisions that give each class's mean margin."""
    first, second = np.array(list(combinations(range(classes), 2))).T
    return (np.eye(classes)[:, first] - np.eye(classes)[:, second]) / (classes - 1)


def fold_scores(
    kernel: np.ndarray,
    labels: np.ndarray,
    held_kernel: np.ndarray,
    classes: int,
    balanced: bool,
    C: float,
) -> np.ndarray:
    """Scores (h, classes) of held-out rows, given their kernel (h, n) with the training side.

    A class that the training side lacks scores a full margin below zero, or lower: always last.
    """
    present = np.unique(labels)
    if len(present) == 1:
        known = np.ones((len(held_kernel), 1), np.float32)
    else:
        fit = fit_pairs(kernel, labels, C, balanced)
        decisions = held_kernel[:, fit.support] @ fit.weights + fit.intercepts
        known = pair_scores(decisions, len(present))
    scores = np.repeat(np.minimum(known.min(axis=1, keepdims=True), 0) - 1, classes, axis=1)
    scores[:, present] = known
    return scores
