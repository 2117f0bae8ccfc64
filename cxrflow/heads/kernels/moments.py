"""Ridge regression from sums of products, for classes and for findings with unknown labels.

The moments are the upper triangle of Z'WZ, where Z = [features (n, m), 1, targets].
"""

from collections.abc import Sequence
from io import BufferedRandom

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.linalg.blas import dsyrk

from cxrflow.heads.conjugate import ratio, solve
from cxrflow.heads.reading import spans

_ROWS_AT_ONCE = 256


def accumulate(
    moments: list[np.ndarray],
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> None:
    """Add rows to the moments of their folds."""
    joined = np.column_stack([features, np.ones(len(features)), targets])
    joined *= np.sqrt(weights)[:, None]
    for fold in np.unique(folds):
        part = joined[folds == fold]
        moments[fold] = dsyrk(1.0, part.T, beta=1.0, c=moments[fold], overwrite_c=True)


def total(moments: list[np.ndarray], without: int | None = None) -> np.ndarray:
    """The moments of every fold, or of all but one."""
    first, *others = (part for fold, part in enumerate(moments) if fold != without)
    return sum(others, first)


def solve_classes(moments: np.ndarray, centre_kernel: np.ndarray, penalty: float) -> np.ndarray:
    """Weights (m, classes), above a last row of unpenalised intercepts."""
    width = len(centre_kernel) + 1
    factor = _factor(moments, centre_kernel, penalty), False
    return cho_solve(factor, moments[:width, width:], check_finite=False)


class UnknownRows:
    """The features of rows with an unknown label, kept in a file so that memory stays bounded."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file = file
        self._blocks: list[tuple[int, int, np.ndarray]] = []

    def add(self, features: np.ndarray, unknown: np.ndarray, folds: np.ndarray) -> None:
        """Keep the rows of float32 `features` that `unknown` (n, findings) marks anywhere."""
        for fold in np.unique(folds):
            rows = np.flatnonzero(unknown.any(axis=1) & (folds == fold))
            for span in spans(len(rows), _ROWS_AT_ONCE):
                self._blocks.append((fold, self._file.tell(), unknown[rows[span]].T))
                block = np.pad(features[rows[span]], [(0, 0), (0, 1)], constant_values=1)
                self._file.write(block.data)

    def excess(self, solutions: np.ndarray, without: int | None) -> np.ndarray:
        """What each finding's unknown rows add to the moments' product with its solutions.

        Both are (penalties, findings, m + 1). The rows of the fold `without` are passed over.
        """
        flat = solutions.reshape(-1, solutions.shape[2])
        sums = np.zeros_like(flat)
        for fold, start, unknown in self._blocks:
            if fold != without:
                stored = np.empty((unknown.shape[1], flat.shape[1]), np.float32)
                self._file.seek(start)
                self._file.readinto(stored.data)
                rows = stored.astype(np.float64)
                sums += (flat @ rows.T * np.tile(unknown, (len(solutions), 1))) @ rows
        return sums.reshape(solutions.shape)


def solve_findings(
    moments: list[np.ndarray],
    centre_kernel: np.ndarray,
    unknown: UnknownRows,
    penalties: Sequence[float],
    tolerance: float,
    without: int | None = None,
) -> np.ndarray:
    """Solutions (penalties, m + 1, findings) for lifts, each laid out as by `solve_classes`.

    The moments' targets mark the positives of each finding, and then the negatives. A finding's
    system is the shared one less its unknown rows. Whitened by the shared factor it is close to
    the identity, so a few steps of conjugate gradients solve it, and one if all is known.
    """
    summed, width = total(moments, without), len(centre_kernel) + 1
    factors = [_factor(summed, centre_kernel, penalty) for penalty in penalties]
    positive, negative = np.split(summed[:width, width:].T, 2)
    present, absent = positive[:, -1:], negative[:, -1:]
    # The product of the features with `lift_targets`.
    right = (positive * absent - negative * present) * ratio(present + absent, present * absent)

    def divide(rows: np.ndarray, transposed: bool) -> np.ndarray:
        parts = zip(factors, rows.reshape(len(factors), -1, width), strict=True)
        return np.stack(
            [solve_triangular(U, b.T, int(transposed), check_finite=False).T for U, b in parts]
        )

    def multiply(whitened: np.ndarray) -> np.ndarray:
        excess = unknown.excess(divide(whitened, transposed=False), without)
        return whitened - divide(excess, transposed=True).reshape(-1, width)

    start = divide(np.tile(right, (len(factors), 1)), transposed=True).reshape(-1, width)
    return divide(next(solve(multiply, start, tolerance)), transposed=False).mT


def _factor(moments: np.ndarray, centre_kernel: np.ndarray, penalty: float) -> np.ndarray:
    """The upper Cholesky factor of the penalised normal equations."""
    m = len(centre_kernel)
    system = moments[: m + 1, : m + 1].copy(order="F")
    system[:m, :m] += penalty * centre_kernel.T
    # Repeated or dependent landmarks make the system singular; this is just above its rounding.
    system[np.arange(m), np.arange(m)] += 1e-13 * np.trace(system[:m, :m]) + 1e-8 * penalty
    return cho_factor(system, overwrite_a=True, check_finite=False)[0]
