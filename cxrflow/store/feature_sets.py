"""Named tables of feature vectors."""

import difflib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.arrays import Column, StoredRows
from cxrflow.store.directory import Store


def feature_tables(store: Store) -> dict[str, str]:
    """The table behind each feature set: extracted backbones, then what each member's head sees."""
    tables = {r["name"]: r["table_name"] for r in store.rows(schemas.FEATURE_SETS)}
    for model in store.rows(schemas.MODELS):
        for member in model["members"]:
            tables[f"{model['model']}/{member['member']}"] = member["features_table"]
    return tables


def feature_sets(store: Store) -> pa.Table:
    rows = []
    for name, table_name in feature_tables(store).items():
        if (table := store.stored_table(table_name)) is not None:
            length = table.spec.schema.field("vector").type.list_size
            rows.append(
                {"name": name, "table_name": table_name, "rows": table.count(), "length": length}
            )
    columns = {"name": "string", "table_name": "string", "rows": "int64", "length": "int64"}
    return pa.Table.from_pylist(rows, pa.schema(columns))


def read_features(store: Store, name: str, ids: Sequence[str]) -> np.ndarray:
    """float32 (len(ids), length), in the order of ``ids``."""
    tables = feature_tables(store)
    table = store.stored_table(tables[name]) if name in tables else None
    if table is None:
        nearest = difflib.get_close_matches(name, tables.keys() - {name}, n=5, cutoff=0)
        known = f"use one of {', '.join(nearest)}, or " if nearest else ""
        raise CxrflowError(
            f"No features are stored under {name!r}: {known}run `cxrflow extract --backbone NAME`."
        )
    length = table.spec.schema.field("vector").type.list_size
    return StoredRows(table, Column("vector", (length,)), ids).load()
