"""A kernel classifier whose memory does not grow with the training set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np

from cxrflow.heads.checks import check_candidates, check_count
from cxrflow.heads.classifier import Classifier
from cxrflow.heads.conjugate import FIT_TOLERANCE, SEARCH_TOLERANCE
from cxrflow.heads.findings import UNKNOWN, best_ranking, offsets
from cxrflow.heads.folds import DEFAULT_FOLDS, HeldOut, best_candidate, inner_folds, labelled_rows
from cxrflow.heads.kernels.moments import (
    UnknownRows,
    accumulate,
    solve_classes,
    solve_findings,
    total,
)
from cxrflow.heads.kernels.rbf import KernelExpansion, fit_scaling, kernel_width, rbf, self_kernel
from cxrflow.heads.reading import chunks, read, sample_rows, spans

LANDMARKS = 4096
HELD_OUT_ROWS = 10_000


class StreamingKernelClassifier(Classifier):
    """Kernel ridge regression on +1/-1 targets, over a sample of the rows as centres (Nystroem).

    It reads the rows twice, and the landmarks once more. Each fold's normal equations are summed
    apart, so the search over `ridge` reads nothing; more than five folds are merged into five.
    `ridge` is relative to the spread of the kernel, so that one grid suits any gamma, and
    `penalty_` is the absolute value chosen. With `balanced`, each class weighs the same, both in
    the fit and in that choice.

    Given findings, (n, findings) of 1, 0 or -1 for unknown, it regresses the known labels of each
    and chooses `ridge` by ROC AUC. Rows with an unknown label are kept in a temporary file during
    the fit, at 4 bytes a landmark.
    """

    def __init__(
        self,
        ridge: float | Sequence[float] = (0.001, 0.01, 0.1, 0.3, 1, 3, 10),
        gamma: float | None = None,
        gamma_per_dimension: float = 0.25,
        standardize: bool = True,
        landmarks: int = LANDMARKS,
        seed: int = 0,
        balanced: bool = False,
    ) -> None:
        self.ridge = ridge
        self.gamma = gamma
        self.gamma_per_dimension = gamma_per_dimension
        self.standardize = standardize
        self.landmarks = landmarks
        self.seed = seed
        self.balanced = balanced

    def fit(self, X: Any, y: Any, folds: Any = None) -> Self:
        """Fit to rows (n, d), in memory or lazy. `folds` (n,) gives each row's inner fold."""
        ridges = check_candidates("ridge", self.ridge)[::-1]  # the strongest wins a tie
        X, labels = self._training_set(X, y)
        folds = inner_folds(folds, labels, search=len(ridges) > 1, seed=self.seed) % DEFAULT_FOLDS
        labelled, X, labels, folds = labelled_rows(X, labels, folds)
        gamma = kernel_width(self.gamma, self.gamma_per_dimension, X.shape[1])
        # A stream of its own, or the held-out sample would hold every landmark.
        chosen = sample_rows(len(labels), check_count("landmarks", self.landmarks), self.seed + 1)
        scaling = fit_scaling(X, self.standardize)
        centres = np.concatenate([scaling(read(X, chosen[span])) for span in spans(len(chosen))])
        centre_kernel = self_kernel(centres, gamma)
        # Taking the typical value off each column keeps the sums of products from cancelling.
        typical = centre_kernel.mean(axis=0)
        penalties = [ridge * max(1 - typical.mean(), 1e-9) for ridge in ridges]

        features = ((span, rbf(scaling(x), centres, gamma) - typical) for span, x in chunks(X))
        regress = _regress_findings if self.multilabel_ else _regress_classes
        best, solution, held = regress(
            features, labels, folds, centre_kernel, penalties, self.balanced
        )
        self.held_out_ = held and HeldOut(labelled[held.rows], held.scores)
        self.penalty_ = float(penalties[best])
        weights, intercepts = solution[:-1], solution[-1]
        self.expansion_ = KernelExpansion(
            scaling, gamma, centres, weights, intercepts - typical @ weights
        )
        return self

    def class_scores(self, X: Any) -> np.ndarray:
        """float32 (n, classes): near 1 for the row's class, else near -1; or findings' scores."""
        X = self._queries(X)
        return self.expansion_(X).astype(np.float32)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **self._shared_arrays(),
            **self.expansion_.to_arrays(),
            "penalty": np.array([self.penalty_]),
        }

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        self._restore_shared(arrays)
        self.expansion_ = KernelExpansion.from_arrays(arrays)
        self.penalty_ = float(arrays["penalty"][0])
        return self


