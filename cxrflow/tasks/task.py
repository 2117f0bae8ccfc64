"""The task: all that depends on how many labels an image has.

*Targets* are the task's own array form of some images' labels, with an image to each row. Other
code indexes and stores them, and asks the task for all else.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.heads.findings import roc_auc
from cxrflow.tasks import operating_point
from cxrflow.tasks.metrics import Metrics, classification_metrics, mean_defined
from cxrflow.tasks.operating_point import OperatingPoint

if TYPE_CHECKING:
    from torch import Tensor

Labels: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray


@dataclass(frozen=True)
class Task(ABC):
    classes: tuple[str, ...]
    name: ClassVar[str]
    exclusive: ClassVar[bool]
    """Whether one class rules out the others."""

    @abstractmethod
    def targets(self, labels: Labels) -> np.ndarray:
        """From labels as they are stored and shown."""

    @abstractmethod
    def labels(self, targets: np.ndarray) -> pa.Array:
        """The inverse of ``targets``."""

    @abstractmethod
    def positives(self, targets: np.ndarray) -> np.ndarray:
        """bool (n, classes): the classes that each image has."""

    @abstractmethod
    def known(self, targets: np.ndarray) -> np.ndarray:
        """bool (n, classes): the mask of the labels that count in the loss and the metrics."""

    def memberships(self, targets: np.ndarray) -> np.ndarray:
        """bool (n, k): what a split keeps in proportion. Each image is in one or more."""
        return self.positives(targets)

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """int (n,): what inner folds and samples keep in proportion."""

    @abstractmethod
    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """float (classes,): the factors in the loss that make classes count equally."""

    @abstractmethod
    def loss(self, logits: "Tensor", targets: "Tensor", class_weights: "Tensor") -> "Tensor":
        """The loss of a batch, summed over its images."""

    @abstractmethod
    def correct(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """How many of a batch's images a network predicts rightly."""

    @abstractmethod
    def prevalence(self, targets: np.ndarray) -> np.ndarray:
        """float (classes,), above 0: each class's share of the images."""

    @abstractmethod
    def probabilities(
        self,
        logits: np.ndarray,
        temperature: np.ndarray | float = 1.0,
        intercepts: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """float32 (n, classes)."""

    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        """An inverse of ``probabilities``, which need not be normalised."""

    @abstractmethod
    def log_odds_gradients(self, logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The gradient (n, classes) at each row of the log odds of its class in ``classes``."""

    @abstractmethod
    def calibrate(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        prevalence: np.ndarray | None = None,
        intercepts: np.ndarray | None = None,
    ) -> tuple[float | tuple[float, ...], np.ndarray | None]:
        """A temperature from held-out images; given a prevalence and a start, intercepts too."""

    @abstractmethod
    def decide(
        self,
        probabilities: np.ndarray,
        points: Sequence[OperatingPoint] = (),
        prevalence: Sequence[float] | None = None,
    ) -> np.ndarray:
        """The predicted targets. With a ``prevalence``, classes count equally."""

    @abstractmethod
    def decide_by_logits(self, logits: np.ndarray) -> np.ndarray:
        """The likeliest targets. Logits tell apart what rounded probabilities would tie."""

    @abstractmethod
    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """float (n,): the probability of each prediction."""

    @abstractmethod
    def metrics(
        self, truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray
    ) -> Metrics:
        """The point estimates of one fit."""


class MultiClass(Task):
    """One class an image. Targets are class numbers, int (n,), or -1 for another label."""

    name: ClassVar = "multiclass"
    exclusive: ClassVar = True

    def targets(self, labels: Labels) -> np.ndarray:
        labels = labels if isinstance(labels, pa.ChunkedArray) else pa.array(labels, pa.string())
        return np.asarray(pc.index_in(labels, pa.array(self.classes)).fill_null(-1), np.int64)

    def labels(self, targets: np.ndarray) -> pa.Array:
        return pa.array(self.classes).take(targets)

    def positives(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None] == np.arange(len(self.classes))

    def known(self, targets: np.ndarray) -> np.ndarray:
        return np.ones((len(targets), len(self.classes)), bool)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """images / (classes * images in the class); 1 for a class with no image."""
        counts = self.positives(targets).sum(axis=0)
        even = np.ones(len(counts))
        return np.divide(len(targets), len(counts) * counts, out=even, where=counts > 0)

    def loss(self, logits: "Tensor", targets: "Tensor", class_weights: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        # The default reduction would divide by the batch's weights, and so cancel them.
        return cross_entropy(logits, targets, class_weights, reduction="sum")

    def correct(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        return (logits.argmax(1) == targets).sum()

    def prevalence(self, targets: np.ndarray) -> np.ndarray:
        counts = self.positives(targets).sum(axis=0).clip(1)
        return counts / counts.sum()

    def probabilities(
        self,
        logits: np.ndarray,
        temperature: np.ndarray | float = 1.0,
        intercepts: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        from cxrflow.heads.calibration import probabilities

        return probabilities(logits, float(temperature), intercepts)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probabilities, 1e-38))

    def log_odds_gradients(self, logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        from cxrflow.heads.fusion import log_odds_gradients

        return log_odds_gradients(logits, classes)

    def calibrate(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        prevalence: np.ndarray | None = None,
        intercepts: np.ndarray | None = None,
    ) -> tuple[float, np.ndarray | None]:
        from cxrflow.heads.calibration import fit_temperature, fit_with_intercepts

        if prevalence is None or intercepts is None:
            return fit_temperature(logits, targets), None
        return fit_with_intercepts(logits, targets, prevalence, intercepts)

    def decide(
        self,
        probabilities: np.ndarray,
        points: Sequence[OperatingPoint] = (),
        prevalence: Sequence[float] | None = None,
    ) -> np.ndarray:
        return operating_point.decide(probabilities, next(iter(points), None), prevalence)

    def decide_by_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=1)

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return probabilities[np.arange(len(predicted)), predicted]

    def metrics(
        self, truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray
    ) -> Metrics:
        areas = [
            roc_auc(probabilities[truth == c, c], probabilities[truth != c, c])
            for c in np.unique(truth)
            if (truth != c).any()
        ]
        metrics = classification_metrics(truth, predicted, self.classes)
        return metrics | {"roc_auc": mean_defined(areas)}
