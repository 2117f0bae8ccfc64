"""The ``linear`` head: logistic regression, the usual probe of frozen features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat

from cxrflow.models.heads.head import Head
from cxrflow.rows import Rows

_SEARCH_ROWS = 8_000


class Linear(Head):
    """Logistic regression on standardised features, with C searched on the training part."""

    kind: Literal["linear"]
    C: tuple[PositiveFloat, ...] = Field((1e-4, 1e-3, 1e-2, 0.1, 1.0), min_length=1)
    """Inverse strengths of the L2 penalty, as in scikit-learn."""

    def estimator(self, device: str, seed: int = 0, balanced: bool = False) -> Any:
        return _Logistic(sorted(self.C), balanced)


@dataclass
class _Logistic:
    candidates: Sequence[float]
    balanced: bool
    held_out_: Any = None

    def fit(self, X: Rows, y: np.ndarray, folds: np.ndarray) -> Self:
        return self._fit_findings(X, y, folds) if y.ndim == 2 else self._fit_classes(X, y, folds)

    def _fit_findings(self, X: Rows, y: np.ndarray, folds: np.ndarray) -> Self:
        from cxrflow.heads.logistic import fit_findings

        weights, bias, self.held_out_ = fit_findings(
            X, y, folds, self.candidates, self.balanced, _SEARCH_ROWS
        )
        return self.from_arrays(
            {"weights": weights, "bias": bias, "multilabel": np.ones(1, np.uint8)}
        )

    def _fit_classes(self, X: Rows, y: np.ndarray, folds: np.ndarray) -> Self:
        from sklearn.preprocessing import StandardScaler

        from cxrflow.heads.folds import HeldOut, best_candidate, fold_sides
        from cxrflow.heads.reading import sample_rows

        scaler = StandardScaler(copy=False)
        scaled = scaler.fit_transform(X[np.arange(len(y))])
        classes, best = y.max() + 1, len(self.candidates) // 2
        rows = sample_rows(len(y), _SEARCH_ROWS)
        if np.ptp(folds[rows]):
            scores = np.empty((len(self.candidates), len(rows), classes), np.float32)
            for kept, held in fold_sides(folds[rows]):
                path = self._path(scaled[rows[kept]], y[rows[kept]], classes, self.candidates)
                scores[:, held] = [scaled[rows[held]] @ weights.T + bias for weights, bias in path]
            best = best_candidate(scores, y[rows], self.balanced)
            self.held_out_ = HeldOut(rows, scores[best])
        [(weights, bias)] = self._path(scaled, y, classes, self.candidates[best : best + 1])
        weights = weights / scaler.scale_
        return self.from_arrays({"weights": weights, "bias": bias - weights @ scaler.mean_})

    def _path(
        self, X: np.ndarray, y: np.ndarray, classes: int, candidates: Sequence[float]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Weights (classes, d) and biases for each C. A class that a fold lacks scores low."""
        from sklearn.linear_model import LogisticRegression

        weighting = "balanced" if self.balanced else None
        fit = LogisticRegression(class_weight=weighting, max_iter=1_000, warm_start=True)
        present = np.unique(y)
        halves = np.array([-0.5, 0.5]) if len(present) == 2 else np.ones(len(present))
        for C in candidates:
            weights, bias = np.zeros((classes, X.shape[1])), np.full(classes, -10.0)
            bias[present] = 0
            if len(present) > 1:
                fit.set_params(C=C).fit(X, y)
                weights[present] = halves[:, None] * fit.coef_
                bias[present] = halves * fit.intercept_
            yield weights, bias

    def class_scores(self, X: np.ndarray) -> np.ndarray:
        return (X @ self._weights.T + self._bias).astype(np.float32)

    def lead_gradients(self, X: np.ndarray, classes: np.ndarray) -> np.ndarray:
        rivals = 0 if "multilabel" in self._arrays else self._weights.mean(axis=0)
        return self._weights[classes] - rivals

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self._arrays

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        self._arrays, self._weights, self._bias = dict(arrays), arrays["weights"], arrays["bias"]
        return self
