"""One primary-keyed Lance table that any number of jobs may write at once."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import reduce
from operator import and_
from typing import Any, TypeAlias

import lance
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.locations import files_under, remove, sync_folders
from cxrflow.store.tables import lance_private
from cxrflow.store.tables.checksums import CHECKSUM, altered, checksums
from cxrflow.store.tables.spec import TableSpec
from cxrflow.store.tables.versions import DamagedTable, create_dataset, open_dataset

KEY_INDEX = "key"

_KEYS_PER_FILTER = 2_000
_ROWS_PER_LOOKUP, _WIDE_ROWS_PER_LOOKUP = 30, 4  # A scan of so many rows beats one look-up.
_RETRIES, _RETRY_TIME = 200, timedelta(minutes=10)
_UNINDEXED_ROWS = 2_000
_SMALL_FRAGMENTS = 32
_FRAGMENT_BYTES = 64 << 20
_COMPACTION_BYTES = 16 * _FRAGMENT_BYTES
_KEY_BYTES = 64
_OLD_VERSION = timedelta(hours=1)  # Far longer than any one read or commit holds a version.
_VERSIONS_PER_CLEANUP = 64
_UNCHECKED_COLUMNS = {"image_id", "precision"}

NewRows: TypeAlias = pa.Table | Sequence[Mapping[str, Any]]


def matching(**values: object) -> pc.Expression:
    """A filter on equal values. Expressions, unlike filter strings, need no quoting."""
    equalities = [pc.field(column) == value for column, value in values.items()]
    return reduce(and_, equalities) if equalities else None


class Table:
    """Reads see the newest version, and a table that was never written reads as empty."""

    def __init__(self, spec: TableSpec, location: str, session: lance.Session) -> None:
        self.spec = spec
        self.location = location
        self._session = session

    def read(
        self, where: pc.Expression | str | None = None, columns: Sequence[str] | None = None
    ) -> pa.Table:
        """Values that a step computed are checked against their rows' checksums."""
        columns = list(columns or self.spec.schema.names)
        dataset = self._open()
        if dataset is None:
            return self.spec.schema.empty_table().select(columns)
        checked = self.spec.of_step and not _UNCHECKED_COLUMNS.issuperset(columns)
        stored = dataset.schema.names
        wanted = stored if checked else [name for name in columns if name in stored]
        with self._reporting_damage():
            rows = dataset.to_table(columns=wanted or stored[:1], filter=where)
        if checked and altered(rows).any():
            raise DamagedTable(self.location, "a row does not match its checksum")
        return (rows if set(columns) <= set(wanted) else self.completed(rows)).select(columns)

    def row(self, **values: object) -> dict[str, Any] | None:
        rows = self.read(matching(**values)).slice(0, 1).to_pylist()
        return rows[0] if rows else None

    def count(self) -> int:
        dataset = self._open()
        return 0 if dataset is None else dataset.count_rows()

    def find(self, keys: Sequence[str] | pa.ChunkedArray, columns: Sequence[str]) -> pa.Table:
        """A row for each value of the indexed column, in order; all null where there is none."""
        key = self.spec.index
        assert key is not None
        keys = keys if isinstance(keys, pa.ChunkedArray) else pa.array(keys, pa.string())
        names = list(dict.fromkeys([key, *columns]))
        found = self.read_among(pc.unique(keys).drop_null(), names)
        return found.select(list(columns)).take(pc.index_in(keys, found[key].combine_chunks()))

    def read_among(self, keys: Sequence[str] | pa.Array, columns: Sequence[str]) -> pa.Table:
        """The rows that have one of these distinct values in the indexed column."""
        key, keys = self.spec.index, pa.array(keys, pa.string())
        assert key is not None
        worth = _WIDE_ROWS_PER_LOOKUP if self._array_bytes(columns) else _ROWS_PER_LOOKUP
        if len(keys) > _KEYS_PER_FILTER and self.count() < worth * len(keys):
            rows = self.read(columns=list(dict.fromkeys([key, *columns])))
            return rows.filter(pc.is_in(rows[key], keys)).select(list(columns))
        if len(keys) == 1 and (only := keys[0].as_py()).isalnum():
            return self.read(f"{key} = '{only}'", columns)  # Quicker to pass than an expression.
        parts = [self.read(where, columns) for _, where in key_filters(key, keys)]
        return pa.concat_tables(parts or [self.spec.schema.empty_table().select(list(columns))])

    def insert(self, rows: NewRows) -> None:
        """Add the rows whose key is not there yet: the first writer of a key wins."""
        self._merge(rows, replace=False)

    def upsert(self, rows: NewRows) -> None:
        """Add rows, replacing those that have the same key."""
        self._merge(rows, replace=True)

    def claim(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Insert one row and return the row that holds its key, which may be another writer's."""
        self.insert([row])
        winner = self.row(**{key: row[key] for key in self.spec.keys})
        assert winner is not None
        return winner

    def delete(self, where: pc.Expression) -> None:
        dataset = self._open()
        with self._reporting_damage():
            if dataset is not None and dataset.count_rows(where):
                dataset.delete(where, conflict_retries=_RETRIES, retry_timeout=_RETRY_TIME)

    def delete_among(
        self, column: str, values: Sequence[str], within: pc.Expression | None = None
    ) -> None:
        for _, where in key_filters(column, pa.array(values, pa.string())):
            self.delete(where if within is None else where & within)

    def tidy(self, *, now: bool = False) -> None:
        """Compact small fragments and update the key index, ``now`` or when either is due."""
        dataset = self._open()
        if dataset is None:
            return
        # Losing a race to another writer costs nothing: the next job tidies instead.
        with contextlib.suppress(OSError, RuntimeError), self._reporting_damage():
            target = self._fragment_rows()
            small = [f for f in dataset.get_fragments() if f.physical_rows < target // 2]
            # Rewriting the same few rows adds versions, but no fragments.
            if now or len(small) >= _SMALL_FRAGMENTS or dataset.version % _VERSIONS_PER_CLEANUP < 2:
                self._index(dataset, allowed_lag=0)
                dataset.optimize.compact_files(target_rows_per_fragment=target)
                _drop_old_versions(dataset)
            else:
                self._index(dataset, allowed_lag=_UNINDEXED_ROWS)

    def purge(self) -> None:
        """Erase deleted rows, old versions and unfinished writes. Needs an exclusive lease."""
        dataset = self._open()
        if dataset is None:
            return
        with self._reporting_damage():
            for name in _indices(dataset):
                dataset.drop_index(name)  # An index holds the paths or vectors of deleted rows.
            # A few fragments at a time, so that a table larger than the free space can be purged.
            while dataset.optimize.compact_files(
                target_rows_per_fragment=self._fragment_rows(),
                materialize_deletions_threshold=0.0,
                max_source_bytes=_COMPACTION_BYTES,
            ).fragments_removed:
                dataset.cleanup_old_versions(timedelta(0), error_if_tagged_old_versions=False)
            self._index(dataset, allowed_lag=0)
        # A version keeps the text of its own operation, such as the filter of a delete.
        dataset.update_config({"cxrflow.purged": str(dataset.version)})
        self.drop_history()

    def drop_history(self) -> None:
        """Delete old versions and unfinished writes. Needs an exclusive lease, but no space."""
        dataset = self._open()
        if dataset is None:
            return
        for tag in dataset.tags.list():
            dataset.tags.delete(tag)
        with self._reporting_damage():
            dataset.cleanup_old_versions(timedelta(0), delete_unverified=True)
        # A write that was killed before its rename leaves a temporary file, which Lance ignores.
        for file in files_under(self.location):
            if lance_private.TEMPORARY_FILE.search(file.location):
                remove(file.location)
        sync_folders(self.location)

    def _index(self, dataset: lance.LanceDataset, allowed_lag: int) -> None:
        if self.spec.index and not update_index(dataset, KEY_INDEX, allowed_lag):
            dataset.create_scalar_index(self.spec.index, "BTREE", name=KEY_INDEX)

    def _fragment_rows(self) -> int:
        return _FRAGMENT_BYTES // self.row_bytes()

    def row_bytes(self) -> int:
        return 256 + self._array_bytes(self.spec.schema.names)

    def _array_bytes(self, columns: Sequence[str]) -> int:
        """What one row's pixels, vectors and the like take in these columns."""
        kinds = (self.spec.schema.field(column).type for column in columns)
        fixed = pa.FixedSizeBinaryType | pa.FixedSizeListType
        return sum(_byte_width(kind) for kind in kinds if isinstance(kind, fixed))

    def _open(self) -> lance.LanceDataset | None:
        return open_dataset(self.location, self._session)

    def _merge(self, rows: NewRows, *, replace: bool) -> None:
        if not len(rows):
            return
        schema = self.spec.schema
        if isinstance(rows, pa.Table):
            table = rows.select(schema.names).cast(schema)
        else:
            table = pa.Table.from_pylist(list(rows), schema)
        table = _first_of_each_key(table, self.spec.keys)
        table = table.append_column(CHECKSUM, pa.array(checksums(table)))
        dataset = self._with_columns(table.schema)
        merge = dataset.merge_insert(self.spec.keys).when_not_matched_insert_all()
        if replace:
            merge = merge.when_matched_update_all()
        merge = merge.use_index(self._should_use_index(dataset, len(table)))
        merge = merge.conflict_retries(_RETRIES).retry_timeout(_RETRY_TIME)
        with self._reporting_damage():
            merge.execute(table.select(dataset.schema.names))

    def _with_columns(self, schema: pa.Schema) -> lance.LanceDataset:
        """The table, created if need be, with null columns for those that an older format lacks."""
        dataset = self._open()
        if dataset is None:
            dataset = create_dataset(self.location, schema, self._session)
        while lacking := [field for field in schema if field.name not in dataset.schema.names]:
            try:
                dataset.add_columns(lacking)
            except (OSError, RuntimeError, ValueError):
                if dataset.latest_version == dataset.version:  # No other writer got in first.
                    raise
                dataset.checkout_latest()
        return dataset

    def completed(self, rows: pa.Table) -> pa.Table:
        """``rows`` with nulls for each of the table's columns that they lack."""
        present = set(rows.column_names)
        for field in self.spec.schema:
            if field.name not in present:
                rows = rows.append_column(field.name, pa.nulls(len(rows), field.type))
        return rows

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Raise DamagedTable for a file that is missing or cannot be parsed."""
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:
            if lance_private.BAD_FILE.search(str(error)):
                raise DamagedTable(self.location, error) from error
            raise

    def _should_use_index(self, dataset: lance.LanceDataset, new_rows: int) -> bool:
        """Through the index, a merge reads every column of the rows that are not indexed yet, which
        in a long job is all that it has stored. Without it, a merge reads every row's key."""
        if (index := _indices(dataset).get(KEY_INDEX)) is None:
            return False
        stored = dataset.count_rows()
        whole_rows = stored - index.num_rows_indexed + new_rows
        return whole_rows * self.row_bytes() < stored * _KEY_BYTES


def _drop_old_versions(dataset: lance.LanceDataset) -> None:
    """A version's age counts from when the next replaced it: until then, any job could open it."""
    limit = time.time() - _OLD_VERSION.total_seconds()
    versions: list[Any] = dataset.versions()
    aged = [v["version"] for v in versions if v["timestamp"].timestamp() < limit]
    if replaced := sorted(aged)[:-1]:
        dataset.cleanup_old_versions(
            timedelta(0), versions=replaced, error_if_tagged_old_versions=False
        )


def update_index(dataset: lance.LanceDataset, name: str, allowed_lag: int) -> bool:
    """Index the new rows if there are over ``allowed_lag``. False if there is no such index."""
    index = _indices(dataset).get(name)
    if index is not None and dataset.count_rows() - index.num_rows_indexed > allowed_lag:
        dataset.optimize.optimize_indices(index_names=[name])
    return index is not None


def _indices(dataset: lance.LanceDataset) -> dict[str, Any]:
    return {index.name: index for index in dataset.describe_indices()}


def _byte_width(kind: pa.FixedSizeBinaryType | pa.FixedSizeListType) -> int:
    is_list = pa.types.is_fixed_size_list(kind)
    return kind.list_size * kind.value_type.byte_width if is_list else kind.byte_width


def key_filters(column: str, keys: pa.Array) -> Iterator[tuple[pa.Array, pc.Expression]]:
    for start in range(0, len(keys), _KEYS_PER_FILTER):
        some = keys.slice(start, _KEYS_PER_FILTER)
        yield some, pc.field(column).isin(some)


def _first_of_each_key(table: pa.Table, keys: list[str]) -> pa.Table:
    """Lance would store a key twice if one batch repeated it."""
    numbered = table.select(keys).append_column("row", pa.arange(0, len(table)))
    first = numbered.group_by(keys, use_threads=False).aggregate([("row", "min")])
    return table if len(first) == len(table) else table.take(first["row_min"])
