"""The layout of every table. ``schemas/tables.json`` is generated from this module."""

import math
from dataclasses import dataclass

import pyarrow as pa

from cxrflow.imaging.formats import SIGNATURE_BYTES, TAGS
from cxrflow.store.tables.checksums import CHECKSUM

FORMAT_VERSION = 2

# Without this mark, two writers that merge the same key at once both insert it.
_KEY_MARK = {b"lance-schema:unenforced-primary-key": b"true"}

_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
_TIME = pa.timestamp("us")  # UTC
_TEXTS, _FLOATS = pa.list_(_TEXT), pa.list_(pa.float32())


@dataclass(frozen=True)
class TableSpec:
    name: str
    schema: pa.Schema
    index: str | None = None
    """The column with a B-tree, for tables that grow with the number of images."""

    @classmethod
    def stored(cls, name: str, schema: pa.Schema) -> "TableSpec":
        """The spec of a table that exists: a fixed one, or else a step's, keyed by image id."""
        values = pa.schema([field for field in schema if field.name != CHECKSUM.name])
        return _FIXED_BY_NAME.get(name) or cls(name, values, "image_id")

    @property
    def of_step(self) -> bool:
        return self.name not in _FIXED_BY_NAME

    @property
    def keys(self) -> list[str]:
        return [field.name for field in self.schema if field.metadata == _KEY_MARK]


def _table(
    name: str, keys: dict[str, pa.DataType], index: str | None = None, /, **columns: pa.DataType
) -> TableSpec:
    key_fields = [pa.field(key, kind, False, _KEY_MARK) for key, kind in keys.items()]
    return TableSpec(name, pa.schema([*key_fields, *columns.items()]), index)


def _per_image(name: str, /, **columns: pa.DataType) -> TableSpec:
    return _table(name, {"image_id": _TEXT}, "image_id", **columns)


# What is on disk, and what people say about it.
FILES = _table("files", {"path": _TEXT}, "path", image_id=_TEXT, error=_TEXT, size=_INT, stamp=_INT)
DATASETS = _table("datasets", {"dataset": _TEXT}, source=_TEXT, copies_of=_TEXT)
SOURCES = _table(
    "sources", {"dataset": _TEXT, "source": _TEXT}, label_options=_TEXT, columns=_TEXTS
)
ENTRIES = _table(
    "entries",
    {"dataset": _TEXT, "path": _TEXT},
    "path",
    image_id=_TEXT,
    findings=_TEXTS,
    patient_id=_TEXT,
    part=_TEXT,
    columns=_TEXT,
)
# Files that have left `files` or `entries`, or that a dataset refused: whose they were.
UNLISTED = _table(
    "unlisted", {"dataset": _TEXT, "path": _TEXT, "image_id": _TEXT}, patient_id=_TEXT
)
UNMATCHED = _table("unmatched", {"dataset": _TEXT, "source": _TEXT, "kind": _TEXT, "name": _TEXT})
COPIES = _table("copies", {"images": _TEXT, "image_id": _TEXT, "copy_id": _TEXT})
SIDES = _table(
    "sides", {"dataset": _TEXT, "protocol": _TEXT, "repeat": _INT, "image_id": _TEXT}, side=_INT
)

