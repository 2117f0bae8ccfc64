"""The multi-label task: each finding is present or absent by itself, or else unknown."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.heads.findings import UNKNOWN, roc_auc, varies
from cxrflow.tasks.metrics import Metrics, mean_defined, multi_label_metrics
from cxrflow.tasks.operating_point import OperatingPoint
from cxrflow.tasks.task import Labels, Task

if TYPE_CHECKING:
    from torch import Tensor

_EDGE = 1e-7


class MultiLabel(Task):
    """Targets are int8 (n, findings): 1, 0 or ``UNKNOWN``.

    A label joins the positive findings with ``|``, and then the unknown ones as ``NAME (unknown)``.
    """

    name: ClassVar = "multilabel"
    exclusive: ClassVar = False

    def targets(self, labels: Labels) -> np.ndarray:
        labels = labels if isinstance(labels, pa.ChunkedArray) else pa.array(labels, pa.string())
        words = pc.split_pattern(labels, "|")
        place = np.asarray(pc.index_in(pc.list_flatten(words), pa.array(self._words)).fill_null(-1))
        rows = np.asarray(pc.list_parent_indices(words))[place >= 0]
        unknown, finding = np.divmod(place[place >= 0], len(self.classes))
        targets = np.zeros((len(labels), len(self.classes)), np.int8)
        targets[rows, finding] = np.where(unknown, UNKNOWN, 1)
        return targets

    def labels(self, targets: np.ndarray) -> pa.Array:
        said = np.hstack([targets == 1, targets == UNKNOWN])
        offsets = np.append(0, said.sum(axis=1).cumsum())
        words = pa.array(self._words).take(said.nonzero()[1])
        return pc.binary_join(pa.ListArray.from_arrays(offsets, words), "|")

    @property
    def _words(self) -> list[str]:
        return [*self.classes, *(f"{name} (unknown)" for name in self.classes)]

    def positives(self, targets: np.ndarray) -> np.ndarray:
        return targets == 1

    def known(self, targets: np.ndarray) -> np.ndarray:
        return targets != UNKNOWN

    def memberships(self, targets: np.ndarray) -> np.ndarray:
        positive = self.positives(targets)
        return np.column_stack([positive, ~positive.any(axis=1)])

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each image's rarest finding, or a further number if it has none."""
        members = self.memberships(targets)
        return np.where(members, members.sum(axis=0), len(targets) + 1).argmin(axis=1)

    def class_weights(self, targets: np.ndarray) -> np.ndarray:
        """The factor on a finding's positives: its negatives over its positives."""
        return (targets == 0).sum(axis=0).clip(1) / (targets == 1).sum(axis=0).clip(1)

    def loss(self, logits: "Tensor", targets: "Tensor", class_weights: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        known, positive = (mask.to(logits.dtype) for mask in (targets != UNKNOWN, targets == 1))
        total = binary_cross_entropy_with_logits(
            logits, positive, known, reduction="sum", pos_weight=class_weights
        )
        return total / len(self.classes)

    def correct(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Each image counts by the share of its known findings that are right."""
        right = (logits > 0).to(targets.dtype) == targets
        return (right.sum(1) / (targets != UNKNOWN).sum(1).clamp(min=1)).sum()

    def prevalence(self, targets: np.ndarray) -> np.ndarray:
        return 1 / (1 + self.class_weights(targets))

    def probabilities(
        self,
        logits: np.ndarray,
        temperature: np.ndarray | float = 1.0,
        intercepts: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        scaled = np.asarray(logits, np.float64) / temperature + intercepts
        return np.exp(-np.logaddexp(0, -scaled)).astype(np.float32)

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        bounded = np.clip(np.asarray(probabilities, np.float64), 1e-38, 1 - _EDGE)
        return np.log(bounded) - np.log1p(-bounded)

    def log_odds_gradients(self, logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes), dtype=np.float32)[classes]

    def calibrate(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        prevalence: np.ndarray | None = None,
        intercepts: np.ndarray | None = None,
    ) -> tuple[tuple[float, ...], np.ndarray | None]:
        """Platt scaling of each finding, as two classes whose scores are 0 and its logit."""
        from cxrflow.heads.calibration import fit_temperature, fit_with_intercepts

        temperatures = [1.0] * len(self.classes)
        fitted = None if intercepts is None else np.array(intercepts, np.float64)
        for at, known in enumerate(self.known(targets).T):
            scores, truth = np.outer(logits[known, at], [0, 1]), targets[known, at]
            if len(np.unique(truth)) < 2:
                continue
            if prevalence is None or fitted is None:
                temperatures[at] = fit_temperature(scores, truth)
                continue
            shares, start = np.array([1 - prevalence[at], prevalence[at]]), [0, fitted[at]]
            temperatures[at], pair = fit_with_intercepts(scores, truth, shares, np.array(start))
            fitted[at] = pair[1] - pair[0]
        return tuple(temperatures), fitted

    def decide(
        self,
        probabilities: np.ndarray,
        points: Sequence[OperatingPoint] = (),
        prevalence: Sequence[float] | None = None,
    ) -> np.ndarray:
        thresholds = np.array(prevalence or [0.5] * len(self.classes))
        for point in points:
            thresholds[point.label] = point.threshold
        return (probabilities >= thresholds).astype(np.int8)

    def decide_by_logits(self, logits: np.ndarray) -> np.ndarray:
        return (logits >= 0).astype(np.int8)

    def confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """That of the likeliest called finding; with none called, that the likeliest is absent."""
        called = np.where(predicted == 1, probabilities, 0).max(axis=1)
        return np.where(predicted.any(axis=1), called, 1 - probabilities.max(axis=1))

    def metrics(
        self, truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray
    ) -> Metrics:
        """``accuracy`` is the share of images whose known findings are all right."""
        positive, known = self.positives(truth), self.known(truth)
        areas = [
            roc_auc(*(probabilities[truth[:, at] == value, at] for value in (1, 0)))
            for at in np.flatnonzero(varies(truth))
        ]
        metrics = multi_label_metrics(positive, self.positives(predicted), known, self.classes)
        return metrics | {"roc_auc": mean_defined(areas)}
