"""Arrays in and out of Arrow columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.tables.table import Table

Ids: TypeAlias = Sequence[str] | pa.Array | pa.ChunkedArray


def to_column(array: Any, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """One row for each item of ``array``. A NumPy item becomes raw bytes or a list."""
    if isinstance(array, pa.Array | pa.ChunkedArray):
        return array.cast(kind)
    if not isinstance(array, np.ndarray) or array.ndim == 1:
        return pa.array(array, kind)
    array = np.ascontiguousarray(array)
    if pa.types.is_fixed_size_binary(kind):
        return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(array)])
    values = pa.array(array.astype(kind.value_type.to_pandas_dtype(), copy=False).ravel())
    return pa.FixedSizeListArray.from_arrays(values, array.shape[1]).cast(kind)


def to_array(column: pa.ChunkedArray, shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    """The inverse of ``to_column``: (rows, *shape). It may be a read-only view."""
    whole = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not len(whole):
        return np.empty((0, *shape), dtype)
    if pa.types.is_fixed_size_binary(whole.type):
        width = whole.type.byte_width
        data = whole.buffers()[1].slice(whole.offset * width, len(whole) * width)
        return np.frombuffer(data, dtype).reshape(len(whole), *shape)
    return whole.flatten().to_numpy().reshape(len(whole), *shape)


@dataclass(frozen=True)
class ArrayColumn:
    """Where a per-image table keeps its array, and what one row of it is."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    def of(self, rows: pa.Table) -> np.ndarray:
        if not self.shape:
            return np.asarray(rows[self.name])
        return to_array(rows[self.name], self.shape, self.dtype)


class StoredRows:
    """The arrays of some images, read from a table only as they are indexed."""

    _READ_BYTES = 32 << 20

    def __init__(self, table: Table, column: ArrayColumn, ids: Ids) -> None:
        self._table, self._column = table, column
        self._ids = pa.chunked_array([ids], pa.string()) if isinstance(ids, Sequence) else ids
        self.shape = (len(ids), *column.shape)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        ids = self._ids.take(rows)
        out = np.empty((len(ids), *self._column.shape), self._column.dtype)
        step = min(2_000, max(1, self._READ_BYTES // max(1, out[:1].nbytes)))
        for start in range(0, len(ids), step):
            some = ids.slice(start, step)
            found = self._table.find(some, ["image_id", self._column.name])
            if found["image_id"].null_count:
                missing = some[found["image_id"].is_null().index(True).as_py()]
                raise CxrflowError(
                    f"No row is stored for image {missing} in {self._table.spec.name}. "
                    "Extract or score its file first."
                )
            if out.dtype.kind != "f" and found[self._column.name].null_count:
                raise CxrflowError(f"The column {self._column.name} is null for some images.")
            out[start : start + step] = self._column.of(found)
        return out

    def load(self) -> np.ndarray:
        return self[np.arange(self.shape[0])]
