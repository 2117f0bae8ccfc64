"""A checksum for each row. Lance keeps none, and reads a zeroed page as numbers.

It is a function of the row's values, so it holds through compaction. A null counts for nothing,
so it also holds when a table gains a column. Stored checksums depend on every line here.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest as _hash

CHECKSUM = pa.field("checksum", pa.uint64())


def checksums(rows: pa.Table) -> np.ndarray:
    """uint64 (rows,)."""
    parts = [_of_fields(batch.schema.names, batch.columns) for batch in rows.to_batches()]
    return np.concatenate([np.empty(0, np.uint64), *parts])


def altered(rows: pa.Table) -> np.ndarray:
    """A mask of the whole rows that do not match their checksum.

    A row from before format 2 has none, and then only a vector of zeros shows damage.
    """
    names, verdict = rows.column_names, pa.nulls(len(rows), pa.bool_())
    if CHECKSUM.name in names:
        computed = checksums(rows.drop_columns(CHECKSUM.name))
        verdict = pc.not_equal(rows[CHECKSUM.name], pa.array(computed))
    if verdict.null_count and "vector" in names:
        vectors = np.asarray(pc.list_flatten(rows["vector"])).reshape(len(rows), -1)
        verdict = pc.coalesce(verdict, pa.array(~vectors.any(axis=1)))
    return np.asarray(verdict.fill_null(False))


def _of_fields(names: list[str], columns: list[pa.Array]) -> np.ndarray:
    total = np.zeros(len(columns[0]), np.uint64)
    for name, column in zip(names, columns, strict=True):
        if column.null_count < len(column):
            total += _avalanche(_of_values(column) * np.uint64(_hash(name.encode()) | 1))
    return total


def _of_values(values: pa.Array) -> np.ndarray:
    kind, count = values.type, len(values)
    if values.null_count:
        hashes = np.zeros(count, np.uint64)
        hashes[np.asarray(values.is_valid())] = _of_values(values.drop_null())
        return hashes
    if not count:
        return np.empty(0, np.uint64)
    if pa.types.is_struct(kind):
        return _of_fields(kind.names, values.flatten()) + np.uint64(1)
    if pa.types.is_boolean(kind):
        return _of_values(values.cast(pa.uint8()))
    if pa.types.is_primitive(kind):
        bits = _bytes(values, count).view(f"<u{kind.byte_width}")[:, 0]
        return _avalanche(bits.astype(np.uint64)) + np.uint64(1)
    if pa.types.is_fixed_size_binary(kind):
        return np.fromiter(map(_hash, _bytes(values, count)), np.uint64, count)
    if not pa.types.is_nested(kind):
        return np.fromiter(map(_hash, values.cast(pa.large_binary()).to_numpy(False)), np.uint64)
    items = values.flatten()
    if pa.types.is_fixed_size_list(kind) and pa.types.is_floating(kind.value_type):
        return np.fromiter(map(_hash, _bytes(items.fill_null(0), count)), np.uint64, count)
    lengths = np.asarray(values.value_lengths(), np.int64)
    ends = lengths.cumsum()
    places = np.arange(len(items)) - np.repeat(ends - lengths, lengths)
    sums = np.append(
        np.uint64(0), _avalanche(_of_values(items) + places.astype(np.uint64)).cumsum()
    )
    return sums[ends] - sums[ends - lengths] + lengths.astype(np.uint64) + np.uint64(1)


def _bytes(values: pa.Array, rows: int) -> np.ndarray:
    width = values.type.byte_width
    data = np.frombuffer(values.buffers()[1], np.uint8, len(values) * width, values.offset * width)
    return data.reshape(rows, -1)


def _avalanche(words: np.ndarray) -> np.ndarray:
    """A bijective bit mixer that maps 0 to 0."""
    words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
