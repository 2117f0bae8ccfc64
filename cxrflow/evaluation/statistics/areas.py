"""Areas under each class's ROC and precision-recall curves, for all replicates at once."""

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import Bootstrap, Statistic, divide
from cxrflow.tasks.outcomes import Outcomes

_CELLS_AT_ONCE = 200_000


def curve_areas(outcomes: Outcomes, bootstrap: Bootstrap) -> dict[str, Statistic]:
    """`roc_auc` and `pr_auc` (average precision) of each class against the rest.

    Rows are ranked within their fit only: two fits' probabilities are not on one scale.
    """
    positive, _, known = outcomes.masks()

    def fractions(rows: np.ndarray, label: int, weights: np.ndarray) -> np.ndarray:
        rows = rows[known[rows, label]]
        scores, blocks = outcomes.probabilities[rows, label], bootstrap.blocks[rows]
        return _fractions(scores, positive[rows, label], blocks, weights)

    sums = np.zeros((4, len(outcomes.classes), bootstrap.weights.shape[1]))
    for fit in np.unique(bootstrap.fits):
        rows = np.flatnonzero(bootstrap.fits == fit)
        for label in outcomes.take(rows).rankable_classes():
            sums[:, label] += fractions(rows, label, bootstrap.weights)
    roc, precision = divide(sums[0], sums[1]), divide(sums[2], sums[3])
    smaller_side = np.minimum(bootstrap.support(positive), bootstrap.support(known & ~positive))
    # Unlike ROC AUC, average precision is biased upwards in a small fold.
    pooled = precision[:, 0].copy()
    for label in np.flatnonzero(~np.isnan(pooled)).tolist():
        pooled[label] = fractions(np.arange(len(known)), label, bootstrap.weights[:, :1])[2, 0]
    return {
        "roc_auc": Statistic(roc[:, 0], roc[:, 1:], smaller_side, roc[:, 0]),
        "pr_auc": Statistic(precision[:, 0], precision[:, 1:], smaller_side, pooled),
    }


def _fractions(
    scores: np.ndarray, positive: np.ndarray, blocks: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Numerator and denominator of ROC AUC, then of average precision: (4, replicates).

    Each pair is scaled so that its unweighted denominator is 1. Only the positives' scores are
    corners of the curves, so the negatives between two of them are added up before anything else.
    """
    from scipy.sparse import csr_array

    corners = np.unique(-scores[positive])
    size = len(corners) + 1  # the last place is for negatives below every positive
    place = np.searchsorted(corners, -scores)
    tied = ~positive & (np.searchsorted(corners, -scores, side="right") > place)
    positives, negatives, ties = (
        csr_array((np.ones(rows.sum()), (place[rows], blocks[rows])), (size, len(weights)))
        for rows in (positive, ~positive, tied)
    )
    sums = np.empty((4, weights.shape[1]))
    step = max(16, _CELLS_AT_ONCE // size)
    for start in range(0, weights.shape[1], step):
        some = np.ascontiguousarray(weights[:, start : start + step])
        hits = positives @ some
        true, false = hits.cumsum(axis=0), (negatives @ some).cumsum(axis=0)
        outranked = false[-1] - false + (ties @ some) / 2
        sums[:, start : start + step] = (
            np.einsum("tr,tr->r", hits, outranked),
            true[-1] * false[-1],
            np.einsum("tr,tr->r", hits, true / (true + false)),
            true[-1],
        )
    return sums / sums[[1, 1, 3, 3], :1]
