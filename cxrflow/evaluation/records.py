"""What an evaluation starts from, and what it gives."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cxrflow.data.ingest import IngestResult
from cxrflow.data.metadata import ImageMetadata
from cxrflow.models.model import Model
from cxrflow.models.tested import Tested
from cxrflow.models.training.train import Trained
from cxrflow.options import Reporting, Unit

Status = Literal["pass", "warn", "fail", "not_checked"]


@dataclass(frozen=True)
class Check:
    """`figure` is a share of the test images for an overlap. For a probe it is balanced accuracy,
    or with findings their mean ROC AUC."""

    check: str
    status: Status
    figure: float | None
    detail: str
    advice: str
    per_class: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each finding, a probe's status, figure and interval, the `model`'s ROC AUC on the same
    images, and the metadata `fields` that give it away."""


@dataclass(frozen=True)
class EvaluationInput:
    """One model on one set of test images."""

    model: Model
    dataset: str
    outside: bool
    """The images are what the model never saw of ``dataset``, rather than its own test part."""
    tested: Tested
    metadata: ImageMetadata
    reporting: Reporting


@dataclass(frozen=True)
class Evaluation:
    model: str
    dataset: str
    scope: str
    metrics: dict[str, Any]
    audit: list[Check]
    by_column: dict[str, dict[str, Any]]
    left_out: dict[str, int]
    differences: dict[str, dict[str, Any]]
    """For each other model, this one's metrics less that one's, with intervals."""
    report: str = ""
    per: Unit = "image"
    """What the metrics count, under the key ``images`` too."""


@dataclass(frozen=True)
class TrainResult(Trained):
    metrics: dict[str, Any]
    """On the test part, with 95% intervals; with several fits and no threshold, their means."""
    audit: list[Check]
    report: str
    ingest: IngestResult | None = None
