"""Conjugate gradients on many systems at once, so that one matrix product serves them all."""

import warnings
from collections.abc import Callable, Iterator, Sequence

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
) -> Iterator[np.ndarray]:
    """For each shift in turn, the solutions of (A + shift I) x = b for the rows b of `right`.

    `multiply` applies each system's own positive definite A to its row. The shifts descend to 0,
    and cost no further products, since their residuals are multiples of the last one's. A larger
    shift converges sooner, so a caller that stops early is spared the slow ones.
    """
    residual, waiting = right.copy(), [_Shifted(shift, right) for shift in shifts]
    size = dots(residual, residual)
    goal, carried = tolerance**2 * size, np.zeros_like(size)
    for _ in range(MOST_STEPS):
        while (waiting[0].multiple ** 2 * size <= goal).all():
            yield waiting.pop(0).solution
            if not waiting:
                return
        product = multiply(waiting[-1].direction)
        step = ratio(size * (size > goal), dots(waiting[-1].direction, product))
        residual -= step.astype(right.dtype) * product
        before, size = size, dots(residual, residual)
        momentum = ratio(size * (step > 0), before)
        for system in waiting:
            system.advance(step, momentum, carried, residual)
        carried = ratio(momentum, step)
    warn_unconverged()
    yield from (system.solution for system in waiting)


class _Shifted:
    """The state of the systems at one shift."""

    def __init__(self, shift: float, right: np.ndarray) -> None:
        self._shift, self.solution, self.direction = shift, np.zeros_like(right), right.copy()
        self.multiple = self._shrinking = np.ones((len(right), 1))

    def advance(
        self, step: np.ndarray, momentum: np.ndarray, carried: np.ndarray, residual: np.ndarray
    ) -> None:
        """Follow a step of the unshifted systems. `carried` is their last momentum over step."""
        self._shrinking = 1 / (1 + step * (self._shift + carried * (1 - self._shrinking)))
        self.multiple = self.multiple * self._shrinking
        self.solution += (step * self._shrinking).astype(residual.dtype) * self.direction
        self.direction *= (momentum * self._shrinking**2).astype(residual.dtype)
        self.direction += self.multiple.astype(residual.dtype) * residual


def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each row's dot product, as float64 (rows, 1)."""
    return np.vecdot(left, right)[:, None].astype(np.float64)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """`top / bottom`, and 0 for a system that has nothing to divide by."""
    return top / np.where(bottom > 0, bottom, np.inf)


def warn_unconverged() -> None:
    message = f"A head did not converge in {MOST_STEPS} steps. Give it a stronger penalty."
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
