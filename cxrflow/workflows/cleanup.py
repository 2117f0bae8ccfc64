"""Compacting a store, and removing what is no longer wanted from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import find_model
from cxrflow.store.table import matching
from cxrflow.workflows.verify import referenced_artifacts

_CACHES = ("pixels", "maps_")


@dataclass(frozen=True)
class Cleaned:
    bytes_before: int
    bytes_after: int
    removed: list[str]


def compact(store: Store, purge: bool) -> Cleaned:
    """``purge`` also drops recent versions and unfinished writes, and needs the store alone."""
    before = store.size()
    if purge:
        purge_store(store)
    else:
        for name in store.table_names():
            if (table := store.stored_table(name)) is not None:
                table.tidy(now=True)
    return Cleaned(before, store.size(), [])


def purge_store(store: Store) -> None:
    for name in store.table_names():
        if (table := store.stored_table(name)) is None:
            store.drop_table(name)
        else:
            table.purge()
    for file in locations.files_under(store.root):
        if file.location.endswith(".draft") and "/leases/" not in file.location:
            locations.remove(file.location)


def remove(
    store: Store, models: Sequence[str], features: Sequence[str], pixels: bool, unused: bool
) -> Cleaned:
    """Rows that name a thing go before the thing, so an interruption leaves only unused files."""
    if not (models or features or pixels or unused):
        raise CxrflowError("Say what to remove: --model, --features, --pixels or --unused.")
    rows = [_exact_model(store, reference) for reference in models]
    sets = [_extracted(store, name) for name in features]
    before = store.size()
    for row in rows:
        _remove_model(store, row)
    store[schemas.FEATURE_SETS].delete_among("name", features)

    tables = {t for row in rows for t in row["tables"]} | {s["table_name"] for s in sets}
    artifacts = {digest for row in rows for digest in row["artifacts"]}
    trainings = {t["training"] for row in rows for t in row["trainings"]}
    derived = set(store.table_names()) - {spec.name for spec in schemas.FIXED}
    caches = {name for name in derived if name.startswith(_CACHES)}
    if unused:
        tables |= derived - caches
        artifacts |= store.artifacts.digests()
        trainings |= set(store[schemas.CURVES].read(columns=["training"])["training"].to_pylist())
        locations.remove(store.checkpoints.folder)
    if pixels:
        tables |= caches

    kept = store[schemas.MODELS].read().to_pylist()
    trainings -= {t["training"] for row in kept for t in row["trainings"]}
    tuned = store[schemas.TRAININGS].read().to_pylist()
    artifacts |= {row["weights"] for row in tuned if row["training"] in trainings}
    for spec in (schemas.TRAININGS, schemas.CURVES):
        store[spec].delete_among("training", sorted(trainings))
    tables -= {table for row in kept for table in row["tables"]}
    tables -= set(store[schemas.FEATURE_SETS].read()["table_name"].to_pylist())
    for name in tables:
        store.drop_table(name)
    for digest in artifacts - referenced_artifacts(store):
        locations.remove(store.artifacts.location(digest))
    removed = [*(row["model"] for row in rows), *features, *sorted(tables & derived)]
    return Cleaned(before, store.size(), removed)


def remove_reports(store: Store, evaluations: Sequence[dict[str, Any]]) -> None:
    for row in evaluations:
        locations.remove(f"{store.root}/{row['report']}")
    store[schemas.EVALUATIONS].delete_among(
        "evaluation", [row["evaluation"] for row in evaluations]
    )


def _exact_model(store: Store, reference: str) -> dict[str, Any]:
    row = find_model(store, reference)
    if row["model"] != reference:
        raise CxrflowError(f"Name the version to remove, such as {row['model']}.")
    return row


def _extracted(store: Store, name: str) -> dict[str, Any]:
    row = store[schemas.FEATURE_SETS].row(name=name)
    if row is None:
        raise CxrflowError(
            f"No backbone's features are stored under {name!r}; `cxrflow status` lists them. "
            "A model's features go with `--model`."
        )
    return row


def _remove_model(store: Store, row: dict[str, Any]) -> None:
    this = matching(model=row["model"])
    store[schemas.REMOVED_MODELS].insert([row])
    remove_reports(store, store[schemas.EVALUATIONS].read(this).to_pylist())
    if store[schemas.MODEL_NAMES].row(name=row["name"], model=row["model"]):
        others = store[schemas.MODELS].read(matching(name=row["name"]) & ~this).sort_by("version")
        store[schemas.MODEL_NAMES].upsert(others.to_pylist()[-1:])
        store[schemas.MODEL_NAMES].delete(this)
    store[schemas.MODELS].delete(this)
