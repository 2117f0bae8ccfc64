"""Out-of-distribution detection, by the Mahalanobis distance of an image's features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from cxrflow.heads.checks import InputError, check_matrix

MOST_ROWS = 4000
FLAGGED = 0.025  # the share of held-out training images that the threshold leaves above it
_COMPONENTS = 64
_FOLDS = 5
_ENOUGH_HELD_OUT = 1000


@dataclass(frozen=True)
class _Gaussian:
    """Probabilistic PCA of standardised rows: a few wide axes, and one variance for the rest.

    An out-of-distribution image varies in directions that training images do not: in the rest.
    """

    mean: np.ndarray  # float32 (d,)
    scale: np.ndarray  # float32 (d,), such that the variance off the axes is 1
    axes: np.ndarray  # float32 (k, d), orthonormal
    variances: np.ndarray  # float32 (k,), along the axes

    def distance(self, X: np.ndarray) -> np.ndarray:
        """Mahalanobis distances, float64 (n,)."""
        rows = (check_matrix("Features", X, np.float32, len(self.mean)) - self.mean) / self.scale
        along = rows @ self.axes.T
        rows -= along @ self.axes
        off = np.einsum("nd,nd->n", rows, rows, dtype=np.float64)
        return np.sqrt(off + along.astype(np.float64) ** 2 @ (1 / self.variances))


class Familiarity:
    """Distance from the training features, scaled so that above 1 is unfamiliar."""

    _gaussian: _Gaussian
    _threshold: float

    def fit(self, X: np.ndarray, groups: np.ndarray, held_out: np.ndarray | None = None) -> Self:
        """Learn rows (m, d) with their groups (m,).

        The threshold comes from rows that the fit did not see: each group in turn, or `held_out`
        (v, d). Give those if the network that made X was itself trained on X's images.
        """
        X = check_matrix("Features", X, np.float32)
        if not 2 <= len(X) <= MOST_ROWS or np.shape(groups) != (len(X),):
            raise InputError(
                f"Familiarity is fitted on 2 to {MOST_ROWS:,} rows with a group each, "
                f"not {len(X):,} rows and groups of shape {np.shape(groups)}."
            )
        gaussian = _fit_gaussian(X)
        distances = _out_of_fold(X, groups) if held_out is None else gaussian.distance(held_out)
        self._threshold, self._gaussian = _threshold(distances), gaussian
        return self

    def distance(self, X: np.ndarray) -> np.ndarray:
        """float32 (n,) for rows (n, d)."""
        return (self._gaussian.distance(X) / self._threshold).astype(np.float32)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return vars(self._gaussian) | {"threshold": np.array([self._threshold])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        fitted = cls()
        fitted._gaussian = _Gaussian(
            *(arrays[key] for key in ("mean", "scale", "axes", "variances"))
        )
        fitted._threshold = float(arrays["threshold"][0])
        return fitted


def _fit_gaussian(X: np.ndarray) -> _Gaussian:
    from sklearn.utils.extmath import randomized_svd

    mean = X.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows = X - mean
    scale = np.sqrt(np.einsum("nd,nd->d", rows, rows) / len(rows))
    # Without a floor, one feature that hardly fires in training would decide by itself.
    scale += 0.1 * np.median(scale[scale > 0]) if scale.any() else 1
    rows /= scale
    count = max(1, min(_COMPONENTS, len(X) // 4, X.shape[1] // 2))
    _, lengths, axes = randomized_svd(rows, count, n_iter=1, random_state=0)
    variances = lengths**2 / len(rows)
    left = np.einsum("nd,nd->", rows, rows, dtype=np.float64) / len(rows) - variances.sum()
    rest = max(float(left) / max(X.shape[1] - count, 1), 1e-3)
    return _Gaussian(
        mean, scale * math.sqrt(rest), np.ascontiguousarray(axes), np.maximum(variances / rest, 1)
    )


def _out_of_fold(X: np.ndarray, groups: np.ndarray) -> np.ndarray:
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < 2:
        raise InputError("Familiarity needs training images of two patients or more.")
    folds = np.random.default_rng(0).permutation(len(names))[numbers] % _FOLDS
    distances: list[float] = []
    for fold in np.unique(folds):
        if len(distances) < _ENOUGH_HELD_OUT:
            distances.extend(_fit_gaussian(X[folds != fold]).distance(X[folds == fold]))
    return np.array(distances)


def _threshold(distances: np.ndarray) -> float:
    """The distance that a share FLAGGED of new rows like these is expected to pass."""
    from scipy.special import stdtrit

    count = len(distances)
    if count < 2:
        raise InputError(f"Familiarity needs 2 held-out rows or more, not {count}.")
    rank = math.ceil((count + 1) * (1 - FLAGGED))
    if rank <= count:
        limit = np.sort(distances)[rank - 1]
    else:
        # Too few rows to hold that quantile: extend them by Student's prediction limit.
        margin = stdtrit(count - 1, 1 - FLAGGED) * math.sqrt(1 + 1 / count)
        limit = max(distances.max(), distances.mean() + margin * distances.std(ddof=1))
    return max(float(limit), 1e-6)
