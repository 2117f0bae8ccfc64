"""Conjugate gradients on many systems at once, so that one matrix product serves them all."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning

MOST_STEPS = 1_000
# Residuals, relative to the first. A search only has to rank its candidates.
FIT_TOLERANCE, SEARCH_TOLERANCE = 1e-4, 1e-2


def solve(
    multiply: Callable[[np.ndarray], np.ndarray],
    right: np.ndarray,
    tolerance: float,
    shifts: Sequence[float] = (0,),
) -> np.ndarray:
    """Solutions (shifts, systems, d) of (A + shift I) x = b, for each row b of `right`.

    `multiply` applies each system's own positive definite A to its row. The shifts ascend from 0,
    and cost no further products, since their residuals are multiples of the first's.
    """
    dtype, residual = right.dtype, right.copy()
    shift = np.array(shifts, np.float64)[:, None, None]
    directions = np.repeat(residual[None], len(shift), axis=0)
    solutions = np.zeros_like(directions)
    size = dots(residual, residual)
    goal, carried = tolerance**2 * size, np.zeros_like(size)
    multiple, growth = np.ones((2, len(shift), *size.shape))
    for _ in range(MOST_STEPS):
        # A larger shift converges sooner, so those still open come first.
        live = int((multiple**2 * size > goal[None]).any(axis=(1, 2)).sum())
        if not live:
            return solutions
        shift, multiple, growth, directions = (
            array[:live] for array in (shift, multiple, growth, directions)
        )
        product = multiply(directions[0])
        step = ratio(size * (size > goal), dots(directions[0], product))
        growth = 1 / (1 + step * (shift + carried * (1 - growth)))
        solutions[:live] += (step * growth).astype(dtype) * directions
        residual -= step.astype(dtype) * product
        before, size = size, dots(residual, residual)
        momentum = ratio(size * (step > 0), before)
        multiple, carried = multiple * growth, ratio(momentum, step)
        directions *= (momentum * growth**2).astype(dtype)
        directions += multiple.astype(dtype) * residual
    warn_unconverged()
    return solutions


def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each row's dot product, as float64 (rows, 1)."""
    return np.vecdot(left, right)[:, None].astype(np.float64)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """`top / bottom`, and 0 for a system that has nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.inf)


def warn_unconverged() -> None:
    message = f"A head did not converge in {MOST_STEPS} steps. Give it a stronger penalty."
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
