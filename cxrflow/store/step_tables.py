"""The tables of steps, each named ``KIND_FINGERPRINT`` and keyed by image id."""

import math
import re

import pyarrow as pa

from cxrflow.store.schemas import IMAGES
from cxrflow.store.tables.spec import TableSpec, table_spec

__all__ = ["IMAGES"]

STEP_TABLE = re.compile(r"\w+_[0-9a-f]{24}")

_TEXT, _FLOATS = pa.string(), pa.list_(pa.float32())
_COMPUTED = "the next job that needs them computes them again"


def step_table(name: str, /, **columns: pa.DataType) -> TableSpec:
    """With a column ``precision``, the stage records that of the network passes behind each row."""
    return table_spec(
        name,
        {"image_id": _TEXT},
        columns,
        index="image_id",
        references=(("image_id", IMAGES.name),),
        if_dropped="import them again" if is_imported(name) else _COMPUTED,
        of_step=True,
    )


def is_cache(name: str) -> bool:
    """Pixels and feature maps are large, and a model needs them only to compute new rows."""
    return name.startswith(("pixels", "maps_"))


def is_imported(name: str) -> bool:
    return name.startswith("imported_")


def is_users(name: str) -> bool:
    """Whether a user's step or import made the table."""
    return name.startswith("step_") or is_imported(name)


PATHS = step_table("paths", path=_TEXT)


def of_user(fingerprint: str, /, **columns: pa.DataType) -> TableSpec:
    return step_table(f"step_{fingerprint}", **columns)


def errors_of(table: str) -> TableSpec:
    """Apart from a step's rows, so that an image that failed is still pending."""
    return step_table(f"errors_{table}", error=_TEXT, traceback=_TEXT)


def imported(key: str, /, **columns: pa.DataType) -> TableSpec:
    return step_table(f"imported_{key}", **columns)


def originals(fingerprint: str) -> TableSpec:
    return step_table(f"pixels_{fingerprint}", pixels=pa.large_binary(), height=pa.int64())


def pixels(fingerprint: str, size: int) -> TableSpec:
    return step_table(f"pixels{size}_{fingerprint}", pixels=pa.binary(size * size))


def vectors(fingerprint: str, length: int) -> TableSpec:
    vector = pa.list_(pa.float32(), length)
    return step_table(f"features_{fingerprint}", vector=vector, precision=_TEXT)


def maps(fingerprint: str, shape: tuple[int, ...]) -> TableSpec:
    # Bytes, because DuckDB cannot open a table that has a list of float16.
    return step_table(f"maps_{fingerprint}", map=pa.binary(2 * math.prod(shape)), precision=_TEXT)


def scores(fingerprint: str) -> TableSpec:
    return step_table(f"scores_{fingerprint}", scores=_FLOATS, precision=_TEXT)


def codes(fingerprint: str) -> TableSpec:
    columns = {"scores": _FLOATS, "atom_ids": pa.list_(_TEXT), "coefficients": _FLOATS}
    return step_table(f"codes_{fingerprint}", **columns, precision=_TEXT)


def predictions(fingerprint: str) -> TableSpec:
    columns = {"label": _TEXT, "confidence": pa.float32(), "probabilities": _FLOATS}
    return step_table(
        f"predictions_{fingerprint}", **columns, unfamiliar=pa.bool_(), precision=_TEXT
    )
