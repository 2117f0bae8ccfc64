"""A logistic regression for each finding, all fitted at once on one copy of the rows."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.utils.extmath import randomized_svd

from cxrflow.heads.conjugate import (
    FIT_TOLERANCE,
    MOST_STEPS,
    SEARCH_TOLERANCE,
    dots,
    ratio,
    warn_unconverged,
)
from cxrflow.heads.findings import (
    UNKNOWN,
    best_ranking,
    check_findings,
    offsets,
    prior_log_odds,
    varies,
)
from cxrflow.heads.folds import HeldOut, fold_targets, labelled_rows, own_fold
from cxrflow.heads.kernels.rbf import fit_scaling
from cxrflow.heads.reading import sample_rows, spans
from cxrflow.rows import Rows

_AXES = 512
_LABELS_AT_ONCE = 4_000_000
_LINE_STEPS = 30


def fit_findings(
    X: Rows,
    targets: np.ndarray,
    folds: np.ndarray,
    candidates: Sequence[float],
    balanced: bool,
    search_rows: int,
) -> tuple[np.ndarray, np.ndarray, HeldOut | None]:
    """Weights (findings, d) and biases for unscaled rows, at the best of the ascending C."""
    labelled, X, targets, folds = labelled_rows(X, check_findings(targets), folds)
    scaling = fit_scaling(X, standardize=True)
    scaled, shift = scaling.load(X), offsets(targets, balanced)
    rows = sample_rows(len(targets), search_rows)
    sample = scaled if len(rows) == len(scaled) else scaled[rows]
    curvature = _Curvature(sample)
    best, held_out = len(candidates) // 2, None
    if np.ptp(folds[rows]):
        masked = fold_targets(targets[rows], folds[rows])
        path = _path(sample, masked, candidates, curvature, SEARCH_TOLERANCE)
        best, lifts = best_ranking(
            (own_fold(weights @ sample.T + biases, folds[rows]) for weights, biases in path),
            targets[rows],
        )
        held_out = HeldOut(labelled[rows], (lifts + shift).astype(np.float32))
    fits = [
        next(_path(scaled, targets[:, some], [candidates[best]], curvature, FIT_TOLERANCE))
        for some in spans(targets.shape[1], max(1, _LABELS_AT_ONCE // len(targets)))
    ]
    weights, biases = (np.concatenate(part, dtype=np.float64) for part in zip(*fits, strict=True))
    weights /= scaling.scale
    return weights, biases[:, 0] + shift - weights @ scaling.mean, held_out


class _Curvature:
    """The rows' covariance, as its main axes and one variance for the rest.

    Features of a network vary far more along a few axes than along the others, which would slow
    gradient steps for every finding alike.
    """

    def __init__(self, rows: np.ndarray) -> None:
        _, lengths, self._axes = randomized_svd(
            rows, min(_AXES, *rows.shape), n_oversamples=0, n_iter=1, random_state=0
        )
        self._variances = lengths**2 / len(rows)

    def divide(self, gradients: np.ndarray, weight: np.ndarray, penalty: float) -> np.ndarray:
        """Each row of `gradients` over its own `weight * covariance + penalty`."""
        inverse = 1 / (weight * self._variances + penalty)
        rest = inverse[:, -1:]
        return gradients * rest + (gradients @ self._axes.T * (inverse - rest)) @ self._axes


def _path(
    X: np.ndarray,
    targets: np.ndarray,
    candidates: Sequence[float],
    curvature: _Curvature,
    tolerance: float,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Weights (findings, d) and biases (findings, 1) of the lifts, for each C in turn.

    The method is Polak-Ribiere's conjugate gradients. The last column of a solution is its bias.
    """
    known = np.ascontiguousarray(((targets != UNKNOWN) & varies(targets)).T, np.float32)
    truth = np.ascontiguousarray(targets.T == 1, np.float32)
    logits = np.zeros_like(known) + prior_log_odds(targets)[:, None].astype(np.float32)
    solution = np.zeros((len(known), X.shape[1] + 1), np.float32)
    for C in candidates:
        penalty = np.append(np.full(X.shape[1], 1 / C), 0).astype(np.float32)
        direction, previous = np.zeros((2, *solution.shape), np.float32)
        size, goal = np.zeros((len(known), 1)), None
        for _ in range(MOST_STEPS):
            errors, spread = _errors(logits, truth, known)
            gradient = np.column_stack([errors @ X, errors.sum(axis=1)]) + penalty * solution
            weight = spread.sum(axis=1, keepdims=True)
            descent = np.column_stack(
                [curvature.divide(gradient[:, :-1], weight, 1 / C), ratio(gradient[:, -1:], weight)]
            )
            before, size = size, dots(gradient, descent)
            # Below the floor, the loss that is left to gain is lost in float32's rounding.
            goal = np.maximum(tolerance**2 * size, 1e-10 * weight) if goal is None else goal
            if (size <= goal).all():
                break
            momentum = ratio(size - dots(previous, descent), before).clip(0).astype(np.float32)
            direction, previous = (momentum * direction - descent) * (size > goal), gradient
            moves = direction[:, :-1] @ X.T + direction[:, -1:]
            penalised = dots(penalty * direction, solution), dots(penalty * direction, direction)
            step = _line_search(logits, moves, truth, known, (errors, spread), *penalised)
            solution += step * direction
            logits += step * moves
        else:
            warn_unconverged()
        yield solution[:, :-1].copy(), solution[:, -1:].copy()


def _errors(
    logits: np.ndarray, truth: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The first and second derivatives of the log loss by each logit."""
    probabilities = 1 / (1 + np.exp(-logits.clip(-30, 30)))
    return (probabilities - truth) * known, probabilities * (1 - probabilities) * known


def _line_search(
    logits: np.ndarray,
    moves: np.ndarray,
    truth: np.ndarray,
    known: np.ndarray,
    derivatives: tuple[np.ndarray, np.ndarray],
    penalty_slope: np.ndarray,
    penalty_bend: np.ndarray,
) -> np.ndarray:
    """The step (findings, 1) of least loss: Newton's method, or bisection if that overshoots."""
    step, low, high = np.zeros((3, len(logits), 1))
    high += np.inf
    errors, spread = derivatives
    flat = np.abs(dots(errors, moves) + penalty_slope) / 20
    for _ in range(_LINE_STEPS):
        slope = dots(errors, moves) + penalty_slope + step * penalty_bend
        if (settled := np.abs(slope) <= flat).all():
            break
        low, high = np.where(slope < 0, step, low), np.where(slope < 0, high, step)
        newton = step - ratio(slope, dots(spread * moves, moves) + penalty_bend)
        bounded = np.where((low <= newton) & (newton < high), newton, (low + high) / 2)
        step = np.where(settled, step, bounded)
        errors, spread = _errors(logits + step.astype(np.float32) * moves, truth, known)
    return step.astype(np.float32)
