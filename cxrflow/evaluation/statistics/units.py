"""Outcomes of studies or patients, from those of their images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cxrflow.data.units import pooled
from cxrflow.tasks.multilabel import UNKNOWN
from cxrflow.tasks.outcomes import Outcomes

NO_PATIENT = -1


@dataclass(frozen=True)
class Units:
    """For each row of some outcomes (n,), its patient and the unit that it is pooled into."""

    patients: np.ndarray
    numbers: np.ndarray | None
    """None where each image stands alone."""
    decide: Callable[[np.ndarray], np.ndarray]
    """From probabilities to predicted targets."""

    def take(self, rows: np.ndarray) -> "Units":
        numbers = None if self.numbers is None else self.numbers[rows]
        return replace(self, patients=self.patients[rows], numbers=numbers)

    def patient_counts(self) -> dict[str, int]:
        unknown = self.patients == NO_PATIENT
        patients = len(np.unique(self.patients[~unknown]))
        return {"patients": patients, "without_patient": int(unknown.sum())}

    def disagreeing(self, outcomes: Outcomes) -> np.ndarray:
        """The numbers of the units that have several classes, where those rule each other out."""
        if self.numbers is None or not outcomes.task.exclusive:
            return np.zeros(0, int)
        pairs = np.unique([self.numbers, outcomes.truth], axis=1)
        numbers, classes = np.unique(pairs[0], return_counts=True)
        return numbers[classes > 1]

    def pool(self, outcomes: Outcomes) -> Outcomes:
        """A row for each unit in each fit, decided from the mean of its images' probabilities.

        A unit has a finding if any image has it, and lacks it if all are known to.
        """
        if self.numbers is None:
            return outcomes
        keys = self.numbers * (outcomes.fits.max() + 1) + outcomes.fits
        _, first, unit = np.unique(keys, return_index=True, return_inverse=True)
        truth, probabilities = outcomes.truth[first], pooled(outcomes.probabilities, unit)
        if not outcomes.task.exclusive:
            for value in (UNKNOWN, 1):
                rows, findings = np.nonzero(outcomes.truth == value)
                truth[unit[rows], findings] = value
        # A split by image leaves a unit in several groups, and it must keep one weight in all fits.
        _, earliest, number = np.unique(self.numbers, return_index=True, return_inverse=True)
        groups, fits = outcomes.groups[earliest[number[first]]], outcomes.fits[first]
        return Outcomes(
            outcomes.task, truth, self.decide(probabilities), probabilities, groups, fits
        )
