"""The catalogue: which step tables and artifacts a store holds, and what uses each.

A feature set is a name for a table of vectors. Users' steps share one set of names with them.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas, step_tables
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn, StoredRows

# No step may hide a view, or a name that has a meaning where steps are named.
RESERVED = frozenset(
    """annotations boxes codes cohort copies curves datasets evaluations feature_sets files findings
    image_id images label labels left_out member_scores models path patients pixels predictions runs
    splits steps unmatched error traceback checksum precision""".split()  # noqa: SIM905
)


def step_table_users(store: Store) -> dict[str, set[str]]:
    """Each step table, with the models, feature sets and users' steps that it belongs to."""
    users = defaultdict(set)
    for row in store.rows(schemas.FEATURE_SETS):
        users[row["table_name"]].add(row["name"])
    for row in store.rows(schemas.MODELS):
        for table in row["tables"]:
            users[table].add(row["model"])
    for row in store.rows(schemas.STEPS):
        for used in (row, *row["inputs"]):
            users[used["table_name"]].add(row["name"])
    users |= {step_tables.errors_of(table).name: names for table, names in users.items()}
    return {name: users[name] for name in store.table_names() if name not in schemas.FIXED}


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
    known, steps = store.rows(schemas.FEATURE_SETS), {name.lower() for name in named_steps(store)}
    for row in rows:
        if row["name"].lower() in steps:
            raise _taken(row["name"])
    store[schemas.FEATURE_SETS].upsert([row for row in rows if row not in known])


def unname(store: Store, names: Sequence[str]) -> None:
    for spec in (schemas.FEATURE_SETS, schemas.STEPS):
        store[spec].delete_among("name", names)


def check_name(name: object) -> None:
    """Of a user's step or an imported feature set."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", name, re.ASCII):
        raise CxrflowError(
            f"A step or feature set is named with a letter and then letters, digits and _ . -, "
            f"not {name!r}. Rename it, or give a step its name=."
        )
    if name.lower() in RESERVED or step_tables.STEP_TABLE.fullmatch(name.lower()):
        raise CxrflowError(f"The name {name} is that of a built-in view or column. Use another.")


def named_steps(store: Store) -> dict[str, dict[str, Any]]:
    """Users' steps and imported feature sets."""
    return {row["name"]: row for row in store.rows(schemas.STEPS)}


def check_free(store: Store, name: str, imported: bool) -> None:
    """A name can be used again only by its own kind. SQL ignores case, so this does too."""
    for other, row in (extracted_sets(store) | named_steps(store)).items():
        kind = step_tables.is_imported(row["table_name"]) if "record" in row else None
        if other.lower() == name.lower() and (other, kind) != (name, imported):
            raise _taken(other)


def _taken(name: str) -> CxrflowError:
    return CxrflowError(
        f"The store has another step or feature set named {name}. Use another name, or free this "
        f"one with `cxrflow remove --features {name}`."
    )


def name_steps(store: Store, rows: Sequence[dict[str, Any]]) -> None:
    known = store.rows(schemas.STEPS)
    store[schemas.STEPS].upsert([row for row in rows if row not in known])


def claim_step_name(store: Store, row: dict[str, Any]) -> bool:
    """False if another job gave the name to another table first."""
    return bool(store[schemas.STEPS].claim(row)["table_name"] == row["table_name"])


def step_outputs(store: Store, step: str, learn: Callable[[], str]) -> str:
    """The columns of the step with this fingerprint, as JSON. They are learned only once."""
    table = store[schemas.OUTPUTS]
    return str((table.row(step=step) or table.claim({"step": step, "outputs": learn()}))["outputs"])


def outdated_steps(store: Store) -> dict[str, str]:
    """Why each step that derives from an input whose name has since moved on cannot be read."""
    steps = named_steps(store)
    now = {name: row["table_name"] for name, row in (extracted_sets(store) | steps).items()}
    return {
        name: f"The step {name} was computed from an earlier {used['name']}. Compute {name} again."
        for name, row in steps.items()
        for used in row["inputs"]
        if now.get(used["name"], used["table_name"]) != used["table_name"]
    }


def require_current(store: Store, name: str) -> None:
    if cause := outdated_steps(store).get(name):
        raise CxrflowError(cause)


def current_steps(store: Store) -> dict[str, dict[str, Any]]:
    steps = named_steps(store)
    outdated = outdated_steps(store) if steps else {}
    return {name: row for name, row in steps.items() if name not in outdated}


def named_tables(store: Store) -> dict[str, str]:
    """The table behind each feature set and each step."""
    steps = current_steps(store)
    return feature_tables(store) | {name: row["table_name"] for name, row in steps.items()}


def find_table(store: Store, name: str) -> str:
    """The table of a feature set or a step, or else the table that has this name."""
    store.require()
    require_current(store, name)
    tables, stored = named_tables(store), store.table_names()
    if (table := tables.get(name, name)) not in stored:
        known = f"Use one of {', '.join(tables)}, or run" if tables else "Run"
        raise CxrflowError(
            f"No rows are stored under {name!r}. {known} `cxrflow extract` or `cxrflow compute`."
        )
    return table


def step_listing(store: Store) -> pa.Table:
    outdated, rows = outdated_steps(store), []
    for name, row in named_steps(store).items():
        table = store.stored_table(row["table_name"])
        inputs = [used["name"] for used in row["inputs"]]
        count = table.count() if table else 0
        rows.append(row | {"inputs": inputs, "rows": count, "outdated": name in outdated})
    texts = pa.list_(pa.string())
    columns = {"name": "string", "table_name": "string", "columns": texts, "inputs": texts}
    return pa.Table.from_pylist(rows, pa.schema(columns | {"rows": "int64", "outdated": "bool"}))


def feature_tables(store: Store) -> dict[str, str]:
    """The table behind each feature set: backbones, steps and imports, then models' members."""
    tables = {name: row["table_name"] for name, row in extracted_sets(store).items()}
    tables |= {n: row["table_name"] for n, row in current_steps(store).items() if row["length"]}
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
    require_current(store, name)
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
