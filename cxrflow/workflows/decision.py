"""The last step: from members' scores to a label, probabilities and a word of caution."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from cxrflow.evaluation.operating_point import OperatingPoint, decide
from cxrflow.hashing import fingerprint
from cxrflow.store import schemas
from cxrflow.store.arrays import Column
from cxrflow.workflows.steps import Compute, Step, Worker, make_step


@dataclass(frozen=True)
class Fusion:
    classes: tuple[str, ...]
    weights: tuple[float, ...]
    of_probabilities: bool
    """Every member is a softmax, so the temperature belongs on the logarithm of their sum."""
    temperature: float | None = None
    operating_point: OperatingPoint | None = None

    def logits(self, member_scores: Sequence[np.ndarray]) -> np.ndarray:
        from cxrflow.heads.fusion import fuse

        fused = fuse(member_scores, self.weights).astype(np.float64)
        return np.log(np.maximum(fused, 1e-38)) if self.of_probabilities else fused

    def decide(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The class (images,) and the probabilities (images, classes), as they are stored."""
        from cxrflow.heads.calibration import probabilities

        shares = probabilities(logits, self.temperature or 1.0).astype(np.float32)
        point = self.operating_point
        return logits.argmax(axis=1) if point is None else decide(shares, point), shares


def predictions(
    members: Sequence[Step], fusion: Fusion, vectors: Step, familiarity: str | None
) -> Step:
    """``familiarity`` is an artifact that was fitted on ``vectors``, if the model has one."""
    key = fingerprint("predictions", [step.name for step in members], asdict(fusion), familiarity)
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
