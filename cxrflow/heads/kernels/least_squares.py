"""A least-squares SVM for each finding, all on one kernel.

That is kernel ridge regression with an unpenalised intercept. Findings and folds differ only in
which rows they mask, so one product with the kernel advances them all, at every penalty.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cxrflow.heads.conjugate import SEARCH_TOLERANCE, dots, ratio, solve
from cxrflow.heads.findings import UNKNOWN, lift_targets
from cxrflow.heads.folds import fold_targets, own_fold
from cxrflow.heads.kernels.rbf import rbf, squared_lengths
from cxrflow.heads.reading import spans

RIDGES = (100, 30, 10, 3, 1, 0.3, 0.1, 0.03)
"""Penalties, relative to the spread of the kernel."""


def lowered_kernel(rows: np.ndarray, gamma: float) -> tuple[np.ndarray, float]:
    """The kernel of centred rows, float32 (n, n), and the typical value that was taken off it.

    The intercept absorbs a constant, and without it float32 keeps the differences that decide.
    """
    lengths = squared_lengths(rows)
    typical = float(np.exp(-2 * gamma * lengths.mean()))
    kernel = np.empty((len(rows), len(rows)), np.float32)
    for span in spans(len(rows), 1024):
        kernel[span] = rbf(rows[span], rows, gamma, lengths) - typical
    return kernel, typical


def fit_lifts(
    kernel: np.ndarray, targets: np.ndarray, penalties: Sequence[float], tolerance: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each descending penalty: weights (findings, n), their product with the kernel, and
    intercepts (findings, 1).

    A finding's weights sum to 0, and are 0 where its label is unknown.
    """
    known = np.ascontiguousarray(targets.T != UNKNOWN, np.float32)
    shares = ratio(known, known.sum(axis=1, keepdims=True))
    weakest = penalties[-1]

    def multiply(weights: np.ndarray) -> np.ndarray:
        values = weights @ kernel
        values -= dots(values, shares).astype(np.float32)
        return values * known + weakest * weights

    right = np.ascontiguousarray(lift_targets(targets).T, np.float32)
    for weights in solve(multiply, right, tolerance, [penalty - weakest for penalty in penalties]):
        values = weights @ kernel
        yield weights, values, -dots(values, shares)


def held_out_lifts(
    kernel: np.ndarray, targets: np.ndarray, folds: np.ndarray, penalties: Sequence[float]
) -> Iterator[np.ndarray]:
    """Out-of-fold lifts (n, findings) for each penalty."""
    masked = fold_targets(targets, folds)
    for _, values, intercepts in fit_lifts(kernel, masked, penalties, SEARCH_TOLERANCE):
        yield own_fold(values + intercepts, folds)
