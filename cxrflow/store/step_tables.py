"""The tables of steps, each named ``KIND_FINGERPRINT`` and keyed by image id."""

import math
import re

import pyarrow as pa

from cxrflow.store.schemas import IMAGES
from cxrflow.store.tables.spec import TableSpec, table_spec

__all__ = ["IMAGES"]

STEP_TABLE = re.compile(r"\w+_[0-9a-f]{24}")

_TEXT, _FLOATS = pa.string(), pa.list_(pa.float32())


def step_table(name: str, /, **columns: pa.DataType) -> TableSpec:
    """With a column ``precision``, the stage records that of the network passes behind each row."""
    return table_spec(
        name,
        {"image_id": _TEXT},
        columns,
        index="image_id",
        references=(("image_id", IMAGES.name),),
        if_dropped="the next job that needs them computes them again",
        of_step=True,
    )


def is_cache(name: str) -> bool:
    """Pixels and feature maps are large, and a model needs them only to compute new rows."""
    return name.startswith(("pixels", "maps_"))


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
