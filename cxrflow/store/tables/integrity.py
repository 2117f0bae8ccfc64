"""Reading all of a table to find what is damaged in it, and dropping that."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.store.tables import lance_private
from cxrflow.store.tables.checksums import CHECKSUM, altered
from cxrflow.store.tables.table import KEY_INDEX, Table, key_filters

_BATCH_BYTES = 32 << 20


@dataclass
class Damage:
    fragments: dict[int, int] = field(default_factory=dict)
    """The number of rows in each fragment that cannot be read or trusted."""
    rows: list[int] = field(default_factory=list)
    """Lance's ids of the other rows that do not match their checksums."""
    indices: list[str] = field(default_factory=list)
    unchecked: int = 0
    """Rows from before format 2, which have no checksum."""


def find_damage(table: Table, dataset: lance.LanceDataset) -> Damage:
    damage = Damage()
    for fragment in dataset.get_fragments():

        def scan(fragment: lance.LanceFragment = fragment) -> None:
            bad, unchecked = [], 0
            for rows in _batches(table, fragment):
                ids, rows = rows["_rowid"], rows.drop_columns("_rowid")
                rows.validate(full=True)
                mask, checked = altered(rows), _has_checksum(rows)
                if (mask & ~checked).any():
                    raise ValueError("Its neighbours, with no checksum, may be damaged too.")
                bad += ids.filter(mask).to_pylist()
                unchecked += int((~checked).sum())
            damage.rows += bad
            damage.unchecked += unchecked

        files = [*lance_private.data_files(fragment), *lance_private.deletion_files(fragment)]
        if _is_corrupt(scan, [f"{table.location}/{file}" for file in files]):
            damage.fragments[fragment.fragment_id] = fragment.physical_rows

    # An index is tested by using it, which needs the rows to be sound.
    for index in [] if damage.fragments or damage.rows else dataset.describe_indices():
        folders = (f"{table.location}/{folder}" for folder in lance_private.index_folders(index))
        files = [file.location for folder in folders for file in locations.files_under(folder)]
        if not files or _is_corrupt(partial(_use_index, table, dataset, index.name), files):
            damage.indices.append(index.name)
    return damage


def drop_damage(table: Table, dataset: lance.LanceDataset, damage: Damage) -> None:
    """Needs an exclusive lease. Indices are dropped with any damage, and rebuilt from the rows."""
    for index in dataset.describe_indices():
        dataset.drop_index(index.name)
    if damage.fragments:
        dropping = lance.LanceOperation.Delete([], list(damage.fragments), "damaged")
        dataset = lance.LanceDataset.commit(dataset, dropping, read_version=dataset.version)
    for start in range(0, len(damage.rows), 2_000):
        dataset.delete(f"_rowid in ({', '.join(map(str, damage.rows[start : start + 2_000]))})")
    table.tidy()


def add_checksums(table: Table, dataset: lance.LanceDataset) -> None:
    """Rewrite the rows that have no checksum, trusting them as they are now."""
    for fragment in dataset.get_fragments():
        for rows in _batches(table, fragment):
            table.upsert(table.completed(rows.filter(~_has_checksum(rows))))
    table.tidy(now=True)


def _batches(table: Table, fragment: lance.LanceFragment) -> Iterator[pa.Table]:
    size = max(1, _BATCH_BYTES // table.row_bytes())
    for batch in fragment.to_batches(batch_size=size, with_row_id=True, batch_readahead=2):
        yield pa.Table.from_batches([batch])


def _has_checksum(rows: pa.Table) -> np.ndarray:
    known = CHECKSUM.name in rows.column_names
    return np.asarray(rows[CHECKSUM.name].is_valid()) if known else np.zeros(len(rows), bool)


def _use_index(table: Table, dataset: lance.LanceDataset, name: str) -> None:
    column = table.spec.index
    if name != KEY_INDEX or column is None:
        dataset.prewarm_index(name)
        return
    keys = dataset.to_table([column])[column].combine_chunks()
    for some, where in key_filters(column, pc.unique(keys).sort()):
        if not pc.unique(dataset.to_table([column], filter=where)[column]).sort().equals(some):
            raise ValueError("The index does not find every key.")


def _is_corrupt(read: Callable[[], None], files: list[str]) -> bool:
    """Whether ``read`` fails because of what these files hold, or because one is missing.

    A failure of the disk, the network or memory says nothing about them, and is raised.
    """
    if not _fails(read):
        return False
    try:
        for file in files:
            locations.read_bytes(file)
    except FileNotFoundError:
        return True
    return _fails(read)


def _fails(read: Callable[[], None]) -> bool:
    try:
        read()
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in Lance is not an Exception.
        if lance_private.STORAGE_FAILURE.search(str(error)):
            raise
        return True
    return False
