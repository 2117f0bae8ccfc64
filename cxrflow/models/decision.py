"""The last step: from members' scores to a label, probabilities and a word of caution."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from cxrflow.graph.steps import Compute, Step, Worker, make_step
from cxrflow.hashing import fingerprint
from cxrflow.store import schemas
from cxrflow.store.arrays import Column
from cxrflow.tasks.operating_point import OperatingPoint, decide


@dataclass(frozen=True)
class Balance:
    """For each class, its share of the training images and the intercept on its scaled score."""

    prevalence: tuple[float, ...]
    intercepts: tuple[float, ...]


@dataclass(frozen=True)
class Fusion:
    classes: tuple[str, ...]
    weights: tuple[float, ...]
    of_probabilities: bool
    """Every member is a softmax, so the temperature belongs on the logarithm of their sum."""
    temperature: float | None = None
    operating_point: OperatingPoint | None = None
    balance: Balance | None = None
    """None where the largest score decides."""

    def logits(self, member_scores: Sequence[np.ndarray]) -> np.ndarray:
        from cxrflow.heads.fusion import fuse

        fused = fuse(member_scores, self.weights).astype(np.float64)
        return np.log(np.maximum(fused, 1e-38)) if self.of_probabilities else fused

    def calibrated(self, logits: np.ndarray, labels: np.ndarray) -> "Fusion":
        """Fitted to the logits (images, classes) and class numbers of held-out images."""
        from cxrflow.heads.calibration import fit_temperature, fit_with_intercepts

        if self.balance is None:
            return replace(self, temperature=fit_temperature(logits, labels))
        temperature, intercepts = fit_with_intercepts(
            logits, labels, np.array(self.balance.prevalence), np.array(self.balance.intercepts)
        )
        balance = replace(self.balance, intercepts=tuple(intercepts.tolist()))
        return replace(self, temperature=temperature, balance=balance)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        from cxrflow.heads.calibration import probabilities

        intercepts = np.array(self.balance.intercepts) if self.balance else 0.0
        return probabilities(logits, self.temperature or 1.0, intercepts)

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        prevalence = self.balance.prevalence if self.balance else None
        return decide(probabilities, self.operating_point, prevalence)

    def decide(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class (images,) and the probabilities (images, classes), as they are stored."""
        shares = self.probabilities(logits)
        if self.balance is None and self.operating_point is None:
            return logits.argmax(axis=1), shares  # Rounded probabilities can tie.
        return self.labels(shares), shares


def predictions(
    members: Sequence[Step], fusion: Fusion, vectors: Step, familiarity: str | None
) -> Step:
    """``familiarity`` is an artifact that was fitted on ``vectors``, if the model has one."""
    settings = asdict(fusion)
    if fusion.balance is None:
        del settings["balance"]  # Format 1 named its tables without it.
    key = fingerprint("predictions", [step.name for step in members], settings, familiarity)
    column = Column("probabilities", (len(fusion.classes),))
    load = partial(_load, fusion, familiarity)
    return make_step(schemas.predictions_table(key), column, (*members, vectors), load)


def _load(fusion: Fusion, familiarity: str | None, worker: Worker) -> Compute:
    from cxrflow.heads.familiarity import Familiarity

    names = pa.array(fusion.classes)
    known = familiarity and Familiarity().from_arrays(worker.store.artifacts.arrays(familiarity))

    def compute(ids: list[str], arrays: list[np.ndarray]) -> dict[str, np.ndarray | pa.Array]:
        *member_scores, vectors = arrays
        labels, shares = fusion.decide(fusion.logits(member_scores))
        unfamiliar = known.distance(vectors) > 1 if known else [None] * len(ids)
        return {
            "label": names.take(labels),
            "confidence": pa.array(shares[np.arange(len(ids)), labels]),
            "probabilities": shares,
            "unfamiliar": pa.array(unfamiliar, pa.bool_()),
        }

    return compute
