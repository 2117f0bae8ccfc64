"""Deleting images' rows from every table, and the record of those that were forgotten."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.store import schemas
from cxrflow.store.datasets import forgotten_ids
from cxrflow.store.directory import Store
from cxrflow.store.evaluations import drop_evaluations
from cxrflow.store.splits import mark_for_retraining
from cxrflow.store.tables.spec import TableSpec
from cxrflow.store.tables.table import Table


def rows_of(store: Store, spec: TableSpec, ids: set[str], *columns: str) -> list[dict[str, Any]]:
    rows = store[spec].read(columns=["image_id", *columns])
    return list(rows.filter(pc.is_in(rows["image_id"], pa.array(ids, pa.string()))).to_pylist())


def ids_in(store: Store, spec: TableSpec, where: pc.Expression | None = None) -> set[str]:
    return set(store[spec].read(where, ["image_id"])["image_id"].unique().to_pylist())


def forgotten(store: Store) -> set[str]:
    return set(forgotten_ids(store).to_pylist())


def mark_forgotten(store: Store, ids: list[str]) -> None:
    store[schemas.FORGOTTEN].insert([{"image_id": image} for image in ids])


def forgotten_rows(store: Store, table: Table) -> int:
    """How many of a table's rows are of forgotten images."""
    holds = "image_id" in table.spec.schema.names and table.spec != schemas.FORGOTTEN
    return len(rows_of(store, table.spec, ids)) if holds and (ids := forgotten(store)) else 0


def trained_splits(store: Store, ids: set[str]) -> set[str]:
    """The splits whose saved fit learned from one of these images."""
    rows = rows_of(store, schemas.SPLITS, ids, "split", "repeat", "fold", "part") if ids else []
    return {r["split"] for r in rows if r["part"] != "test" and r["repeat"] == r["fold"] == 0}


def drop_forgotten(store: Store) -> None:
    """Delete what is left of forgotten images, after marking the models that learned from them."""
    mark_for_retraining(store, trained_splits(store, ids := forgotten(store)))
    drop_images(store, ids)


def orphans(store: Store) -> set[str]:
    """The images that no file, dataset or model refers to."""
    wanted = ids_in(store, schemas.FILES) | ids_in(store, schemas.ENTRIES)
    if splits := [model["split"] for model in store.rows(schemas.MODELS)]:
        wanted |= ids_in(store, schemas.SPLITS, pc.field("split").isin(splits))
    return (ids_in(store, schemas.IMAGES) | ids_in(store, schemas.UNLISTED)) - wanted - {""}


def drop_images(store: Store, ids: set[str]) -> None:
    """Delete all rows of some images. What tells whose they are goes last."""
    if not ids:
        return
    drop_evaluations(store, lambda row: ids.intersection(row["shown"]))
    store[schemas.COPIES].delete_among("copy_id", sorted(ids))
    last = [schemas.SPLITS, schemas.ENTRIES, schemas.FILES, schemas.IMAGES, schemas.UNLISTED]
    first = [table.spec for table in store.tables() if table.spec not in [*last, schemas.FORGOTTEN]]
    for spec in [*first, *last]:
        if "image_id" in spec.schema.names:
            store[spec].delete_among("image_id", sorted(ids))
