"""The keyword options of the Python API, which mirror the CLI's flags."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from cxrflow.datasets.protocol import Protocol
from cxrflow.locations import Location, absolute
from cxrflow.workflows.case import Reporting
from cxrflow.workflows.ingest import LABEL_FILES
from cxrflow.workflows.settings import Device, EngineKind, Execution, Precision


class JobOptions(TypedDict, total=False):
    engine: EngineKind
    device: Device
    precision: Precision
    pixels: bool


class _Labelling(TypedDict, total=False):
    labels: Location | None
    path_column: str | None
    label_column: str | None
    patient_column: str | None
    split_column: str | None
    patient_pattern: str | None
    train_list: Location | None
    test_list: Location | None


class _Splitting(TypedDict, total=False):
    test_size: float | None
    folds: int | None
    repeats: int | None
    split_by: Literal["patient", "image"]
    seed: int
    resplit: bool
    classes: Sequence[str] | None
    max_per_class: int | None
    max_test_per_class: int | None


class IngestOptions(JobOptions, _Labelling, total=False):
    reset_labels: bool


class EvaluateOptions(JobOptions, total=False):
    audit: bool
    by: Sequence[str] | None
    identify: bool
    map: Mapping[str, str] | None
    same_patients: bool


class TrainOptions(JobOptions, _Splitting, total=False):
    audit: bool
    set: Mapping[str, Any] | None


class RunOptions(IngestOptions, TrainOptions, total=False):
    pass


def check_keywords(options: Mapping[str, Any], allowed: type) -> None:
    """A misspelt option must not be ignored."""
    if unknown := options.keys() - allowed.__annotations__.keys():
        choices = ", ".join(allowed.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {choices}")


def execution_of(options: Mapping[str, Any]) -> Execution:
    return Execution(**_among(options, JobOptions))


def label_options_of(options: Mapping[str, Any]) -> dict[str, str]:
    given = {"table" if k == "labels" else k: v for k, v in _among(options, _Labelling).items()}
    return {k: absolute(v) if k in LABEL_FILES else v for k, v in given.items()}


def protocol_of(options: Mapping[str, Any]) -> Protocol:
    given = _among(options, _Splitting)
    if not isinstance(given.get("classes", ""), str):
        given["classes"] = tuple(given["classes"])
    return Protocol(**given)


def reporting_of(options: Mapping[str, Any]) -> Reporting:
    given = _among(options, Reporting)
    return Reporting(by=tuple(listed(given.pop("by", ()))), **given)


def listed(values: str | Sequence[str]) -> list[str]:
    """One name counts as a list of one, not of its letters."""
    return [values] if isinstance(values, str) else list(values)


def _among(options: Mapping[str, Any], group: type) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k in group.__annotations__ and v is not None}
