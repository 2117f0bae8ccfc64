"""The keyword options of the Python API, which mirror the CLI's flags."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from cxrflow.datasets.labelling import LabelOptions
from cxrflow.datasets.protocol import Protocol
from cxrflow.workflows.settings import Device, EngineKind, Execution, Precision

Location = str | os.PathLike[str]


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


class TrainOptions(JobOptions, _Splitting, total=False):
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


def label_options_of(options: Mapping[str, Any]) -> LabelOptions:
    given = _among(options, _Labelling)
    for name in given.keys() & {"labels", "train_list", "test_list"}:
        given[name] = Path(given[name]).expanduser().absolute()
    return LabelOptions(table=given.pop("labels", None), **given)


def protocol_of(options: Mapping[str, Any]) -> Protocol:
    given = _among(options, _Splitting)
    if not isinstance(given.get("classes", ""), str):
        given["classes"] = tuple(given["classes"])
    return Protocol(**given)


def _among(options: Mapping[str, Any], group: type) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k in group.__annotations__ and v is not None}
