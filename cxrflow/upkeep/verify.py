"""Check a store for damaged rows, indices and artifacts, and for rows that point to nothing."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow.compute as pc

from cxrflow.store.catalogue import artifact_users
from cxrflow.store.directory import Store
from cxrflow.store.erasure.rows import forgotten_rows
from cxrflow.store.tables.integrity import Damage, find_damage
from cxrflow.store.tables.table import Table
from cxrflow.store.tables.versions import DamagedTable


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
            found = list(_damage_problems(name, damage))
            problems += found
            sound += [] if found else [table]
            counts += [] if damage.fragments else [dataset.count_rows()]
            unchecked += damage.unchecked

    # These checks read further tables, whose damage has been named above.
    broken = {problem.where for problem in problems}
    for check in (*(_row_problems(store, t, broken) for t in sound), _artifact_problems(store)):
        with suppress(*[DamagedTable] * bool(broken)):
            problems += list(check)
    if store.erasure.pending() is not None:
        detail = "a `forget` was cut short; the next job or upkeep command finishes it"
        problems.append(Problem("unfinished erasure", store.root, detail))
    artifacts = len(store.artifacts.digests())
    return Verdict(not problems, len(counts), sum(counts), artifacts, problems, unchecked)


def dangling(store: Store, table: Table, column: str, target: str) -> list[str]:
    """The value in each row of ``table`` that no row of ``target`` has."""
    [values] = table.read(columns=[column])
    if (other := store.stored_table(target)) is not None:
        values = values.filter(pc.invert(pc.is_in(values, other.read(columns=[column])[column])))
    return list(values.to_pylist())


def _damage_problems(table: str, damage: Damage) -> Iterator[Problem]:
    for name in damage.indices:
        yield Problem("damaged index", table, f"{name} cannot be used")
    if rows := sum(damage.fragments.values()):
        yield Problem("unreadable table", table, f"{rows:,} rows are in missing or corrupt files")
    if rows := len(damage.rows):
        yield Problem("altered rows", table, f"{rows:,} rows do not match their checksums")


def _row_problems(store: Store, table: Table, broken: set[str]) -> Iterator[Problem]:
    spec = table.spec
    keys = table.read(columns=spec.keys)
    if repeated := len(keys) - len(keys.group_by(spec.keys).aggregate([])):
        yield Problem("duplicate keys", spec.name, f"{repeated:,} rows repeat a key")
    for column, target in spec.references:
        if target not in broken and (count := len(dangling(store, table, column, target))):
            detail = f"{count:,} rows have a {column} that is not in {target}"
            yield Problem("dangling rows", spec.name, detail)
    if left := forgotten_rows(store, table):
        yield Problem("forgotten rows", spec.name, f"{left:,} rows are of forgotten images")


def _artifact_problems(store: Store) -> Iterator[Problem]:
    users = artifact_users(store)
    for digest in sorted(users.keys() | store.artifacts.digests()):
        if fault := store.artifacts.fault(digest):
            detail = f"needed by {', '.join(users.get(digest, [])) or 'no model'}"
            yield Problem(f"{fault} artifact", store.artifacts.location(digest), detail)
