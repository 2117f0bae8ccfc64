"""The ``softmax`` head."""

from typing import Any, ClassVar, Literal

from cxrflow.graph.step import Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.models.heads.head import Head, TrainingSet
from cxrflow.models.parts import Fitted, OutputLayer
from cxrflow.store import step_tables
from cxrflow.store.artifacts import Artifacts
from cxrflow.store.tables.spec import TableSpec
from cxrflow.tasks.task import Task


class Softmax(Head):
    """A fine-tuned network's own prediction."""

    kind: Literal["softmax"]
    uses_output_layer: ClassVar = True

    def fit(self, worker: Worker, fitted: Fitted, data: TrainingSet) -> Any:
        return self.load(worker, fitted, data.task)

    def save(self, artifacts: Artifacts, fitted: Fitted, estimator: Any) -> Fitted:
        return fitted

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Any:
        return OutputLayer(worker.store.artifacts.path(fitted.weights), task)

    def table(self, vectors: Step, fitted: Fitted) -> TableSpec:
        return step_tables.scores(fingerprint(self.kind, vectors.name))
