"""The last step: from members' scores to probabilities, a label, and the `unfamiliar` flag."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.models.recipes.spec import Recipe
from cxrflow.store import step_tables
from cxrflow.store.tables.arrays import ArrayColumn
from cxrflow.tasks.operating_point import OperatingPoint
from cxrflow.tasks.task import Task

Points: TypeAlias = OperatingPoint | tuple[OperatingPoint, ...] | None
"""Only a multi-label model can have several."""


@dataclass(frozen=True)
class Balance:
    """For each class, its share of the training images and the intercept on its scaled score."""

    prevalence: tuple[float, ...]
    intercepts: tuple[float, ...]


@dataclass(frozen=True)
class Fusion:
    task: Task
    weights: tuple[float, ...]
    of_probabilities: bool
    """Every member is a softmax, so the temperature belongs on the logits of their sum."""
    temperature: float | tuple[float, ...] | None = None
    operating_point: Points = None
    balance: Balance | None = None
    """None where the largest score decides."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        task: Task,
        prevalence: Sequence[float] | None = None,
        among: Sequence[str] | None = None,
    ) -> "Fusion":
        """Uncalibrated, of all members or of some; balanced if given a ``prevalence``."""
        members = [recipe.members[name] for name in among or recipe.members]
        weights = tuple(member.weight for member in members)
        softmax = all(member.head.uses_output_layer for member in members)
        if prevalence is None:
            return cls(task, weights, softmax)
        # A softmax that was trained without class weights has learned the prevalence already.
        learned = [softmax and not recipe.fine_tuned[str(m.network)].class_weights for m in members]
        intercepts = (1 - np.average(learned, weights=weights)) * task.logits(np.array(prevalence))
        balance = Balance(tuple(prevalence), tuple(intercepts.tolist()))
        return cls(task, weights, softmax, balance=balance)

    @property
    def points(self) -> tuple[OperatingPoint, ...]:
        held = self.operating_point
        return (held,) if isinstance(held, OperatingPoint) else held or ()

    def logits(self, member_scores: Sequence[np.ndarray]) -> np.ndarray:
        from cxrflow.heads.fusion import fuse

        fused = fuse(member_scores, self.weights).astype(np.float64)
        return self.task.logits(fused / sum(self.weights)) if self.of_probabilities else fused

    def calibrated(self, logits: np.ndarray, targets: np.ndarray) -> "Fusion":
        """Fitted to the logits (images, classes) and targets of held-out images."""
        start = map(np.array, vars(self.balance).values()) if self.balance else ()
        temperature, intercepts = self.task.calibrate(logits, targets, *start)
        if self.balance is None or intercepts is None:
            return replace(self, temperature=temperature)
        balance = replace(self.balance, intercepts=tuple(intercepts.tolist()))
        return replace(self, temperature=temperature, balance=balance)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        intercepts = np.array(self.balance.intercepts) if self.balance else 0.0
        return self.task.probabilities(logits, np.array(self.temperature or 1.0), intercepts)

    def predicted(self, probabilities: np.ndarray) -> np.ndarray:
        prevalence = self.balance.prevalence if self.balance else None
        return self.task.decide(probabilities, self.points, prevalence)

    def decide(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predicted targets and the probabilities (images, classes), as they are stored."""
        probabilities = self.probabilities(logits)
        if self.balance is None and self.operating_point is None:
            return self.task.decide_by_logits(logits), probabilities
        return self.predicted(probabilities), probabilities

    def step(self, members: Sequence[Step], vectors: Step, familiarity: str | None) -> Step:
        """``familiarity`` is an artifact that was fitted on ``vectors``, if the model has one."""
        settings = asdict(self)
        settings |= settings.pop("task")
        if self.balance is None:
            del settings["balance"]  # Format 1 named its tables without it.
        key = fingerprint("predictions", [step.name for step in members], settings, familiarity)
        column = ArrayColumn("probabilities", (len(self.task.classes),))
        load = partial(self._compute, familiarity)
        return Step(step_tables.predictions(key), column, (*members, vectors), load)

    def _compute(self, familiarity: str | None, worker: Worker) -> Compute:
        from cxrflow.heads.familiarity import Familiarity

        arrays = worker.store.artifacts.arrays
        known = Familiarity().from_arrays(arrays(familiarity)) if familiarity else None

        def compute(ids: list[str], inputs: list[np.ndarray]) -> dict[str, Any]:
            *member_scores, vectors = inputs
            predicted, probabilities = self.decide(self.logits(member_scores))
            return {
                "label": self.task.labels(predicted),
                "confidence": self.task.confidence(probabilities, predicted),
                "probabilities": probabilities,
                "unfamiliar": known.distance(vectors) > 1 if known else [None] * len(ids),
            }

        return compute