# Weights, models and jobs.
BACKBONES = _table("backbones", {"backbone": _TEXT}, weights=_TEXT)
SHAPES = _table("shapes", {"features": _TEXT}, shape=pa.list_(_INT))
TRAININGS = _table("trainings", {"training": _TEXT}, weights=_TEXT)
CURVES = _table(
    "curves",
    {"training": _TEXT, "epoch": _INT},
    phase=_INT,
    rate=_FLOAT,
    loss=_FLOAT,
    accuracy=_FLOAT,
    validation_loss=_FLOAT,
    validation_accuracy=_FLOAT,
    seconds=_FLOAT,
)
FEATURE_SETS = _table("feature_sets", {"name": _TEXT}, table_name=_TEXT, weights=_TEXT, size=_INT)
SPLITS = _table(
    "splits",
    {"split": _TEXT, "repeat": _INT, "fold": _INT, "image_id": _TEXT},
    "image_id",
    part=_TEXT,
    label=_TEXT,
    group_id=_INT,
)
LEFT_OUT = _table("left_out", {"split": _TEXT, "image_id": _TEXT}, reason=_TEXT)
MODELS = _table(
    "models",
    {"model": _TEXT},
    name=_TEXT,
    version=_INT,
    dataset=_TEXT,
    recipe=_TEXT,
    classes=_TEXTS,
    balanced_accuracy=_FLOAT,
    roc_auc=_FLOAT,
    accuracy=_FLOAT,
    macro_f1=_FLOAT,
    calibrated=pa.bool_(),
    preprocessing=_INT,
    training_key=_TEXT,
    manifest=_TEXT,
    split=_TEXT,
    predictions_table=_TEXT,
    members=pa.list_(pa.struct({"member": _TEXT, "features_table": _TEXT, "scores_table": _TEXT})),
    trainings=pa.list_(
        pa.struct({"network": _TEXT, "repeat": _INT, "fold": _INT, "training": _TEXT})
    ),
    tables=_TEXTS,
    artifacts=_TEXTS,
    run_id=_TEXT,
    created=_TIME,
)
TESTED = _table(
    "tested",
    {"fitting": _TEXT, "repeat": _INT, "fold": _INT, "image_id": _TEXT},
    "image_id",
    predicted=_INT,
    probabilities=_FLOATS,
)
EVALUATIONS = _table(
    "evaluations",
    {"evaluation": _TEXT},
    model=_TEXT,
    dataset=_TEXT,
    result=_TEXT,
    report=_TEXT,
    shown=_TEXTS,
    created=_TIME,
)
REMOVED_MODELS = _table("removed_models", {"name": _TEXT, "version": _INT})
FORGOTTEN = _per_image("forgotten")
FORGOTTEN_SPLITS = _table("forgotten_splits", {"split": _TEXT})
MODEL_NAMES = _table("model_names", {"name": _TEXT}, model=_TEXT)
RUNS = _table(
    "runs",
    {"run_id": _TEXT},
    command=_TEXT,
    arguments=_TEXT,
    status=_TEXT,
    error=_TEXT,
    result=_TEXT,
    engine=_TEXT,
    host=_TEXT,
    started=_TIME,
    ended=_TIME,
)

# Functions of an image id. A refusal is one too: its row has only an error and the versions.
IMAGES = _per_image(
    "images",
    width=_INT,
    height=_INT,
    format=_TEXT,
    bit_depth=_INT,
    **dict.fromkeys(TAGS, _TEXT),
    signature=pa.binary(SIGNATURE_BYTES),
    error=_TEXT,
    decoder=_INT,
    preprocessing=_INT,
)

FIXED = tuple(value for value in list(globals().values()) if isinstance(value, TableSpec))
_FIXED_BY_NAME = {spec.name: spec for spec in FIXED}


def pixels_table(fingerprint: str, size: int) -> TableSpec:
    return _per_image(f"pixels{size}_{fingerprint}", pixels=pa.binary(size * size))


def vectors_table(fingerprint: str, length: int) -> TableSpec:
    vector = pa.list_(pa.float32(), length)
    return _per_image(f"features_{fingerprint}", vector=vector, precision=_TEXT)


def maps_table(fingerprint: str, shape: tuple[int, ...]) -> TableSpec:
    # Bytes, because DuckDB cannot open a table that has a list of float16.
    half_floats = pa.binary(2 * math.prod(shape))
    return _per_image(f"maps_{fingerprint}", map=half_floats, precision=_TEXT)


def scores_table(fingerprint: str) -> TableSpec:
    return _per_image(f"scores_{fingerprint}", scores=_FLOATS, precision=_TEXT)


def codes_table(fingerprint: str) -> TableSpec:
    return _per_image(
        f"codes_{fingerprint}",
        scores=_FLOATS,
        atom_ids=_TEXTS,
        coefficients=_FLOATS,
        precision=_TEXT,
    )


def predictions_table(fingerprint: str) -> TableSpec:
    return _per_image(
        f"predictions_{fingerprint}",
        label=_TEXT,
        confidence=pa.float32(),
        probabilities=_FLOATS,
        unfamiliar=pa.bool_(),
        precision=_TEXT,
    )