def _regress_classes(
    features: Iterator[tuple[slice, np.ndarray]],
    labels: np.ndarray,
    folds: np.ndarray,
    centre_kernel: np.ndarray,
    penalties: list[float],
    balanced: bool,
) -> tuple[int, np.ndarray, HeldOut | None]:
    """The best penalty's position, its solution (m + 1, classes), and its held-out scores."""
    counts = np.bincount(labels)
    targets = 2 * np.eye(len(counts)) - 1
    class_weights = counts.mean() / counts if balanced else np.ones(len(counts))
    moments = _no_moments(len(centre_kernel) + 1 + len(targets), folds)
    sample = _Sample(sample_rows(len(labels), HELD_OUT_ROWS), len(centre_kernel))
    for span, chunk in features:
        accumulate(moments, chunk, targets[labels[span]], class_weights[labels[span]], folds[span])
        sample.keep(span, chunk)

    def solutions(fold: int) -> list[np.ndarray]:
        rest = total(moments, without=fold)
        return [solve_classes(rest, centre_kernel, penalty) for penalty in penalties]

    best, held_out = len(penalties) // 2, None
    if folds.any():
        scores = sample.scores(solutions, folds)
        best = best_candidate(scores, labels[sample.rows], balanced)
        held_out = HeldOut(sample.rows, scores[best])
    return best, solve_classes(total(moments), centre_kernel, penalties[best]), held_out


def _regress_findings(
    features: Iterator[tuple[slice, np.ndarray]],
    targets: np.ndarray,
    folds: np.ndarray,
    centre_kernel: np.ndarray,
    penalties: list[float],
    balanced: bool,
) -> tuple[int, np.ndarray, HeldOut | None]:
    """As `_regress_classes`. A held-out fold costs passes over rows, so the sample takes few."""
    shift = offsets(targets, balanced)
    moments = _no_moments(len(centre_kernel) + 1 + 2 * len(shift), folds)
    shuffled = np.random.default_rng(0).permutation(len(folds))
    by_fold = shuffled[np.argsort(folds[shuffled], kind="stable")]
    sample = _Sample(np.sort(by_fold[:HELD_OUT_ROWS]), len(centre_kernel))
    with TemporaryFile() as file:
        unknown = UnknownRows(file)
        for span, chunk in features:
            # The moments must hold exactly the values that the file later takes out of them.
            chunk, own = chunk.astype(np.float32), targets[span]
            sides = np.hstack([own == 1, own == 0])
            accumulate(moments, chunk, sides, np.ones(len(own)), folds[span])
            unknown.add(chunk, own == UNKNOWN, folds[span])
            sample.keep(span, chunk)

        solutions = partial(solve_findings, moments, centre_kernel, unknown)
        best, held_out = len(penalties) // 2, None
        if folds.any():
            path = sample.scores(partial(solutions, penalties, SEARCH_TOLERANCE), folds)
            best, lifts = best_ranking(path, targets[sample.rows])
            held_out = HeldOut(sample.rows, (lifts + shift).astype(np.float32))
        [solution] = solutions([penalties[best]], FIT_TOLERANCE)
    solution[-1] += shift
    return best, np.ascontiguousarray(solution), held_out


def _no_moments(width: int, folds: np.ndarray) -> list[np.ndarray]:
    return [np.zeros((width, width), order="F") for _ in range(folds.max() + 1)]


class _Sample:
    """The features of some ascending rows, kept as they stream past, to be scored out of fold."""

    def __init__(self, rows: np.ndarray, width: int) -> None:
        self.rows, self._features = rows, np.empty((len(rows), width), np.float32)

    def keep(self, span: slice, features: np.ndarray) -> None:
        here = slice(*np.searchsorted(self.rows, [span.start, span.stop]))
        self._features[here] = features[self.rows[here] - span.start]

    def scores(
        self, solutions: Callable[[int], Iterable[np.ndarray]], folds: np.ndarray
    ) -> np.ndarray:
        """float32 (penalties, rows, outputs), from the `solutions` that leave out each fold."""
        own, parts = folds[self.rows], []
        for fold in np.unique(own):
            held = self._features[own == fold].astype(np.float64)
            parts.append([held @ solution[:-1] + solution[-1] for solution in solutions(fold)])
        scores = np.concatenate(parts, axis=1, dtype=np.float32)
        return scores[:, np.argsort(np.argsort(own, kind="stable"))]
