"""What the parts of a recipe share, and what training gives a member."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from cxrflow.graph.user.records import StepRecord
from cxrflow.tasks.task import Task


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def settings(self) -> dict[str, Any]:
        """The fields as keyword arguments for an estimator."""
        return self.model_dump(exclude={"kind"})


@dataclass(frozen=True)
class Fitted:
    """The artifacts, by hash, that training gave one member."""

    weights: str
    size: int
    shape: tuple[int, ...]
    codebook: str | None = None
    head: str | None = None
    atoms: str | None = None
    step: StepRecord | None = None
    """What gives its network's pictures or, with no ``weights``, its features."""

    @property
    def sees_image(self) -> bool:
        """Whether it has a network that takes the whole picture, and so has a heat map."""
        return self.step is None


class OutputLayer:
    """The last layer of a fine-tuned network, as an encoder and as a classifier."""

    held_out_ = None

    def __init__(self, weights: Path, task: Task) -> None:
        from cxrflow.nets.weights import output_layer

        (self.matrix, self._bias), self._task = output_layer(weights), task

    def transform(self, pooled: np.ndarray) -> np.ndarray:
        return np.asarray(pooled, np.float32) @ self.matrix.T + self._bias

    def class_scores(self, pooled: np.ndarray) -> np.ndarray:
        return self._task.probabilities(self.transform(pooled))

    def lead_gradients(self, pooled: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return self._task.log_odds_gradients(self.transform(pooled), classes) @ self.matrix
