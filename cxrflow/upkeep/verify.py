"""Check a store for damaged rows, indices and artifacts, and for rows that point to nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec
from cxrflow.store.tables.integrity import Damage, find_damage
from cxrflow.store.tables.table import Table
from cxrflow.store.tables.versions import DamagedTable

# A column, and the one that must hold each of its values. Jobs commit the second table first.
REFERENCES = (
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
    unchecked: int
    """Rows from before format 2. They have no checksum until a repair adds it."""
    repaired: list[Problem] = field(default_factory=list)


def verify(store: Store) -> Verdict:
    """Reads alone, in the reverse of the order in which jobs commit, so it is sound beside them."""
    store.require()
    store.clear_cache()
    problems: list[Problem] = []
    sound, counts, unchecked = [], [], 0
    for name in store.table_names():
        try:
            table, dataset = store.stored_table(name), store.dataset(name)
        except DamagedTable as error:
            problems.append(Problem("unreadable table", name, error.cause))
            continue
        if table is not None and dataset is not None:
            damage = find_damage(table, dataset)
            found = damage_problems(name, damage)
            problems += found
            sound += [] if found else [table]
            counts += [] if damage.fragments else [dataset.count_rows()]
            unchecked += damage.unchecked

    broken = {problem.where for problem in problems}
    references = [(t.spec, "image_id", schemas.IMAGES, "image_id") for t in sound if t.spec.of_step]
    for spec, column, target, key in (*references, *REFERENCES):
        if broken.isdisjoint([spec.name, target.name]) and (
            count := len(dangling(store, spec, column, target, key))
        ):
            detail = f"{count:,} rows have a {column} that is not in {target.name}"
            problems.append(Problem("dangling rows", spec.name, detail))
    if schemas.FORGOTTEN.name not in broken:
        problems += (problem for table in sound for problem in _key_problems(store, table))
    if broken.isdisjoint(spec.name for spec, _ in _ARTIFACT_COLUMNS):
        problems += artifact_problems(store)
    if store.erasure.pending() is not None:
        detail = "a `forget` was cut short; the next job or upkeep command finishes it"
        problems.append(Problem("unfinished erasure", store.root, detail))
    artifacts = len(store.artifacts.digests())
    return Verdict(not problems, len(counts), sum(counts), artifacts, problems, unchecked)


def damage_problems(table: str, damage: Damage) -> list[Problem]:
    found = [Problem("damaged index", table, f"{name} cannot be used") for name in damage.indices]
    if damage.fragments:
        detail = f"{sum(damage.fragments.values()):,} rows are in missing or corrupt files"
        found.append(Problem("unreadable table", table, detail))
    if damage.rows:
        detail = f"{len(damage.rows):,} rows do not match their checksums"
        found.append(Problem("altered rows", table, detail))
    return found


def referenced_artifacts(store: Store) -> set[str]:
    digests: set[str] = set()
    for spec, column in _ARTIFACT_COLUMNS:
        values = store[spec].read(columns=[column])[column]
        digests |= set(
            (pc.list_flatten(values) if pa.types.is_list(values.type) else values).to_pylist()
        )
    return digests


def dangling(store: Store, spec: TableSpec, column: str, target: TableSpec, key: str) -> list[str]:
    """The value in each row of ``spec`` that no row of ``target`` has."""
    values = store[spec].read(columns=[column])[column]
    known = pc.is_in(values, store[target].read(columns=[key])[key])
    return list(values.filter(pc.invert(known)).to_pylist())


def artifact_problems(store: Store) -> Iterator[Problem]:
    for digest in sorted(referenced_artifacts(store) | store.artifacts.digests()):
        if fault := store.artifacts.fault(digest):
            models = [m["model"] for m in store.rows(schemas.MODELS) if digest in m["artifacts"]]
            detail = f"needed by {', '.join(models)}" if models else "needed by no model"
            yield Problem(f"{fault} artifact", store.artifacts.location(digest), detail)


def _key_problems(store: Store, table: Table) -> Iterator[Problem]:
    spec = table.spec
    keys = table.read(columns=spec.keys)
    if repeated := len(keys) - len(keys.group_by(spec.keys).aggregate([])):
        yield Problem("duplicate keys", spec.name, f"{repeated:,} rows repeat a key")
    if "image_id" in spec.schema.names and spec != schemas.FORGOTTEN:
        forgotten = store[schemas.FORGOTTEN].read()["image_id"]
        ids = table.read(columns=["image_id"])["image_id"] if len(forgotten) else forgotten
        if left := pc.sum(pc.is_in(ids, forgotten)).as_py():
            yield Problem("forgotten rows", spec.name, f"{left:,} rows are of forgotten images")
