"""One model on one set of test images: what the metrics, audit and report start from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cxrflow.workflows.facts import Facts
from cxrflow.workflows.held_out import Tested
from cxrflow.workflows.manifest import Manifest


@dataclass(frozen=True)
class Reporting:
    audit: bool = True
    by: tuple[str, ...] = ()
    identify: bool = False
    """Show paths and patient ids in the report."""
    map: Mapping[str, str] = field(default_factory=dict)
    same_patients: bool = False


@dataclass(frozen=True)
class Case:
    row: dict[str, Any]
    model: Manifest
    dataset: str
    outside: bool
    """The images are what the model never saw of ``dataset``, rather than its own test part."""
    tested: Tested
    facts: Facts
    reporting: Reporting
