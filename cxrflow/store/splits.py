"""Reading and writing splits: the sides that a dataset keeps, and the fits that a model keeps."""

from collections.abc import Mapping

import pyarrow as pa

from cxrflow.store import schemas
from cxrflow.store.datasets import with_keys
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching


def read_sides(store: Store, dataset: str, protocol: str) -> pa.Table:
    where = matching(dataset=dataset, protocol=protocol)
    return store[schemas.SIDES].read(where, ["repeat", "image_id", "side"])


def add_sides(store: Store, dataset: str, protocol: str, sides: pa.Table) -> None:
    """An image that already has a side in a repeat keeps it."""
    store[schemas.SIDES].insert(with_keys(sides, dataset=dataset, protocol=protocol))
    store[schemas.SIDES].tidy()


def read_split(store: Store, split: str, **equal: object) -> pa.Table:
    columns = ["repeat", "fold", "image_id", "part", "label", "group_id"]
    return store[schemas.SPLITS].read(matching(split=split, **equal), columns)


def add_split(
    store: Store, split: str, fits: Mapping[tuple[int, int], pa.Table], left_out: pa.Table | None
) -> None:
    """Store each (repeat, fold)'s image_id and part, with label and group_id where known."""
    table = store[schemas.SPLITS]
    for (repeat, fold), rows in fits.items():
        table.insert(table.completed(with_keys(rows, split=split, repeat=repeat, fold=fold)))
    table.tidy()
    if left_out is not None:
        store[schemas.LEFT_OUT].insert(with_keys(left_out, split=split))
        store[schemas.LEFT_OUT].tidy()


def left_out_reasons(store: Store, split: str) -> pa.ChunkedArray:
    return store[schemas.LEFT_OUT].read(matching(split=split), ["reason"])["reason"]


def needs_retraining(store: Store, split: str) -> bool:
    """Whether an image that the split's model saw has been forgotten."""
    return store[schemas.FORGOTTEN_SPLITS].row(split=split) is not None


def mark_for_retraining(store: Store, splits: set[str]) -> None:
    store[schemas.FORGOTTEN_SPLITS].insert([{"split": split} for split in splits])
