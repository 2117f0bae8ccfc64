"""What every classifying head shares: labels, input checks and the decision rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cxrflow.heads.checks import InputError, input_errors
from cxrflow.heads.folds import HeldOut
from cxrflow.heads.reading import is_lazy
from cxrflow.rows import Rows

_FLOATS = [np.float64, np.float32, np.float16]


def leads(classes: int) -> np.ndarray:
    """Factors (classes, classes) on scores that give each class's lead over the others' mean."""
    return (classes * np.eye(classes) - 1) / (classes - 1)


class Classifier(ClassifierMixin, BaseEstimator, ABC):
    """A classifier that decides by the largest of its class scores.

    `held_out_` describes a fit and is not needed to score, so `from_arrays` leaves it None.
    """

    classes_: np.ndarray
    n_features_in_: int
    held_out_: HeldOut | None

    @abstractmethod
    def class_scores(self, X: Any) -> np.ndarray:
        """Scores of rows (n, d) as float32 (n, classes), in the order of `classes_`."""

    def predict(self, X: Any) -> np.ndarray:
        winners = self.class_scores(X).argmax(axis=1)
        return self.classes_[winners]

    def decision_function(self, X: Any) -> np.ndarray:
        """The class scores in scikit-learn's layout: a single column (n,) for two classes."""
        scores = self.class_scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def _training_set(self, X: Any, y: Any) -> tuple[Rows, np.ndarray]:
        """The checked rows and their labels as class numbers (n,). Records classes and width."""
        with input_errors():
            y = validate_data(self, y=y)
            check_classification_targets(y)
            if not is_lazy(X):
                X = validate_data(self, X, dtype=_FLOATS)
        if len(X.shape) != 2 or X.shape[0] != len(y):
            raise InputError(
                f"X must have one row of features for each of the {len(y)} labels, "
                f"but its shape is {X.shape}."
            )
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("The labels hold only one class. Give rows of two classes or more.")
        self.classes_, self.n_features_in_, self.held_out_ = classes, X.shape[1], None
        return X, labels

    def _queries(self, X: Any) -> np.ndarray:
        """Rows to score (n, d), checked against the fit."""
        check_is_fitted(self)
        with input_errors():
            return validate_data(self, X, reset=False, dtype=_FLOATS, ensure_min_samples=0)

    def _shared_arrays(self) -> dict[str, np.ndarray]:
        check_is_fitted(self)
        if self.classes_.dtype.kind not in "biuf":
            raise InputError(
                "Only numeric classes can be stored as arrays. Fit on class numbers, "
                "and keep their names beside the arrays."
            )
        return {"classes": self.classes_, "features": np.array([self.n_features_in_])}

    def _restore_shared(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.classes_, self.n_features_in_ = arrays["classes"], int(arrays["features"][0])
        self.held_out_ = None
