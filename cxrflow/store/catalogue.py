"""The catalogue: which step tables and artifacts a store holds, and what uses each.

A feature set is a name for a step's table of vectors.
"""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn, StoredRows


def step_table_users(store: Store) -> dict[str, set[str]]:
    """Each step table, with the models and extracted feature sets that it belongs to."""
    users = defaultdict(set)
    for row in store.rows(schemas.FEATURE_SETS):
        users[row["table_name"]].add(row["name"])
    for row in store.rows(schemas.MODELS):
        for table in row["tables"]:
            users[table].add(row["model"])
    return {name: users[name] for name in store.step_table_names()}


def artifact_users(store: Store) -> dict[str, list[str]]:
    """Each artifact that a row names, with the models that need it."""
    users: dict[str, list[str]] = {}
    for spec in schemas.FIXED.values():
        for row in store.rows(spec) if spec.artifacts else ():
            named = row[str(spec.artifacts)]
            for digest in named if isinstance(named, list) else [named]:
                users.setdefault(digest, []).extend([row["model"]] if "model" in row else [])
    return users


def extracted_sets(store: Store) -> dict[str, dict[str, Any]]:
    """The table_name, weights and size of each backbone's features."""
    return {row["name"]: row for row in store.rows(schemas.FEATURE_SETS)}


def name_extracted(store: Store, rows: Sequence[dict[str, Any]]) -> None:
    known = store.rows(schemas.FEATURE_SETS)
    store[schemas.FEATURE_SETS].upsert([row for row in rows if row not in known])


def unname_extracted(store: Store, names: Sequence[str]) -> None:
    store[schemas.FEATURE_SETS].delete_among("name", names)


def feature_tables(store: Store) -> dict[str, str]:
    """The table behind each feature set: extracted backbones, then what each member's head sees."""
    tables = {name: row["table_name"] for name, row in extracted_sets(store).items()}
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
    return StoredRows(table, ArrayColumn("vector", (length,)), ids).load()
