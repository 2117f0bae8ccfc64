"""Check a store for repeated keys, missing or altered artifacts and rows that point to nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec
from cxrflow.store.table import Table

# A column, and the one that must hold each of its values. Jobs commit the second table first.
_REFERENCES = (
    (schemas.MODEL_NAMES, "model", schemas.MODELS, "model"),
    (schemas.EVALUATIONS, "model", schemas.MODELS, "model"),
    (schemas.ENTRIES, "image_id", schemas.IMAGES, "image_id"),
    (schemas.ENTRIES, "dataset", schemas.DATASETS, "dataset"),
    (schemas.SOURCES, "dataset", schemas.DATASETS, "dataset"),
    (schemas.SIDES, "image_id", schemas.IMAGES, "image_id"),
    (schemas.TESTED, "image_id", schemas.SPLITS, "image_id"),
)
_ARTIFACT_COLUMNS = (
    (schemas.BACKBONES, "weights"),
    (schemas.TRAININGS, "weights"),
    (schemas.FEATURE_SETS, "weights"),
    (schemas.MODELS, "artifacts"),
)


@dataclass(frozen=True)
class Problem:
    kind: str
    where: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    ok: bool
    tables: int
    rows: int
    artifacts: int
    problems: list[Problem]


def verify(store: Store) -> Verdict:
    """Reads alone, in the reverse of the order in which jobs commit, so it is sound beside them."""
    store.require()
    problems: list[Problem] = []
    counts = []
    for name in store.table_names():
        try:
            if (table := store.stored_table(name)) is not None:
                counts.append(table.count())
                problems += _table_problems(store, table)
        except (OSError, ValueError) as error:
            problems.append(Problem("unreadable table", name, str(error)))
    if not any(problem.kind == "unreadable table" for problem in problems):
        for spec, column, target, key in _REFERENCES:
            problems += _dangling(store, store[spec], column, target, key)
        problems += _artifact_problems(store)
    return Verdict(not problems, len(counts), sum(counts), len(store.artifacts.digests()), problems)


def referenced_artifacts(store: Store) -> set[str]:
    digests: set[str] = set()
    for spec, column in _ARTIFACT_COLUMNS:
        values = store[spec].read(columns=[column])[column]
        digests |= set(
            (pc.list_flatten(values) if pa.types.is_list(values.type) else values).to_pylist()
        )
    return digests


def _table_problems(store: Store, table: Table) -> Iterator[Problem]:
    spec = table.spec
    keys = table.read(columns=spec.keys)
    if repeated := len(keys) - len(keys.group_by(spec.keys).aggregate([])):
        yield Problem("duplicate keys", spec.name, f"{repeated:,} rows repeat a key")
    if spec not in schemas.FIXED:
        yield from _dangling(store, table, "image_id", schemas.IMAGES, "image_id")
    if "image_id" in spec.schema.names and spec != schemas.FORGOTTEN:
        forgotten = store[schemas.FORGOTTEN].read()["image_id"]
        ids = table.read(columns=["image_id"])["image_id"] if len(forgotten) else forgotten
        if left := pc.sum(pc.is_in(ids, forgotten)).as_py():
            detail = f"{left:,} rows are of forgotten images; repeat `cxrflow forget`"
            yield Problem("forgotten rows", spec.name, detail)


def _dangling(
    store: Store, table: Table, column: str, target: TableSpec, key: str
) -> Iterator[Problem]:
    values = table.read(columns=[column])[column]
    missing = pc.invert(pc.is_in(values, store[target].read(columns=[key])[key]))
    if count := pc.sum(missing).as_py():
        detail = f"{count:,} rows have a {column} that is not in {target.name}"
        yield Problem("dangling rows", table.spec.name, detail)


def _artifact_problems(store: Store) -> Iterator[Problem]:
    for digest in sorted(referenced_artifacts(store) | store.artifacts.digests()):
        try:
            store.artifacts.read(digest)
        except CxrflowError:
            fault = "altered" if digest in store.artifacts.digests() else "missing"
            yield Problem(
                f"{fault} artifact", store.artifacts.location(digest), "restore it from a backup"
            )
