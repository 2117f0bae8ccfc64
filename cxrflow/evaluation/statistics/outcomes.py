"""What a model said of each tested image, beside the truth."""

from dataclasses import dataclass

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.tasks.metrics import check_probabilities
from cxrflow.tasks.task import Task


@dataclass(frozen=True)
class Outcomes:
    """A row for each test of an image. Under repeated splits an image has several."""

    task: Task
    truth: np.ndarray  # int (n,), indices into classes
    predicted: np.ndarray  # int (n,)
    probabilities: np.ndarray  # float (n, classes)
    groups: np.ndarray  # int (n,): the patient, or the image where that is unknown
    fits: np.ndarray  # int (n,): which fit tested the row

    def __post_init__(self) -> None:
        rows, size = len(self.truth), len(self.classes)
        if not size or len(set(self.classes)) < size:
            raise CxrflowError("Outcomes need one class or more, each with its own name.")
        for name in ("truth", "predicted", "groups", "fits"):
            values = getattr(self, name)
            if values.shape != (rows,) or (rows and values.dtype.kind not in "iu"):
                raise CxrflowError(
                    f"Outcomes need one integer of {name} for each of the {rows} rows, "
                    f"not {values.dtype} of shape {values.shape}."
                )
        if not np.isin([self.truth, self.predicted], np.arange(size)).all():
            raise CxrflowError(f"Outcomes need labels that are class numbers from 0 to {size - 1}.")
        check_probabilities(self.probabilities)
        if self.probabilities.shape != (rows, size):
            raise CxrflowError(
                f"Outcomes need probabilities of shape {(rows, size)}, "
                f"not {self.probabilities.shape}."
            )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    def take(self, rows: np.ndarray) -> "Outcomes":
        """The rows picked by a mask or by their numbers."""
        columns = (self.truth, self.predicted, self.probabilities, self.groups, self.fits)
        return Outcomes(self.task, *(column[rows] for column in columns))
