"""From what a user's step returns to Arrow columns, and back for the steps that take it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.tables.arrays import ArrayColumn, to_column

_RESERVED = ("image_id", "error", "traceback", "checksum", "precision")
_SCALARS = {
    "bool": pa.types.is_boolean,
    "int64": pa.types.is_integer,
    "float64": pa.types.is_floating,
    "string": lambda kind: pa.types.is_string(kind) or pa.types.is_large_string(kind),
}
_NUMBERS = {"int64", "float64"}


class WrongOutput(CxrflowError):
    """A step returned what cannot be stored."""


@dataclass(frozen=True)
class Outputs:
    """A step's columns, as its first results showed them."""

    columns: tuple[ArrayColumn, ...]
    bare: bool
    """It returns its one column, and not a dict."""

    @classmethod
    def of(cls, step: str, result: Any, count: int) -> "Outputs":
        columns = []
        for name, values in _by_name(step, result, count).items():
            if isinstance(values, pa.Array):
                columns.append(ArrayColumn(name, (), _scalar_type(name, values.type)))
            elif values.ndim == 2:
                floats = values.dtype.kind == "f" or name == "vector"
                columns.append(
                    ArrayColumn(name, values.shape[1:], "float32" if floats else "int64")
                )
            else:
                columns.append(ArrayColumn(name, values.shape[1:], values.dtype.name))
        return cls(tuple(columns), not _is_dict(result))

    def types(self) -> dict[str, pa.DataType]:
        return {column.name: _arrow_type(column) for column in self.columns}

    def column(self, name: str) -> ArrayColumn | None:
        return next((column for column in self.columns if column.name == name), None)

    def to_arrow(self, step: str, result: Any, count: int) -> pa.Table:
        given, names = _by_name(step, result, count), list(self.types())
        if given.keys() != set(names):
            raise WrongOutput(f"It returned {', '.join(given)}, but before {', '.join(names)}.")
        return pa.table([_stored(column, given[column.name]) for column in self.columns], names)

    def from_arrow(self, rows: pa.Table) -> Any:
        """As the step returned it, in arrays that the receiver may change."""
        arrays = {c.name: np.array(c.of(rows)) for c in self.columns}
        return next(iter(arrays.values())) if self.bare else arrays


def _is_dict(result: Any) -> bool:
    return isinstance(result, Mapping) or (
        hasattr(result, "to_dict") and hasattr(result, "columns")
    )


def _by_name(step: str, result: Any, count: int) -> dict[str, np.ndarray | pa.Array]:
    """Scalars in Arrow, where None and NaN are null, and larger items in NumPy."""
    if not _is_dict(result):
        values = _items("Its result", result, count)
        if isinstance(values, pa.Array):
            return {step: values}
        is_picture = values.dtype == np.uint8 and values.shape[1:] == (values.shape[1],) * 2
        return {"vector" if values.ndim == 2 else "pixels" if is_picture else step: values}
    names = list(result.keys())
    lower = {str(name).lower() for name in names}
    plain = all(isinstance(name, str) and name.isidentifier() and name[0] != "_" for name in names)
    if not names or not plain or len(lower) < len(names) or lower.intersection(_RESERVED):
        raise WrongOutput(
            f"It returned the columns {names}. Give one or more, each named with a letter and then "
            f"letters, digits or _, and none {', '.join(_RESERVED)}."
        )
    return {name: _items(f"The column {name}", result[name], count) for name in names}


def _items(what: str, values: Any, count: int) -> np.ndarray | pa.Array:
    if hasattr(values, "detach"):  # NumPy has no bfloat16.
        values = values.detach().cpu()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    try:
        array = np.asarray(values)
    except ValueError:
        raise WrongOutput(f"{what} must have one shape for all images. Resize or pad it.") from None
    if array.shape[:1] != (count,) or not array.size:
        found = f"has the shape {array.shape}" if array.ndim else f"is one {type(values).__name__}"
        raise WrongOutput(
            f"{what} {found}, for a batch of {count}. A step takes a batch of images, and returns "
            "an item for each, or a dict of such columns."
        )
    if array.ndim > 1:
        if array.dtype.kind not in "biuf":
            raise WrongOutput(f"{what} has vectors or arrays of {array.dtype}, not of numbers.")
        return array
    if array.dtype.kind in "biuf":
        return pa.array(array.astype(float) if array.dtype.kind == "f" else array, from_pandas=True)
    try:
        return pa.array(list(values), from_pandas=True)
    except pa.ArrowException as error:
        raise WrongOutput(f"{what} must be all numbers or all text ({error}).") from None


def _scalar_type(name: str, kind: pa.DataType) -> str:
    for dtype, fits in _SCALARS.items():
        if fits(kind):
            return dtype
    found = "only None" if pa.types.is_null(kind) else kind
    raise WrongOutput(
        f"The column {name} holds {found}, not numbers, text, vectors or arrays. "
        "For several columns, return one dict with an array or a list under each name."
    )


def _arrow_type(column: ArrayColumn) -> pa.DataType:
    if len(column.shape) > 1:
        return pa.binary(math.prod(column.shape) * np.dtype(column.dtype).itemsize)
    item = pa.type_for_alias(column.dtype)
    return pa.list_(item, column.shape[0]) if column.shape else item


def _stored(column: ArrayColumn, values: np.ndarray | pa.Array) -> pa.Array:
    """Cast only where no value changes, apart from the rounding of floats."""
    name, kind = column.name, _arrow_type(column)
    shape = () if isinstance(values, pa.Array) else values.shape[1:]
    if shape != column.shape:
        raise WrongOutput(f"An item of {name} has the shape {shape}, but before {column.shape}.")
    if isinstance(values, pa.Array):
        found = (
            column.dtype if values.null_count == len(values) else _scalar_type(name, values.type)
        )
        if found != column.dtype and {found, column.dtype} != _NUMBERS:
            raise WrongOutput(f"The column {name} holds {found}, but before {column.dtype}.")
        return values.cast(kind)
    rounds = np.dtype(column.dtype).kind == "f"
    if not np.can_cast(values.dtype, column.dtype, "same_kind" if rounds else "safe"):
        raise WrongOutput(f"The column {name} holds {values.dtype}, but before {column.dtype}.")
    values = values.astype(column.dtype)  # A copy, since the step may use its buffer again.
    if name == "vector" and not np.isfinite(values).all():
        raise WrongOutput("The vector holds NaN or infinity.")
    return to_column(values, kind)
