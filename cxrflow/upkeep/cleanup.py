"""Compacting a store, and removing what is no longer wanted from it."""

import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.models.publishing import successor
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import find_model
from cxrflow.store.schemas import TableSpec
from cxrflow.store.tables.table import matching
from cxrflow.upkeep.verify import referenced_artifacts

_CACHES = ("pixels", "maps_")


@dataclass(frozen=True)
class Cleaned:
    bytes_before: int
    bytes_after: int
    removed: list[str]


def tidy_store(store: Store) -> None:
    for table in store.tables():
        table.tidy(now=True)


def purge_store(store: Store) -> None:
    """Leave no byte of deleted rows, old versions or unfinished writes. Needs the store alone."""
    _drop_history(store)
    for table in store.tables():
        table.purge()


def making_room(store: Store, action: Callable[[], object]) -> None:
    """Do something that can be done twice. On a full disk, free what can go and try again."""
    try:
        action()
    except (OSError, RuntimeError, ValueError) as error:
        if not is_full_disk(error):
            raise
        _drop_history(store)
        action()


def is_full_disk(error: Exception) -> bool:
    """By its text, since Lance gives no error number."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def compact_alone(store: Store, purge: Callable[[Store], None]) -> None:
    """Merging files takes space. Without it, a purge still frees all that it can."""
    try:
        making_room(store, lambda: purge(store))
    except (OSError, RuntimeError, ValueError) as error:
        if not is_full_disk(error):
            raise
        _drop_history(store)


def remove(
    store: Store, models: Sequence[str], features: Sequence[str], pixels: bool, unused: bool
) -> list[str]:
    """Derived tables go first, since that needs no free space, and a job can make them again.

    An artifact goes after the rows that name it, so an interruption leaves only unused files.
    """
    if not (models or features or pixels or unused):
        raise CxrflowError("Say what to remove: --model, --features, --pixels or --unused.")
    rows = [_exact_model(store, reference) for reference in models]
    sets = [_extracted(store, name) for name in features]
    kept = [row for row in store.rows(schemas.MODELS) if row["model"] not in models]
    derived = set(store.table_names()) - {spec.name for spec in schemas.FIXED}
    caches = {name for name in derived if name.startswith(_CACHES)}
    tables = {t for row in rows for t in row["tables"]} | {s["table_name"] for s in sets}
    tables |= (derived - caches if unused else set()) | (caches if pixels else set())
    tables -= {table for row in kept for table in row["tables"]}
    tables -= {s["table_name"] for s in store.rows(schemas.FEATURE_SETS) if s not in sets}
    for name in tables:
        store.drop_table(name)

    artifacts = {digest for row in rows for digest in row["artifacts"]}
    trainings = {t["training"] for row in rows for t in row["trainings"]}
    if unused:
        locations.remove(store.checkpoints.folder)
        artifacts |= store.artifacts.digests()
        trainings |= set(store[schemas.CURVES].read(columns=["training"])["training"].to_pylist())
    trainings -= {t["training"] for row in kept for t in row["trainings"]}
    artifacts |= {r["weights"] for r in store.rows(schemas.TRAININGS) if r["training"] in trainings}

    def delete_rows() -> None:
        for row in rows:
            _remove_model(store, row)
        store[schemas.FEATURE_SETS].delete_among("name", features)
        for spec in (schemas.TRAININGS, schemas.CURVES):
            store[spec].delete_among("training", sorted(trainings))

    making_room(store, delete_rows)
    for digest in artifacts - referenced_artifacts(store):
        locations.remove(store.artifacts.location(digest))
    removed = [*(row["model"] for row in rows), *features, *sorted(tables & derived)]
    if unused and (orphans := _orphans(store)):
        making_room(store, lambda: drop_images(store, orphans))
        making_room(store, lambda: purge_store(store))
        removed.append(f"{len(orphans):,} images that no file, dataset or model refers to")
    return removed


def drop_images(store: Store, ids: set[str]) -> None:
    """Delete all rows of some images. What tells whose they are goes last."""
    if not ids:
        return
    remove_reports(store, reports_showing(store, ids))
    store[schemas.COPIES].delete_among("copy_id", sorted(ids))
    last = [schemas.SPLITS, schemas.ENTRIES, schemas.FILES, schemas.IMAGES, schemas.UNLISTED]
    first = [table.spec for table in store.tables() if table.spec not in [*last, schemas.FORGOTTEN]]
    for spec in [*first, *last]:
        if "image_id" in spec.schema.names:
            store[spec].delete_among("image_id", sorted(ids))


def reports_showing(store: Store, ids: set[str]) -> list[dict[str, Any]]:
    return [row for row in store.rows(schemas.EVALUATIONS) if ids.intersection(row["shown"])]


def remove_reports(store: Store, evaluations: Sequence[dict[str, Any]]) -> None:
    for row in evaluations:
        locations.remove(f"{store.root}/{row['report']}")
    store[schemas.EVALUATIONS].delete_among(
        "evaluation", [row["evaluation"] for row in evaluations]
    )


def _drop_history(store: Store) -> None:
    for name in store.table_names():
        if (table := store.stored_table(name)) is None:
            store.drop_table(name)
        else:
            table.drop_history()
    for file in locations.files_under(store.root):
        if file.location.endswith(".draft"):
            locations.remove(file.location)


def _orphans(store: Store) -> set[str]:
    def ids(spec: TableSpec, where: pc.Expression | None = None) -> set[str]:
        return set(store[spec].read(where, ["image_id"])["image_id"].unique().to_pylist())

    splits = pa.array([model["split"] for model in store.rows(schemas.MODELS)], pa.string())
    wanted = ids(schemas.FILES) | ids(schemas.ENTRIES)
    if len(splits):
        wanted |= ids(schemas.SPLITS, pc.field("split").isin(splits))
    return (ids(schemas.IMAGES) | ids(schemas.UNLISTED)) - wanted - {""}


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
        store[schemas.MODEL_NAMES].upsert(successor(store, row, others.to_pylist()))
        store[schemas.MODEL_NAMES].delete(this)
    store[schemas.MODELS].delete(this)
