"""Each command's arguments and flags, named as the parameters of its ``Workspace`` verb."""

from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option

from cxrflow import options

_REQUIRED = Parameter.empty
_SHARED_FLAG_SETTINGS: dict[str, dict[str, str]] = {
    "set": {"metavar": "KEY=VALUE"},
    "code": {"metavar": "FILE.py:NAME"},
    "map": {"metavar": "THEIRS=OURS"},
    "test_size": {"show_default": str(options.DEFAULT_TEST_SIZE)},
    "classes": {"help": "Train on these classes: A,B,C, or the flag once for each."},
    "findings": {"help": "Learn each against the rest: A,B,C, or the flag once for each."},
}
"""What the command line has to add to an option's own declaration."""


def _argument(
    name: str, help: str, kind: Any = str, default: Any = _REQUIRED, **settings: Any
) -> Parameter:
    annotation = Annotated[kind, Argument(help=help, **settings)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(
    name: str, help: str, kind: Any = str, default: Any = None, flag: str = "", **settings: Any
) -> Parameter:
    word = name.replace("_", "-")
    flag = flag or (f"--{word}/--no-{word}" if default is True else f"--{word}")
    annotation = Annotated[kind, Option(flag, help=help, **settings)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _switch(name: str, help: str) -> Parameter:
    return _flag(name, help, bool, False)


def _shared_flag(keyword: Parameter, panel: str) -> Parameter:
    """The flag of a field in ``options``. A collection is a repeated flag, and a path is text."""
    (kind, text), default = get_args(keyword.annotation), keyword.default
    members = (kind, *get_args(kind))
    if {tuple, Mapping} & set(map(get_origin, members)):
        kind, text, default = list[str], f"{text} Repeatable.", None
    elif str in members:
        kind = str
    settings = {"help": text, **_SHARED_FLAG_SETTINGS.get(keyword.name, {})}
    return _flag(keyword.name, kind=kind, default=default, rich_help_panel=panel, **settings)


def _panel(title: str, keywords: Sequence[Parameter]) -> list[Parameter]:
    return [_shared_flag(keyword, title) for keyword in keywords]


_JSON = _flag("as_json", "Print one JSON document.", bool, False, "--json")
_STORE = _flag(
    "store", "A folder, or an s3:// URI.", envvar="CXRFLOW_STORE", show_default="./cxrflow-store"
)
_EXECUTION, _AUDIT = _panel("Execution", options.EXECUTION), _panel("Execution", options.AUDIT)
_DEVICE = _panel("Execution", options.keywords(options.Execution, "device", "code"))
_WHERE = _panel("Options", options.keywords(options.Reporting, "where"))
_LABELS = _panel("Labels", options.LABELS)
_TRAINING = _panel("Training", options.TRAINING) + _AUDIT

_SOURCE = _argument("source", "A folder of images, one file, or an s3:// prefix.")
_IMAGE = _argument("image", "An image's path, its id, or the start of its id.")
_MODEL = _argument("model", "NAME, or NAME@N for one version.")
_MODEL_FLAG = _flag("model", "NAME, or NAME@N for one version.", default=_REQUIRED)
_DATASET = _flag("dataset", "The dataset's name; by default, the folder's.")
_OUT = _flag("out", "Write the rows to a .csv or .parquet file.")

Command = tuple[str, list[Parameter]]
"""A command's summary and its parameters."""


def _command(summary: str, *parameters: Parameter) -> Command:
    return summary, [*parameters, _STORE, _JSON]


_JOBS = {
    "demo": _command("Run on drawn chest phantoms with planted findings.", *_TRAINING, *_EXECUTION),
    "run": _command(
        "Ingest a folder, then train and test a model on it.",
        *(_SOURCE, _DATASET, *_TRAINING, *_LABELS, *_EXECUTION),
    ),
    "ingest": _command(
        "Register images and their labels as a dataset.", _SOURCE, _DATASET, *_LABELS, *_EXECUTION
    ),
    "extract": _command(
        "Store frozen features, decoding each image once for all backbones.",
        _argument("source", "A folder of images, or one file.", default=None),
        _flag(
            "backbone",
            "A timm name, NAME=FILE, hf:ID, hf-hub:ID, ./FOLDER, FILE.pt2 or FILE.py:NAME. "
            "Repeatable.",
            list[str],
            _REQUIRED,
        ),
        _flag("dataset", "An ingested dataset, in place of SOURCE."),
        _flag("size", "The side of the input in pixels; by default, the backbone's own.", int),
        *_WHERE,
        *_EXECUTION,
    ),
    "compute": _command(
        "Run your own step, and store its columns under its name.",
        _argument("step", "A function or class marked @cxrflow.step.", metavar="FILE.py:NAME"),
        _argument("source", "A folder or a file; by default, all stored images.", default=None),
        _flag("dataset", "An ingested dataset, in place of SOURCE."),
        *_WHERE,
        *_EXECUTION,
    ),
    "import-features": _command(
        "Add vectors that were made elsewhere to a feature set.",
        _argument("name", "The feature set."),
        _argument("file", "Parquet or .npz, with a column image_id or path, and one of vectors."),
        _flag("column", "The column of vectors, where there are several."),
    ),
    "train": _command(
        "Train and test a model on an ingested dataset.",
        _flag("dataset", "An ingested dataset.", default=_REQUIRED),
        *_TRAINING,
        *_EXECUTION,
    ),
    "score": _command(
        "Predict the images that a model has not predicted yet.",
        _SOURCE,
        _MODEL_FLAG,
        _OUT,
        *_panel("Options", options.keywords(options.Reporting, "per")),
        *_EXECUTION,
    ),
    "evaluate": _command(
        "Test models, with intervals, a shortcut audit and a report.",
        _argument("models", "One model, or several to compare.", list[str]),
        _flag("dataset", "Test on what the models never saw of this dataset."),
        *_panel("Options", options.REPORTING),
        *_AUDIT,
        *_EXECUTION,
    ),
    "threshold": _command(
        "Make a model, and its later versions, call one class at a target sensitivity.",
        _MODEL,
        _flag("label", "The class that must not be missed.", flag="--class"),
        _flag("sensitivity", "The target, such as 0.95.", float),
        _switch("clear", "Drop the name's target."),
        *_EXECUTION,
    ),
    "submit": (
        "Run a job on a Ray cluster.",
        [
            _argument(
                "job",
                "A .toml job file, or a cxrflow command.",
                list[str],
                metavar="JOBFILE | -- ARGS",
            ),
            _flag("address", "The cluster's Jobs server, as http://HOST:8265.", default=_REQUIRED),
            _flag("wait", "Stream the log, and exit as the job does.", bool, True),
            _flag(
                "store",
                "For a job that names no store: s3://, or a path that every node mounts.",
                show_default="CXRFLOW_STORE",
            ),
            _JSON,
        ],
    ),
}

_READS = {
    "query": _command(
        "Run read-only SQL over files, labels, features, predictions and more.",
        _argument("sql", "One SELECT; `show tables` lists the views."),
        _OUT,
    ),
    "status": _command("List the store's datasets, features, models and latest runs."),
    "show": _command("Print all that is stored on one image.", _IMAGE),
    "similar": _command(
        "List the stored images that are most like one image.",
        _IMAGE,
        _flag("features", "The feature set to search."),
        _flag("k", "How many images.", int, 10, "-k"),
        _flag("where", "A SQL condition on the labels and images views."),
        *_DEVICE,
    ),
    "explain": _command(
        "Draw why a model scored an image as it did.",
        _IMAGE,
        _MODEL_FLAG,
        _flag("label", "By default, the predicted class.", flag="--class"),
        _flag("out", "The PNG to write.", default="explanation.png"),
        *_DEVICE,
    ),
    "ablate": _command("Measure what each member, network and scale adds to a model.", _MODEL),
    "recipes": _command(
        "List the built-in recipes.",
        _argument("name", "Print this recipe's TOML, to start your own.", default=None),
    ),
    "layouts": _command("List the layouts of published datasets."),
}

_UPKEEP = {
    "verify": _command(
        "Read the whole store for damaged rows, indexes and artifacts.",
        _switch("repair", "Drop what is damaged and can be rebuilt. Runs beside no job."),
    ),
    "compact": _command(
        "Merge small files, refresh indexes and drop old versions.",
        _switch("purge", "Also free the last hour's versions. Runs beside no other job."),
    ),
    "remove": _command(
        "Delete models, features, steps or caches.",
        _flag("model", "A version, as NAME@N. Repeatable.", list[str]),
        _flag("features", "Extracted or imported features. Repeatable.", list[str]),
        _flag("step", "A step's columns. Repeatable.", list[str]),
        _switch("pixels", "Cached pixels and feature maps."),
        _switch("unused", "Tables, weights, checkpoints and images that nothing uses."),
    ),
    "forget": _command(
        "Erase images or a patient for good, and keep them from coming back.",
        _argument("images", "Image ids or paths.", list[str], None),
        _flag("patient", "Every image of this patient."),
        _flag("dataset", "The dataset whose patient is meant."),
        _flag("issuer", "The issuer of that patient's id."),
        _switch("yes", "Do not ask first."),
    ),
    "export": _command(
        "Write a model as one file, with no path or patient id in it.",
        _MODEL,
        _argument("file", "The file to write."),
    ),
    "import": _command(
        "Add an exported model to the store.",
        _argument("file", "A file that `export` wrote."),
        _flag("name", "By default, the name it was exported under."),
    ),
}

PANELS = {"Jobs": _JOBS, "Looking": _READS, "Upkeep": _UPKEEP}
"""The commands, as ``--help`` groups them."""
