"""Everything a report shows. The page is a pure function of one `Content`."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from cxrflow.evaluation.records import Check
from cxrflow.tasks.metrics import Metrics
from cxrflow.tasks.outcomes import Outcomes


@dataclass(frozen=True)
class Comparison:
    """The report's model minus `model`: metric -> {"difference", "interval"}."""

    model: str
    differences: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class ImageSample:
    """Up to a few hundred images, possibly none.

    `pixels` is uint8 (m, 224, 224), and `features` is (m, d). `members` is bool (m, k): a
    column for each class, and with findings a last one for the images that have none.
    """

    pixels: np.ndarray
    members: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Mistake:
    """A misclassified image, uint8 (224, 224), and its heat map overlay, uint8 (224, 224, 3).

    `caption` is the only place where a path or a patient id enters the page.
    """

    pixels: np.ndarray
    overlay: np.ndarray | None
    truth: str
    predicted: str
    confidence: float
    caption: str | None


@dataclass(frozen=True)
class Threshold:
    """The probability at which a finding is called, and a few words on where it came from."""

    value: float
    reason: str


@dataclass(frozen=True)
class Content:
    """One evaluation of one model.

    `scope` is a sentence on what was tested and `notes` are its caveats. An empty `audit` was
    skipped. `by_column` maps column -> value -> metrics. A row of `curves` has network, repeat,
    fold, epoch, phase, loss, accuracy, validation_loss and validation_accuracy; a row of
    `ablations` has study, parts, metrics, error_reduction and gain. Rates are fractions of one.
    `per` is what a row of `outcomes` stands for, and only findings have `thresholds`.
    """

    model: str
    dataset: str
    recipe: str
    created: datetime
    scope: str
    notes: list[str]
    synthetic: bool
    metrics: Metrics
    outcomes: Outcomes
    audit: list[Check]
    by_column: dict[str, dict[str, Metrics]]
    comparisons: list[Comparison]
    curves: list[dict[str, Any]]
    ablations: list[dict[str, Any]]
    sample: ImageSample
    mistakes: list[Mistake]
    commands: list[str]
    recipe_json: str
    versions: dict[str, str]
    per: str = "image"
    thresholds: dict[str, Threshold] = field(default_factory=dict)
