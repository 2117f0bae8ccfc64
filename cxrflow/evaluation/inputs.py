"""One model on one set of test images: what the metrics, audit and report start from."""

from dataclasses import dataclass
from typing import Any

from cxrflow.data.metadata import ImageMetadata
from cxrflow.models.held_out import Tested
from cxrflow.models.manifest import Manifest
from cxrflow.options import Reporting


@dataclass(frozen=True)
class EvaluationInput:
    row: dict[str, Any]
    model: Manifest
    dataset: str
    outside: bool
    """The images are what the model never saw of ``dataset``, rather than its own test part."""
    tested: Tested
    facts: ImageMetadata
    reporting: Reporting
