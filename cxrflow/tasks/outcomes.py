"""A model's predictions on test images, beside their true labels."""

from dataclasses import dataclass

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.tasks.metrics import (
    Metrics,
    check_probabilities,
    class_metrics,
    multi_label_metrics,
    single_label_metrics,
)
from cxrflow.tasks.task import Task


@dataclass(frozen=True)
class Outcomes:
    """A row for each test of an image. Under repeated splits an image has several."""

    task: Task
    truth: np.ndarray  # the task's targets
    predicted: np.ndarray  # the task's targets
    probabilities: np.ndarray  # float (n, classes)
    groups: np.ndarray  # int (n,): the patient, or the image where that is unknown
    fits: np.ndarray  # int (n,): which fit tested the row

    def __post_init__(self) -> None:
        rows, size = len(self.truth), len(self.classes)
        if not size or len(set(self.classes)) < size:
            raise CxrflowError("Outcomes need one class or more, each with its own name.")
        for values in (self.truth, self.predicted, self.groups, self.fits):
            if len(values) != rows or (rows and values.dtype.kind not in "iu"):
                raise CxrflowError(f"Outcomes need {rows} rows of integers in each column.")
        shape, lowest, highest = ((), 0, size - 1) if self.task.exclusive else ((size,), -1, 1)
        for targets in (self.truth, self.predicted):
            if targets.shape[1:] != shape or ((targets < lowest) | (targets > highest)).any():
                raise CxrflowError(
                    f"Outcomes need targets of shape {(rows, *shape)}, from {lowest} to {highest}."
                )
        check_probabilities(self.probabilities)
        if self.probabilities.shape != (rows, size):
            raise CxrflowError(f"Outcomes need probabilities of shape {(rows, size)}.")

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    def masks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """bool (n, classes): the positive labels, the positive predictions and the known labels."""
        known = self.task.known(self.truth)
        return self.task.positives(self.truth) & known, self.task.positives(self.predicted), known

    def counted(self) -> Metrics:
        """The metrics that need no probabilities, of all rows as one test."""
        if not self.task.exclusive:
            return multi_label_metrics(*self.masks(), self.classes)
        single = single_label_metrics(self.truth, self.predicted, len(self.classes))
        return class_metrics(*self.masks(), self.classes) | single

    def rankable_classes(self) -> list[int]:
        """The classes with both positive and negative images, which a ROC curve needs."""
        positive, _, known = self.masks()
        return np.flatnonzero(positive.any(axis=0) & (known & ~positive).any(axis=0)).tolist()

    def take(self, rows: np.ndarray) -> "Outcomes":
        """The rows picked by a mask or by their numbers."""
        columns = (self.truth, self.predicted, self.probabilities, self.groups, self.fits)
        return Outcomes(self.task, *(column[rows] for column in columns))
