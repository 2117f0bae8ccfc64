"""An RBF support vector machine that searches its own C and predicts with matrix products."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import numpy as np

from cxrflow.hardware import usable_cores
from cxrflow.heads.checks import check_candidates, check_count, check_indices
from cxrflow.heads.classifier import Classifier
from cxrflow.heads.conjugate import FIT_TOLERANCE
from cxrflow.heads.findings import best_ranking, offsets
from cxrflow.heads.folds import HeldOut, best_candidate, fold_sides, inner_folds, labelled_rows
from cxrflow.heads.kernels.least_squares import RIDGES, fit_lifts, held_out_lifts, lowered_kernel
from cxrflow.heads.kernels.pairwise import fit_pairs, fold_scores, mean_margins, pair_scores
from cxrflow.heads.kernels.rbf import KernelExpansion, fit_scaling, kernel_width, self_kernel
from cxrflow.heads.kernels.streaming import LANDMARKS, StreamingKernelClassifier
from cxrflow.heads.reading import sample_rows
from cxrflow.rows import Rows

# Each fold needs its own copy of most of the searched kernel, so the search uses a sample.
SEARCH_ROWS = 8000


class KernelSVM(Classifier):
    """An RBF SVM with the decisions of scikit-learn's `SVC(break_ties=True)`.

    `C_` is the value of `C` that is most accurate on the inner folds: the smallest of equals, or
    the middle one if there is a single fold. `gamma=None` means `gamma_per_dimension / d`.
    With `balanced`, each class weighs the same, both in the fit and in the choice of `C_`.

    The kernel grows with the square of the rows. Above `streaming_above` of them, `streams_` is
    true and a `StreamingKernelClassifier` with `landmarks` centres does the work. Its loss is
    another, so it searches its own penalties in place of `C`, and `C_` is 1 over its choice.

    Given findings, (n, findings) of 1, 0 or -1 for unknown, it fits a least-squares SVM to the
    known labels of each, on one kernel. That too searches its own penalties, by ROC AUC.
    """

    def __init__(
        self,
        C: float | Sequence[float] = (1, 3, 10, 30),
        gamma: float | None = None,
        gamma_per_dimension: float = 0.25,
        standardize: bool = True,
        streaming_above: int = 20_000,
        landmarks: int = LANDMARKS,
        seed: int = 0,
        balanced: bool = False,
    ) -> None:
        self.C = C
        self.gamma = gamma
        self.gamma_per_dimension = gamma_per_dimension
        self.standardize = standardize
        self.streaming_above = streaming_above
        self.landmarks = landmarks
        self.seed = seed
        self.balanced = balanced

    def fit(self, X: Any, y: Any, folds: Any = None) -> Self:
        """Fit to rows (n, d), in memory or lazy. `folds` (n,) gives each row's inner fold."""
        candidates = check_candidates("C", self.C)
        X, labels = self._training_set(X, y)
        self.streams_ = len(labels) > check_count("streaming_above", self.streaming_above)
        if self.streams_:
            head = StreamingKernelClassifier(
                gamma=self.gamma,
                gamma_per_dimension=self.gamma_per_dimension,
                standardize=self.standardize,
                landmarks=self.landmarks,
                seed=self.seed,
                balanced=self.balanced,
            ).fit(X, labels, folds)
            self.expansion_, self.held_out_ = head.expansion_, head.held_out_
            self.C_ = 1 / head.penalty_
        elif self.multilabel_:
            self._fit_findings(X, labels, inner_folds(folds, labels, search=True, seed=self.seed))
        else:
            folds = inner_folds(folds, labels, search=len(candidates) > 1, seed=self.seed)
            self._fit_exact(X, labels, folds, candidates)
        return self

    def class_scores(self, X: Any) -> np.ndarray:
        """Each class's worst margin against another, or findings' scores: float32 (n, classes)."""
        X = self._queries(X)
        values = self.expansion_(X)
        if self._regresses:
            return values.astype(np.float32)
        return pair_scores(values, len(self.classes_))

    def lead_gradients(self, X: Any, targets: Any) -> np.ndarray:
        """The gradient (n, d) of the lead of the class at position `targets` (n,) for each row.

        The lead is the mean margin over the other classes. The worst margin, which decides, looks
        at one rival alone, so its gradient tells as much about that rival as about the class.
        A finding's lead is its score.
        """
        X, classes = self._queries(X), len(self.classes_)
        targets = check_indices("targets", targets, len(X), classes)
        factors = self._leads() if self._regresses else mean_margins(classes)
        return self.expansion_.gradients(X, factors[targets])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            **self._shared_arrays(),
            **self.expansion_.to_arrays(),
            "C": np.array([self.C_]),
            "streams": np.array([self.streams_], np.uint8),
        }

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        self._restore_shared(arrays)
        self.expansion_ = KernelExpansion.from_arrays(arrays)
        self.C_, self.streams_ = float(arrays["C"][0]), bool(arrays["streams"][0])
        return self

    @property
    def _regresses(self) -> bool:
        """Whether the expansion has an output for each class, and not for each pair."""
        return self.streams_ or self.multilabel_

    def _fit_findings(self, X: Rows, targets: np.ndarray, folds: np.ndarray) -> None:
        labelled, X, targets, folds = labelled_rows(X, targets, folds)
        gamma = kernel_width(self.gamma, self.gamma_per_dimension, X.shape[1])
        scaling = fit_scaling(X, self.standardize)
        scaled, shift = scaling.load(X), offsets(targets, self.balanced)
        kernel, typical = lowered_kernel(scaled, gamma)
        spread = max(1 - typical - float(kernel.mean(dtype=np.float64)), 1e-9)
        penalties = [ridge * spread for ridge in RIDGES]

        best = len(penalties) // 2
        if folds.any():
            best, lifts = best_ranking(held_out_lifts(kernel, targets, folds, penalties), targets)
            self.held_out_ = HeldOut(labelled, (lifts + shift).astype(np.float32))
        self.C_ = 1 / penalties[best]

        [(fitted, _, intercepts)] = fit_lifts(kernel, targets, [penalties[best]], FIT_TOLERANCE)
        weights = fitted.T.astype(np.float64, order="C")
        intercepts = intercepts[:, 0] + shift - typical * weights.sum(axis=0)
        self.expansion_ = KernelExpansion(scaling, gamma, scaled, weights, intercepts)

    def _fit_exact(
        self, X: Rows, labels: np.ndarray, folds: np.ndarray, candidates: list[float]
    ) -> None:
        gamma = kernel_width(self.gamma, self.gamma_per_dimension, X.shape[1])
        scaling = fit_scaling(X, self.standardize)
        scaled = scaling.load(X)
        kernel = self_kernel(scaled, gamma)

        self.C_ = candidates[len(candidates) // 2]
        rows = sample_rows(len(labels), SEARCH_ROWS)
        if np.ptp(folds[rows]) > 0:
            scores = _search(kernel, labels, rows, folds[rows], candidates, self.balanced)
            best = best_candidate(scores, labels[rows], self.balanced)
            self.C_, self.held_out_ = candidates[best], HeldOut(rows, scores[best])

        fit = fit_pairs(kernel, labels, self.C_, self.balanced)
        del kernel
        centres = scaled[fit.support]
        self.expansion_ = KernelExpansion(scaling, gamma, centres, fit.weights, fit.intercepts)


def _search(
    kernel: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    folds: np.ndarray,
    candidates: list[float],
    balanced: bool,
) -> np.ndarray:
    """Out-of-fold scores (candidates, m, classes) of `rows` (m,), whose folds are `folds` (m,)."""
    classes = labels.max() + 1
    scores = np.empty((len(candidates), len(rows), classes), np.float32)
    # libsvm releases the interpreter lock, so threads can share one fold's kernel.
    with ThreadPoolExecutor(usable_cores()) as pool:
        for kept, held in fold_sides(folds):
            train, test = rows[kept], rows[held]
            score = partial(
                fold_scores,
                kernel[np.ix_(train, train)],
                labels[train],
                kernel[np.ix_(test, train)],
                classes,
                balanced,
            )
            scores[:, held] = list(pool.map(score, candidates))
    return scores
