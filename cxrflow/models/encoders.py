"""Encoders: what stands between a network's features and a head."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from cxrflow.errors import CxrflowError
from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.models.parts import Fitted, OutputLayer, Spec
from cxrflow.rows import Rows
from cxrflow.store import step_tables
from cxrflow.store.tables.arrays import ArrayColumn
from cxrflow.tasks.task import Task

if TYPE_CHECKING:
    from cxrflow.nets.saliency import Activations

_MOST_SCALES = 5


class Encoder(Spec):
    """As it is, this passes the features on."""

    takes_map: ClassVar = False
    uses_output_layer: ClassVar = False

    def check(self, member: str, shape: tuple[int, ...]) -> None:
        """Refuse features that it cannot encode, before any long work."""

    def fit(self, worker: Worker, fitted: Fitted, features: Rows, seed: int) -> Fitted:
        return fitted

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Any:
        """An object with ``transform``, or None."""

    def step(self, features: Step, fitted: Fitted, task: Task) -> Step:
        return features

    def attribute(
        self, loaded: Any, found: "Activations", gradient: np.ndarray
    ) -> list[np.ndarray]:
        """Carry a gradient at one image's vector back to grids of places in the picture."""
        return found.contributions(gradient)

    def subsets(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Parts of the vector to ablate: their names, and a mask of their columns."""
        return iter(())

    def _step(self, key: str, length: int, features: Step, fitted: Fitted, task: Task) -> Step:
        table, column = step_tables.vectors(key, length), ArrayColumn("vector", (length,))
        return Step(table, column, (features,), partial(self._compute, fitted, task))

    def _compute(self, fitted: Fitted, task: Task, worker: Worker) -> Compute:
        loaded = self.load(worker, fitted, task)
        return lambda ids, inputs: {"vector": loaded.transform(inputs[0])}


class Codebook(Encoder):
    """Histograms of visual words, from a feature map."""

    kind: Literal["codebook"]
    scales: tuple[PositiveInt, ...] = Field((1, 2, 3), min_length=1)
    """Sides of the max-pooling windows; each has its own words."""
    words: int = Field(400, ge=2)
    sample: PositiveInt = 100_000
    """Descriptors that k-means sees for each scale."""
    iterations: PositiveInt = 20
    takes_map: ClassVar = True

    def check(self, member: str, shape: tuple[int, ...]) -> None:
        if max(self.scales) > shape[0]:
            raise CxrflowError(
                f"members.{member} pools at scale {max(self.scales)}, but its map is only "
                f"{shape[0]} wide. Lower the scales or the stride, or raise the network's size."
            )

    def fit(self, worker: Worker, fitted: Fitted, features: Rows, seed: int) -> Fitted:
        from cxrflow.heads import BagOfWords

        words = BagOfWords(**self.settings(), seed=seed, device=worker.device).fit(features)
        return replace(fitted, codebook=worker.store.artifacts.put_arrays(words.to_arrays()))

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Any:
        from cxrflow.heads import BagOfWords

        arrays = worker.store.artifacts.arrays(str(fitted.codebook))
        return BagOfWords(**self.settings()).from_arrays(arrays)

    def step(self, features: Step, fitted: Fitted, task: Task) -> Step:
        key = fingerprint("histograms", features.name, self.scales, fitted.codebook)
        return self._step(key, len(self.scales) * self.words, features, fitted, task)

    def attribute(
        self, loaded: Any, found: "Activations", gradient: np.ndarray
    ) -> list[np.ndarray]:
        return list(loaded.word_weights(found.features[None], gradient[None]))

    def subsets(self) -> Iterator[tuple[list[str], np.ndarray]]:
        most, scale_of = len(self.scales), np.repeat(self.scales, self.words)
        counts = range(1, most + 1) if most <= _MOST_SCALES else (1, most)
        for subset in (s for count in counts for s in combinations(self.scales, count) if most > 1):
            yield [f"{scale}x{scale}" for scale in subset], np.isin(scale_of, subset)


class Logits(Encoder):
    """The outputs of a fine-tuned network's last layer, before the softmax."""

    kind: Literal["logits"]
    uses_output_layer: ClassVar = True

    def load(self, worker: Worker, fitted: Fitted, task: Task) -> Any:
        return OutputLayer(worker.store.artifacts.path(fitted.weights), task)

    def step(self, features: Step, fitted: Fitted, task: Task) -> Step:
        key = fingerprint("logits", features.name)
        return self._step(key, len(task.classes), features, fitted, task)

    def attribute(
        self, loaded: Any, found: "Activations", gradient: np.ndarray
    ) -> list[np.ndarray]:
        return found.contributions(gradient @ loaded.matrix)
