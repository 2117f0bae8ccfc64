"""The tables that every store has. Only this package names them.

``schemas/tables.json`` is generated from this module.
"""

import pyarrow as pa

from cxrflow.imaging.formats import SIGNATURE_BYTES, TAGS
from cxrflow.store.tables.spec import TableSpec, table_spec

FORMAT_VERSION = 2

_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
_TIME = pa.timestamp("us")  # UTC
_TEXTS = pa.list_(_TEXT)
_FIT = {"repeat": _INT, "fold": _INT}
_INGEST = "ingest each source again"


def _texts(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, _TEXT)


# What is on disk, and what people say about it.
FILES = table_spec(
    "files",
    _texts("path"),
    _texts("image_id", "error") | {"size": _INT, "stamp": _INT},
    index="path",
    if_dropped="the next job on its source reads the files again",
)
DATASETS = table_spec("datasets", _texts("dataset"), _texts("source", "copies_of"))
SOURCES = table_spec(
    "sources",
    _texts("dataset", "source"),
    {"label_options": _TEXT, "columns": _TEXTS},
    references=(("dataset", "datasets"),),
)
ENTRIES = table_spec(
    "entries",
    _texts("dataset", "path"),
    {"image_id": _TEXT, "findings": _TEXTS}
    | _texts("patient_id", "part", "columns")
    | dict.fromkeys(["negative", "uncertain", "blank"], _TEXTS)
    | _texts("boxes"),
    index="path",
    references=(("image_id", "images"), ("dataset", "datasets")),
    if_dropped=_INGEST,
)
# Files that have left `files` or `entries`, or that a dataset refused: whose they were.
UNLISTED = table_spec("unlisted", _texts("dataset", "path", "image_id"), _texts("patient_id"))
UNMATCHED = table_spec(
    "unmatched", _texts("dataset", "source", "kind", "name"), {}, if_dropped=_INGEST
)
COPIES = table_spec(
    "copies",
    _texts("images", "image_id", "copy_id"),
    {},
    if_dropped="the next job finds them again",
)
SIDES = table_spec(
    "sides",
    _texts("dataset", "protocol") | {"repeat": _INT, "image_id": _TEXT},
    {"side": _INT},
    references=(("image_id", "images"),),
)

# Weights, models and jobs.
BACKBONES = table_spec("backbones", _texts("backbone"), _texts("weights"), artifacts="weights")
SHAPES = table_spec(
    "shapes", _texts("features"), {"shape": pa.list_(_INT)}, if_dropped="they are measured again"
)
TRAININGS = table_spec("trainings", _texts("training"), _texts("weights"), artifacts="weights")
CURVES = table_spec(
    "curves",
    {"training": _TEXT, "epoch": _INT},
    {"phase": _INT}
    | dict.fromkeys(["rate", "loss", "accuracy", "validation_loss", "validation_accuracy"], _FLOAT)
    | {"seconds": _FLOAT},
    if_dropped="these records of epochs are lost",
)
FEATURE_SETS = table_spec(
    "feature_sets",
    _texts("name"),
    _texts("table_name", "weights") | {"size": _INT},
    artifacts="weights",
)
# Users' steps and imported feature sets, by name. `record` is JSON, and never code.
STEPS = table_spec(
    "steps",
    _texts("name"),
    _texts("table_name", "record")
    | {"length": _INT, "columns": _TEXTS, "artifacts": _TEXTS}
    | {"inputs": pa.list_(pa.struct(_texts("name", "table_name")))},
    artifacts="artifacts",
)
OUTPUTS = table_spec("outputs", _texts("step"), _texts("outputs"))
SPLITS = table_spec(
    "splits",
    {"split": _TEXT, **_FIT, "image_id": _TEXT},
    _texts("part", "label") | {"group_id": _INT},
    index="image_id",
)
LEFT_OUT = table_spec("left_out", _texts("split", "image_id"), _texts("reason"))
MODELS = table_spec(
    "models",
    _texts("model"),
    {"name": _TEXT, "version": _INT, "dataset": _TEXT, "recipe": _TEXT, "classes": _TEXTS}
    | dict.fromkeys(["balanced_accuracy", "roc_auc", "accuracy", "macro_f1"], _FLOAT)
    | {"calibrated": pa.bool_(), "preprocessing": _INT}
    | _texts("training_key", "manifest", "split", "predictions_table")
    | {"members": pa.list_(pa.struct(_texts("member", "features_table", "scores_table")))}
    | {"trainings": pa.list_(pa.struct({"network": _TEXT, **_FIT, "training": _TEXT}))}
    | {"tables": _TEXTS, "artifacts": _TEXTS, "run_id": _TEXT, "created": _TIME},
    artifacts="artifacts",
)
TESTED = table_spec(
    "tested",
    {"fitting": _TEXT, **_FIT, "image_id": _TEXT},
    # Format 1 stored the class number in `predicted`, and no label.
    {"predicted": _INT, "probabilities": pa.list_(pa.float32()), "label": _TEXT},
    index="image_id",
    references=(("image_id", "splits"),),
)
EVALUATIONS = table_spec(
    "evaluations",
    _texts("evaluation"),
    _texts("model", "dataset", "result", "report") | {"shown": _TEXTS, "created": _TIME},
    references=(("model", "models"),),
    if_dropped="evaluate again",
)
REMOVED_MODELS = table_spec("removed_models", {"name": _TEXT, "version": _INT}, {})
FORGOTTEN = table_spec("forgotten", _texts("image_id"), {}, index="image_id")
FORGOTTEN_SPLITS = table_spec("forgotten_splits", _texts("split"), {})
MODEL_NAMES = table_spec(
    "model_names", _texts("name"), _texts("model"), references=(("model", "models"),)
)
# Like `curves` it cannot be made again, but every job writes to it, so damaged rows must go.
RUNS = table_spec(
    "runs",
    _texts("run_id"),
    _texts("command", "arguments", "status", "error", "result", "engine", "host")
    | {"started": _TIME, "ended": _TIME},
    if_dropped="these records of jobs are lost",
)

# A function of the image id. A refusal is one too: its row has only an error and the versions.
IMAGES = table_spec(
    "images",
    _texts("image_id"),
    {"width": _INT, "height": _INT, "format": _TEXT, "bit_depth": _INT}
    | _texts(*TAGS)
    | {"signature": pa.binary(SIGNATURE_BYTES), "error": _TEXT}
    | {"decoder": _INT, "preprocessing": _INT},
    index="image_id",
    if_dropped="the images were decoded again",
)

FIXED = {spec.name: spec for spec in list(globals().values()) if isinstance(spec, TableSpec)}
