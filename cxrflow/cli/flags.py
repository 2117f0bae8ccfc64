"""The groups of flags that commands share, each declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from cxrflow.options import Device, EngineKind, Precision

Command = Callable[..., None]
Image = Annotated[str, Argument(help="An image's path, its id, or the start of its id.")]
ModelName = Annotated[str, Argument(help="NAME, or NAME@N for one version.")]
Out = Annotated[str | None, Option(help="Write the rows to a .csv or .parquet file.")]


def _flag(
    panel: str, name: str, kind: Any, default: Any, text: str, **extra: Any
) -> inspect.Parameter:
    spelling = extra.pop("spelling", "--" + name.replace("_", "-"))
    option = Option(spelling, help=text, rich_help_panel=panel, **extra)
    annotation = Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


_store = functools.partial(_flag, "Options")
STORE = [
    _store(
        "store",
        str | None,
        None,
        "A folder, or an s3:// URI.",
        envvar="CXRFLOW_STORE",
        show_default="./cxrflow-store",
    ),
    _store("as_json", bool, False, "Print one JSON document.", spelling="--json"),
]

_job = functools.partial(_flag, "Execution")
DEVICE = [_job("device", Device, "auto", "auto takes a GPU when there is one.")]
AUDIT = [_job("audit", bool, True, "Check for leaks and shortcuts.", spelling="--audit/--no-audit")]
JOB = [
    _job("engine", EngineKind, "auto", "auto uses Ray for large work, or when RAY_ADDRESS is set."),
    *DEVICE,
    _job("precision", Precision, "auto", "Naming one recomputes rows made with the other."),
    _job("pixels", bool, True, "Keep each image at 224 px.", spelling="--pixels/--no-pixels"),
]

_label = functools.partial(_flag, "Labels")
LABELS = [
    _label(
        "labels",
        str | None,
        None,
        "A label table (CSV, TSV, Parquet, xlsx), in place of class folders.",
    ),
    _label("path_column", str | None, None, "The table's column of file names."),
    _label("label_column", str | None, None, "The table's column of labels."),
    _label("patient_column", str | None, None, "The table's column of patient ids."),
    _label("split_column", str | None, None, "The table's column of train, val and test."),
    _label(
        "patient_pattern",
        str | None,
        None,
        "A regular expression that finds the patient in a path.",
    ),
    _label("train_list", str | None, None, "A file of training images' names, one a line."),
    _label("test_list", str | None, None, "A file of test images' names, one a line."),
    _label("reset_labels", bool, False, "Drop the label options of this source's last ingest."),
]

_train = functools.partial(_flag, "Training")
TRAINING = [
    _train("recipe", str, "default", "A built-in recipe's name, or a TOML file."),
    _train("name", str | None, None, "The model's name; by default, the dataset's."),
    _train(
        "set", list[str] | None, None, "Override a recipe field. Repeatable.", metavar="KEY=VALUE"
    ),
    _train("test_size", float | None, None, "The share held out for testing.", show_default="0.2"),
    _train("folds", int | None, None, "Cross-validate with this many folds."),
    _train("repeats", int | None, None, "Repeat the hold-out this many times."),
    _train("split_by", Literal["patient", "image"], "patient", "What stays on one side."),
    _train("seed", int, 0, "Seeds the split and the training."),
    _train("resplit", bool, False, "Ignore a split that came with the data."),
    _train(
        "classes",
        list[str] | None,
        None,
        "Train on these classes: A,B,C, or the flag once for each.",
    ),
    _train("max_per_class", int | None, None, "The most training images of one class."),
    _train("max_test_per_class", int | None, None, "The most test images of one class."),
]


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    """Split each ``key=value`` of a repeated flag."""
    for text in texts or ():
        if "=" not in text:
            raise BadParameter(f"{text!r} has no =", param_hint=flag)
    return {key.strip(): value.strip() for key, _, value in (t.partition("=") for t in texts or ())}


def with_flags(*groups: list[inspect.Parameter]) -> Callable[[Command], Command]:
    """Give a command these flags. It receives, in ``**options``, those that it does not name."""

    def extend(command: Command) -> Command:
        flags = [flag for group in groups for flag in group]
        names = {flag.name for flag in flags}
        own = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD and parameter.name not in names
        ]
        command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in [*own, *flags]}
        return command

    return extend
