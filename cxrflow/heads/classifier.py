"""What every classifying head shares: labels, input checks and the decision rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cxrflow.heads.checks import InputError, input_errors
from cxrflow.heads.findings import UNKNOWN, are_findings, check_findings
from cxrflow.heads.folds import HeldOut
from cxrflow.heads.reading import is_lazy
from cxrflow.rows import Rows

_FLOATS = [np.float64, np.float32, np.float16]


class Classifier(ClassifierMixin, BaseEstimator, ABC):
    """A classifier that decides by the largest of its class scores, or calls each finding above 0.

    A `y` of shape (n, findings) holds 1, 0, or -1 for unknown, and makes `multilabel_` true.
    `held_out_` describes a fit and is not needed to score, so `from_arrays` leaves it None.
    """

    classes_: np.ndarray
    multilabel_: bool
    n_features_in_: int
    held_out_: HeldOut | None

    @abstractmethod
    def class_scores(self, X: Any) -> np.ndarray:
        """Scores of rows (n, d) as float32 (n, classes), in the order of `classes_`."""

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class (n,), or a 1 or 0 for each of its findings (n, findings)."""
        scores = self.class_scores(X)
        return (
            (scores > 0).astype(int) if self.multilabel_ else self.classes_[scores.argmax(axis=1)]
        )

    def decision_function(self, X: Any) -> np.ndarray:
        """The class scores in scikit-learn's layout: a single column (n,) for two classes."""
        scores = self.class_scores(X)
        return (
            scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 and not self.multilabel_ else scores
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy. With findings, a row is right if all that are known of it are."""
        predicted = self.predict(X)
        if self.multilabel_:
            y = np.where(np.asarray(y) == UNKNOWN, predicted, y)
        return accuracy_score(y, predicted, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _leads(self) -> np.ndarray:
        """Factors on scores that give each class's lead over the others' mean, if it has rivals."""
        classes = len(self.classes_)
        return (
            np.eye(classes) if self.multilabel_ else (classes * np.eye(classes) - 1) / (classes - 1)
        )

    def _training_set(self, X: Any, y: Any) -> tuple[Rows, np.ndarray]:
        """The checked rows and their class numbers (n,) or findings. Records classes and width."""
        with input_errors():
            if multilabel := are_findings(y):
                y = check_findings(y)
            else:
                y = validate_data(self, y=y)
                check_classification_targets(y)
            if not is_lazy(X):
                X = validate_data(self, X, dtype=_FLOATS)
        if len(X.shape) != 2 or X.shape[0] != len(y):
            raise InputError(
                f"X must have one row of features for each of the {len(y)} labels, "
                f"but its shape is {X.shape}."
            )
        classes, labels = (
            (np.arange(y.shape[1]), y) if multilabel else np.unique(y, return_inverse=True)
        )
        if len(classes) < 2 and not multilabel:
            raise InputError("The labels hold only one class. Give rows of two classes or more.")
        self.classes_, self.n_features_in_, self.held_out_ = classes, X.shape[1], None
        self.multilabel_ = multilabel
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
        arrays = {"classes": self.classes_, "features": np.array([self.n_features_in_])}
        return arrays | {"multilabel": np.ones(1, np.uint8)} if self.multilabel_ else arrays

    def _restore_shared(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.classes_, self.n_features_in_ = arrays["classes"], int(arrays["features"][0])
        self.multilabel_, self.held_out_ = "multilabel" in arrays, None
