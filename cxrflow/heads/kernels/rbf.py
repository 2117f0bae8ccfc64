"""The RBF kernel, and fitted functions that are weighted sums of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from sklearn.preprocessing import StandardScaler

from cxrflow.heads.checks import check_positive
from cxrflow.heads.reading import chunks, run_in_parallel, spans
from cxrflow.rows import Rows

_SCORING_ROWS = 512


def kernel_width(gamma: float | None, gamma_per_dimension: float, dimensions: int) -> float:
    if gamma is not None:
        return check_positive("gamma", gamma)
    return check_positive("gamma_per_dimension", gamma_per_dimension) / dimensions


@dataclass(frozen=True)
class Scaling:
    """A mean (d,) to subtract and a scale (d,) to divide by, both float32."""

    mean: np.ndarray
    scale: np.ndarray

    def __call__(self, X: np.ndarray) -> np.ndarray:
        centred = X - self.mean
        centred /= self.scale
        return centred.astype(np.float32, copy=False)

    def load(self, X: Rows) -> np.ndarray:
        """All of X, scaled, with no second copy in memory."""
        scaled = np.empty(X.shape, np.float32)
        for span, chunk in chunks(X):
            scaled[span] = self(chunk)
        return scaled


def fit_scaling(X: Rows, standardize: bool) -> Scaling:
    """Statistics from one pass over X.

    Rows are centred either way: the kernel does not change, and float32 distances stay accurate.
    """
    scaler = StandardScaler(with_std=standardize)
    for _, chunk in chunks(X):
        scaler.partial_fit(chunk)
    scale = scaler.scale_ if standardize else np.ones(X.shape[1])
    return Scaling(scaler.mean_.astype(np.float32), scale.astype(np.float32))


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("nd,nd->n", rows, rows).astype(np.float64)


def rbf(
    rows: np.ndarray, centres: np.ndarray, gamma: float, centre_lengths: np.ndarray | None = None
) -> np.ndarray:
    """The kernel of rows (n, d) with centres (m, d), as float64 (n, m).

    The product runs in the precision of its inputs. The exponential is always float64: at a small
    gamma every value is close to 1, and float32 would round away the differences that decide.
    """
    kernel = (rows @ centres.T).astype(np.float64, copy=False)
    kernel *= 2 * gamma
    kernel -= gamma * squared_lengths(rows)[:, None]
    kernel -= gamma * (squared_lengths(centres) if centre_lengths is None else centre_lengths)
    return np.exp(np.minimum(kernel, 0, out=kernel), out=kernel)


def self_kernel(rows: np.ndarray, gamma: float) -> np.ndarray:
    """The kernel (n, n) of rows with themselves, in float64 throughout, as solvers need it."""
    exact = rows.astype(np.float64)
    return rbf(exact, exact, gamma)


@dataclass(frozen=True)
class KernelExpansion:
    """The function `rbf(scaling(X), centres) @ weights + intercepts`."""

    scaling: Scaling
    gamma: float
    centres: np.ndarray  # float32 (m, d), already scaled
    weights: np.ndarray  # float64 (m, outputs)
    intercepts: np.ndarray  # float64 (outputs,)

    @cached_property
    def _centre_lengths(self) -> np.ndarray:
        return squared_lengths(self.centres)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Values at rows (n, d), as float64 (n, outputs)."""
        values = np.empty((len(X), len(self.intercepts)))

        def fill(span: slice) -> None:
            kernel = rbf(self.scaling(X[span]), self.centres, self.gamma, self._centre_lengths)
            values[span] = kernel @ self.weights + self.intercepts

        run_in_parallel(fill, list(spans(len(X), _SCORING_ROWS)))
        return values

    def gradients(self, X: np.ndarray, mix: np.ndarray) -> np.ndarray:
        """The gradient (n, d) at each row of its values, summed by `mix` (n, outputs)."""
        scaled = self.scaling(X)
        pulls = rbf(scaled, self.centres, self.gamma, self._centre_lengths) * (mix @ self.weights.T)
        towards = pulls @ self.centres - pulls.sum(axis=1, keepdims=True) * scaled
        return 2 * self.gamma * towards / self.scaling.scale

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "mean": self.scaling.mean,
            "scale": self.scaling.scale,
            "gamma": np.array([self.gamma]),
            "centres": np.ascontiguousarray(self.centres),
            "weights": np.ascontiguousarray(self.weights),
            "intercepts": np.ascontiguousarray(self.intercepts),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(
            Scaling(arrays["mean"], arrays["scale"]),
            float(arrays["gamma"][0]),
            arrays["centres"],
            arrays["weights"],
            arrays["intercepts"],
        )
