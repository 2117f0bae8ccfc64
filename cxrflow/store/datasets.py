"""Reading and writing files, image headers and datasets. Keywords select rows by equal values."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching

FILE_SCHEMA = schemas.FILES.schema


def read_files(store: Store, where: pc.Expression | None = None) -> pa.Table:
    return store[schemas.FILES].read(where)


def find_files(store: Store, paths: Sequence[str] | pa.ChunkedArray, *columns: str) -> pa.Table:
    return store[schemas.FILES].find(paths, columns)


def write_files(store: Store, rows: pa.Table, gone: Sequence[str], former: pa.Table) -> None:
    """Store ``rows`` and delete the paths that are ``gone``, remembering the ``former`` images."""
    remember(store, former)
    store[schemas.FILES].upsert(rows)
    store[schemas.FILES].delete_among("path", gone)


def tidy_files(store: Store) -> None:
    store[schemas.FILES].tidy()


def read_headers(store: Store, *columns: str, **equal: str) -> pa.Table:
    return store[schemas.IMAGES].read(matching(**equal), columns)


def find_headers(store: Store, ids: Sequence[str] | pa.Array, *columns: str) -> pa.Table:
    """A row for each id, all null for an image that no job has tried to decode."""
    return store[schemas.IMAGES].find(ids, columns)


def forgotten_ids(store: Store) -> pa.ChunkedArray:
    return store[schemas.FORGOTTEN].read()["image_id"]


def dataset_sources(store: Store) -> dict[str, str]:
    """Each dataset's first source, by its name."""
    return {row["dataset"]: row["source"] for row in store[schemas.DATASETS].read().to_pylist()}


def claim_dataset(store: Store, dataset: str, source: str) -> bool:
    """Register the name. False if another source registered it first."""
    return store[schemas.DATASETS].claim({"dataset": dataset, "source": source})["source"] == source


def label_options(store: Store, dataset: str, source: str) -> dict[str, Any]:
    """Those of the source's last ingest."""
    row = store[schemas.SOURCES].row(dataset=dataset, source=source)
    return dict(json.loads(row["label_options"])) if row else {}


def save_source(
    store: Store,
    dataset: str,
    source: str,
    options: Mapping[str, Any],
    columns: Sequence[str],
    unmatched: Mapping[str, pa.Array],
) -> None:
    """Keep a source's label options, its table's other columns, and what did not match, by kind."""
    key, table = {"dataset": dataset, "source": source}, store[schemas.UNMATCHED]
    row = {**key, "label_options": json.dumps(options), "columns": columns}
    store[schemas.SOURCES].upsert([row])
    table.delete(matching(**key))
    kinds = [with_keys(pa.table({"name": unmatched[k]}), kind=k, **key) for k in unmatched]
    table.insert(pa.concat_tables(kinds))
    table.tidy()


def read_entries(store: Store, where: pc.Expression | None, *columns: str) -> pa.Table:
    return store[schemas.ENTRIES].read(where, columns)


def write_entries(store: Store, dataset: str, rows: pa.Table, gone: Sequence[str]) -> None:
    table = store[schemas.ENTRIES]
    table.upsert(with_keys(rows, dataset=dataset))
    table.delete_among("path", gone, within=matching(dataset=dataset))
    table.tidy()


def remember(store: Store, files: pa.Table, dataset: str = "") -> None:
    """Keep the path, image_id and patient_id of files that are no longer listed, for ``forget``."""
    known = files.filter(pc.or_(files["image_id"].is_valid(), files["patient_id"].is_valid()))
    if len(known):
        ids = known["image_id"].fill_null("")
        rows = known.select(["path", "patient_id"]).append_column("image_id", ids)
        store[schemas.UNLISTED].upsert(with_keys(rows, dataset=dataset))
        store[schemas.UNLISTED].tidy()


def cached_copies(store: Store, dataset: str, key: str, search: Callable[[], pa.Table]) -> pa.Table:
    """Pairs of image_id and copy_id, searched for again only when the images' ``key`` changes."""
    row, table = store[schemas.DATASETS].row(dataset=dataset), store[schemas.COPIES]
    assert row is not None
    if row["copies_of"] == key:
        return table.read(matching(images=key), ["image_id", "copy_id"])
    pairs = search()
    table.insert(with_keys(pairs, images=key))
    store[schemas.DATASETS].upsert([row | {"copies_of": key}])
    table.tidy()
    return pairs


def with_keys(rows: pa.Table, **keys: object) -> pa.Table:
    for name, value in keys.items():
        rows = rows.append_column(name, pa.repeat(value, len(rows)))
    return rows
