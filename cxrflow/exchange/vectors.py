"""Reading a user's vectors, with the id or path of each, from a file or from memory."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.errors import CxrflowError

_KEYS = ("image_id", "path")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True)
class Vectors:
    key: str
    """``image_id`` or ``path``."""
    names: pa.ChunkedArray
    values: np.ndarray
    """float32 (n, length), all finite."""

    def refusal(self, rows: np.ndarray, fault: str, fix: str) -> CxrflowError:
        return _refusal(self.names, rows, fault, fix)


def _refusal(names: pa.ChunkedArray, rows: np.ndarray, fault: str, fix: str) -> CxrflowError:
    """``rows`` is a mask of those with the fault."""
    first, count = int(rows.argmax()), int(rows.sum())
    more = f" Rows with this fault: {count:,}." if count > 1 else ""
    return CxrflowError(
        f"Row {first} ({names[first].as_py()}), counted from 0, {fault}.{more} "
        f"Nothing was imported. {fix}."
    )


def read_vectors(given: Any, column: str | None, length: int | None) -> Vectors:
    """``length`` is that of the set that they will join, if there is one."""
    table = _read(given) if isinstance(given, str | PathLike) else _as_table(given)
    by_lower = {name.lower(): name for name in table.column_names}
    if (key := next((key for key in _KEYS if key in by_lower), None)) is None or not len(table):
        raise CxrflowError(
            "Features need a row for each image, with a column image_id or path. These have "
            f"{len(table):,} rows, and the columns {', '.join(table.column_names[:10])}."
        )
    names, lists = table[by_lower[key]].cast(pa.string()), _vector_column(table, column)
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    length = length or max(int(np.bincount(lengths).argmax()), 1)
    if (wrong := lengths != length).any():
        fault = f"has a vector of length {lengths[wrong.argmax()]}, not {length}"
        raise _refusal(names, wrong, fault, "All vectors of a feature set have one length")
    values = np.asarray(pc.list_flatten(lists).cast(pa.float32(), safe=False)).reshape(-1, length)
    if (wrong := ~np.isfinite(values).all(axis=1)).any():
        raise _refusal(names, wrong, "holds NaN, null or infinity", "Correct it or leave it out")
    return Vectors(key, names, values)


def _read(file: locations.Location) -> pa.Table:
    from pyarrow import parquet

    place = locations.absolute(file)
    if not locations.is_file(place):
        raise CxrflowError(f"There is no file {place}. Check the path.")
    with locations.local_copy(place) as path:
        try:
            if not place.lower().endswith(".npz"):
                return parquet.read_table(path)
            with np.load(path, allow_pickle=False) as arrays:
                return _as_table(dict(arrays))
        except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise CxrflowError(
                f"{place} cannot be read ({error}). Give a Parquet file, or one from "
                'np.savez("features.npz", path=np.array(paths, dtype=str), vector=vectors).'
            ) from error


def _as_table(given: Any) -> pa.Table:
    try:
        if not isinstance(given, Mapping):
            return pa.table(given)
        return pa.table({name: _as_column(values) for name, values in given.items()})
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise CxrflowError(
            f"These features are not a table ({error}). Give a file, an Arrow table, a data frame, "
            'or {"path": paths, "vector": array}, with as many paths or ids as vectors.'
        ) from error


def _as_column(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(values, "ndim", 1) != 2:
        return pa.array([str(v) if isinstance(v, PathLike) else v for v in values])
    array = np.asarray(values.detach().cpu().float() if hasattr(values, "detach") else values)
    return pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), array.shape[1])


def _vector_column(table: pa.Table, column: str | None) -> pa.ChunkedArray:
    def is_vectors(kind: pa.DataType) -> bool:
        numbers = pa.types.is_floating, pa.types.is_integer
        return isinstance(kind, _LISTS) and any(test(kind.value_type) for test in numbers)

    found = [field.name for field in table.schema if is_vectors(field.type)]
    chosen = column or (found[0] if len(found) == 1 else "vector")
    if chosen not in found:
        fix = f"Give --column one of {', '.join(found)}" if found else "Put each vector in one cell"
        raise CxrflowError(f"These features have no column {chosen} of lists of numbers. {fix}.")
    return table[chosen]
