"""A head: from a vector to a score for each class, with the gradient behind its heat maps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.models.parts import Fitted, Spec
from cxrflow.rows import Rows
from cxrflow.store import step_tables
from cxrflow.store.artifacts import Artifacts
from cxrflow.store.tables.arrays import ArrayColumn
from cxrflow.store.tables.spec import TableSpec
from cxrflow.tasks.task import Task


@dataclass(frozen=True)
class TrainingSet:
    ids: list[str]
    vectors: Rows
    task: Task
    targets: np.ndarray
    folds: np.ndarray
    """Each row's inner fold, with patients kept whole."""
    seed: int
    balanced: bool
    wants_held_out: bool = True
    """Whether out-of-fold scores would be used, to calibrate on."""


class Head(Spec):
    """The fields are the recipe's. Most heads add only those, a ``kind`` and ``estimator``."""

    kind: str
    uses_torch: ClassVar = False
    uses_output_layer: ClassVar = False
    """Its scores are the network's own probabilities."""

    def estimator(self, device: str, seed: int = 0, balanced: bool = False) -> Any:
        """An unfitted classifier. It has ``fit(X, y, folds)``, ``held_out_``, ``class_scores``,
        ``lead_gradients``, ``to_arrays`` and ``from_arrays``, as those of ``cxrflow.heads`` do."""
        raise NotImplementedError

    def fit(self, worker: Worker, fitted: Fitted, data: TrainingSet) -> Any:
        estimator = self.estimator(worker.device, data.seed, data.balanced)
        return estimator.fit(data.vectors, data.targets, data.folds)

    def save(self, artifacts: Artifacts, fitted: Fitted, estimator: Any) -> Fitted:
        return replace(fitted, head=artifacts.put_arrays(estimator.to_arrays()))

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Any:
        arrays = worker.store.artifacts.arrays(str(fitted.head))
        return self.estimator(worker.device).from_arrays(arrays)

    def table(self, vectors: Step, fitted: Fitted) -> TableSpec:
        return step_tables.scores(fingerprint(self.kind, vectors.name, fitted.head))

    def score(self, estimator: Any, ids: list[str], vectors: np.ndarray) -> Mapping[str, Any]:
        """The columns of its table, for a job and for testing a fit alike."""
        return {"scores": estimator.class_scores(vectors)}

    def gradients(
        self, estimator: Any, ids: list[str], vectors: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        """(n, d): how each vector would have to move for its class's lead to grow."""
        return estimator.lead_gradients(vectors, classes)

    def step(self, vectors: Step, fitted: Fitted, task: Task) -> Step:
        table, column = self.table(vectors, fitted), ArrayColumn("scores", (len(task.classes),))
        load = partial(self._compute, fitted, task)
        return Step(table, column, (vectors,), load, uses_torch=self.uses_torch)

    def _compute(self, fitted: Fitted, task: Task, worker: Worker) -> Compute:
        estimator = self.load(worker, fitted, task)
        return lambda ids, inputs: self.score(estimator, ids, inputs[0])
