"""A kernel classifier whose memory does not grow with the training set."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.blas import dsyrk

from cxrflow.heads.checks import check_candidates, check_count
from cxrflow.heads.classifier import Classifier
from cxrflow.heads.folds import DEFAULT_FOLDS, HeldOut, best_candidate, inner_folds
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
        gamma = kernel_width(self.gamma, self.gamma_per_dimension, X.shape[1])
        # A stream of its own, or the held-out sample would hold every landmark.
        chosen = sample_rows(len(labels), check_count("landmarks", self.landmarks), self.seed + 1)
        scaling = fit_scaling(X, self.standardize)
        centres = np.concatenate([scaling(read(X, chosen[span])) for span in spans(len(chosen))])
        centre_kernel = self_kernel(centres, gamma)
        # Taking the typical value off each column keeps the sums of products from cancelling.
        typical = centre_kernel.mean(axis=0)
        penalties = [ridge * max(1 - typical.mean(), 1e-9) for ridge in ridges]

        targets = 2 * np.eye(len(self.classes_)) - 1
        counts = np.bincount(labels)
        class_weights = counts.mean() / counts if self.balanced else np.ones(len(counts))
        width = len(centres) + 1 + len(targets)
        moments = [np.zeros((width, width), order="F") for _ in range(folds.max() + 1)]
        rows = sample_rows(len(labels), HELD_OUT_ROWS)
        sampled = np.empty((len(rows), len(centres)), np.float32)
        for span, chunk in chunks(X):
            features = rbf(scaling(chunk), centres, gamma)
            features -= typical
            own = labels[span]
            _accumulate(moments, features, targets[own], class_weights[own], folds[span])
            here = slice(*np.searchsorted(rows, [span.start, span.stop]))
            sampled[here] = features[rows[here] - span.start]

        best = len(penalties) // 2
        if len(moments) > 1:
            scores = _search(moments, centre_kernel, penalties, sampled, folds[rows])
            best = best_candidate(scores, labels[rows], self.balanced)
            self.held_out_ = HeldOut(rows, scores[best])
        self.penalty_ = float(penalties[best])
        weights, intercepts = _solve(sum(moments[1:], moments[0]), centre_kernel, self.penalty_)
        self.expansion_ = KernelExpansion(
            scaling, gamma, centres, weights, intercepts - typical @ weights
        )
        return self

    def class_scores(self, X: Any) -> np.ndarray:
        """Regression values, float32 (n, classes): near 1 for the row's class, else near -1."""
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


def _accumulate(
    moments: list[np.ndarray],
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
) -> None:
    """Add Z'WZ to the upper triangle of each fold's moments, where Z = [features, 1, targets]."""
    joined = np.column_stack([features, np.ones(len(features)), targets])
    joined *= np.sqrt(weights)[:, None]
    for fold in np.unique(folds):
        part = joined[folds == fold]
        moments[fold] = dsyrk(1.0, part.T, beta=1.0, c=moments[fold], overwrite_c=True)


def _solve(
    moments: np.ndarray, centre_kernel: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Weights (m, classes) and unpenalised intercepts (classes,) from summed moments."""
    m = len(centre_kernel)
    system = moments[: m + 1, : m + 1].copy(order="F")
    system[:m, :m] += penalty * centre_kernel.T
    # Repeated or dependent landmarks make the system singular; this is just above its rounding.
    system[np.arange(m), np.arange(m)] += 1e-13 * np.trace(system[:m, :m]) + 1e-8 * penalty
    factor = cho_factor(system, overwrite_a=True, check_finite=False)
    solution = cho_solve(factor, moments[: m + 1, m + 1 :], check_finite=False)
    return solution[:m], solution[m]


def _search(
    moments: list[np.ndarray],
    centre_kernel: np.ndarray,
    penalties: list[float],
    features: np.ndarray,
    folds: np.ndarray,
) -> np.ndarray:
    """Out-of-fold scores (penalties, h, classes) of the rows with `features` (h, m)."""
    classes = len(moments[0]) - len(centre_kernel) - 1
    scores = np.empty((len(penalties), len(features), classes), np.float32)
    for fold in np.unique(folds):
        first, *others = moments[:fold] + moments[fold + 1 :]
        rest, held = sum(others, first), features[folds == fold].astype(np.float64)
        for candidate, penalty in enumerate(penalties):
            weights, intercepts = _solve(rest, centre_kernel, penalty)
            scores[candidate, folds == fold] = held @ weights + intercepts
    return scores
