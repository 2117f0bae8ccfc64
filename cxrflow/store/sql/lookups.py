"""Queries that only look images up by id, answered from the key index with no SQL engine.

Planning and running even the plainest statement in DuckDB takes several times as long as the
look-up itself. Whatever is not exactly such a query is left to DuckDB.
"""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import in_saved_fit, parts_among
from cxrflow.store.sql.unions import UnionView, union_view
from cxrflow.store.tables.table import Table

_VALUE = r"(?:\?|'[^']*')"
_CONDITION = rf"(\w+)(?:\s*=\s*({_VALUE})|\s+in\s*\(\s*({_VALUE}(?:\s*,\s*{_VALUE})*)\s*\))"
_LOOKUP = re.compile(
    rf"\s*(?:select\s+(?:\*|(?P<columns>\w+(?:\s*,\s*\w+)*))\s+)?from\s+(?P<name>\w+)\s+"
    rf"where\s+(?P<where>{_CONDITION}(?:\s+and\s+{_CONDITION})*)\s*;?\s*",
    re.IGNORECASE | re.ASCII,
)


def look_up(store: Store, sql: str, parameters: Sequence[object]) -> pa.Table | None:
    """The rows of `select COLUMNS from NAME where image_id in (...) [and model = ...]`, or None."""
    found = _LOOKUP.fullmatch(sql)
    if found is None or (allowed := _conditions(found["where"], parameters)) is None:
        return None
    view, ids = union_view(store, found["name"]), allowed.pop("image_id", None)
    if view is None or ids is None or not allowed.keys() <= set(view.constants):
        return None
    offered = [*view.constants, *view.columns]
    columns = re.findall(r"\w+", found["columns"]) if found["columns"] else offered
    if len(set(columns) & set(offered)) < len(columns):
        return None
    parts = [
        _read(store, table, view, constants, columns, list(ids))
        for constants, name in view.tables
        if all(constants[column] in texts for column, texts in allowed.items())
        if (table := store.stored_table(name)) is not None
    ]
    return pa.concat_tables(parts) if parts else None


def _conditions(where: str, parameters: Sequence[object]) -> dict[str, set[str]] | None:
    """The texts that each column may equal, unless a parameter is missing, spare or not text."""
    allowed: dict[str, set[str]] = {}
    waiting = list(parameters)[::-1]
    for column, one, several in re.findall(_CONDITION, where, _LOOKUP.flags):
        texts = set()
        for value in re.findall(_VALUE, one or several):
            text = value[1:-1] if value != "?" else waiting.pop() if waiting else None
            if not isinstance(text, str):
                return None
            texts.add(text)
        allowed[column] = allowed.get(column, texts) & texts
    return None if waiting else allowed


def _read(
    store: Store,
    table: Table,
    view: UnionView,
    constants: Mapping[str, str],
    columns: list[str],
    ids: list[str],
) -> pa.Table:
    stored = filter(None, map(view.columns.get, columns))
    rows = table.read_among(ids, list(dict.fromkeys(["image_id", *stored])))

    def values(column: str) -> pa.Array | pa.ChunkedArray:
        if column in view.constants:
            return pa.repeat(constants[column], len(rows))
        if (name := view.columns[column]) is not None:
            return rows[name]
        known = store[schemas.SPLITS].read_among(ids, schemas.SPLITS.schema.names)
        return parts_among(known.filter(in_saved_fit(constants["split"])), rows["image_id"])

    return pa.table([values(column) for column in columns], columns)
