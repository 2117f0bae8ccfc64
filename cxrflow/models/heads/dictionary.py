"""The ``dictionary`` head. Its estimator also knows the image behind each atom."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import PositiveFloat, PositiveInt

from cxrflow.graph.step import Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.models.heads.head import Head, TrainingSet
from cxrflow.models.parts import Fitted
from cxrflow.store import step_tables
from cxrflow.store.artifacts import Artifacts
from cxrflow.store.tables.spec import TableSpec
from cxrflow.tasks.task import Task


class Atoms:
    """A fitted dictionary, which never codes a training image with its own atom."""

    def __init__(self, classifier: Any, ids: list[str]) -> None:
        self.classifier, self.held_out_ = classifier, classifier.held_out_
        self.ids, self._position = pa.array(ids), {image: atom for atom, image in enumerate(ids)}

    def own(self, ids: Sequence[str]) -> np.ndarray:
        return np.array([self._position.get(image, -1) for image in ids])


class Dictionary(Head):
    """Class sums of OMP and ridge codes over one atom for each training image."""

    kind: Literal["dictionary"]
    sparsity: PositiveInt = 50
    ridge: PositiveFloat = 0.01
    uses_torch: ClassVar = True

    def estimator(self, device: str, seed: int = 0, balanced: bool = False) -> Any:
        from cxrflow.heads import DictionaryClassifier

        return DictionaryClassifier(**self.settings(), device=device, balanced=balanced)

    def fit(self, worker: Worker, fitted: Fitted, data: TrainingSet) -> Atoms:
        folds = data.folds if data.wants_held_out else None
        estimator = self.estimator(worker.device, data.seed, data.balanced)
        return Atoms(estimator.fit(data.vectors, data.targets, folds), data.ids)

    def save(self, artifacts: Artifacts, fitted: Fitted, estimator: Atoms) -> Fitted:
        atoms = artifacts.put_json(estimator.ids.to_pylist())
        return replace(super().save(artifacts, fitted, estimator.classifier), atoms=atoms)

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Atoms:
        ids = worker.store.artifacts.json(str(fitted.atoms))
        return Atoms(super().load(worker, fitted, task), ids)

    def table(self, vectors: Step, fitted: Fitted) -> TableSpec:
        key = fingerprint("codes", vectors.name, self.settings(), fitted.head, fitted.atoms)
        return step_tables.codes(key)

    def score(self, estimator: Atoms, ids: list[str], vectors: np.ndarray) -> Mapping[str, Any]:
        coded = estimator.classifier.encode(vectors, estimator.own(ids))
        used = coded.indices >= 0
        offsets = np.concatenate([[0], used.sum(axis=1).cumsum()])
        return {
            "scores": coded.class_sums,
            "atom_ids": pa.ListArray.from_arrays(offsets, estimator.ids.take(coded.indices[used])),
            "coefficients": pa.ListArray.from_arrays(offsets, coded.coefficients[used]),
        }

    def gradients(
        self, estimator: Atoms, ids: list[str], vectors: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        return estimator.classifier.lead_gradients(vectors, classes, estimator.own(ids))
