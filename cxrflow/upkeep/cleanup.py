"""Compacting a store, and removing what is no longer wanted from it."""

import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.models.publishing import successor
from cxrflow.store import catalogue, models, weights
from cxrflow.store.directory import Store
from cxrflow.store.erasure.rows import drop_forgotten, drop_images, orphans
from cxrflow.store.step_tables import is_cache, is_imported


@dataclass(frozen=True)
class Cleaned:
    bytes_before: int
    bytes_after: int
    removed: list[str]


def compact(store: Store, purge: bool) -> None:
    """Merging files takes space. Without it, a purge still frees all that it can."""
    if not purge:
        for table in store.tables():
            table.tidy(now=True)
    elif not _fits(lambda: purge_store(store)):
        _drop_history(store)


def purge_store(store: Store) -> None:
    """Leave no byte of deleted or forgotten rows, old versions or unfinished writes."""
    _drop_history(store)
    drop_forgotten(store)
    for table in store.tables():
        table.purge()


def making_room(store: Store, action: Callable[[], object]) -> None:
    """Do something that can be done twice. On a full disk, free what can go and try again."""
    if not _fits(action):
        _drop_history(store)
        action()


def remove(
    store: Store, versions: Sequence[str], features: Sequence[str], pixels: bool, unused: bool
) -> list[str]:
    """Step tables go first, since that needs no free space, and a job can make them again.

    An artifact goes after the rows that name it, so an interruption leaves only unused files.
    """
    if not (versions or features or pixels or unused):
        raise CxrflowError("Say what to remove: --model, --features, --step, --pixels or --unused.")
    for version in versions:
        if (exact := models.find_row(store, version)["model"]) != version:
            raise CxrflowError(f"Name the version to remove, such as {exact}.")
    named, used = (
        catalogue.extracted_sets(store) | catalogue.named_steps(store),
        catalogue.step_table_users(store),
    )
    for name in features:
        if name not in named:
            raise CxrflowError(
                f"No backbone's features are stored under {name!r}, and no step or import; "
                "`cxrflow status` lists them. A model's features go with `--model`."
            )
        table = named[name]["table_name"]
        if is_imported(table) and (others := used.get(table, set()) - {*versions, *features}):
            raise CxrflowError(
                f"{', '.join(sorted(others))} would get no new vectors without {name}. "
                "Remove them with it."
            )
    tables = [
        name
        for name, users in used.items()
        if (users <= {*versions, *features} if users else pixels if is_cache(name) else unused)
    ]
    for name in tables:
        store.drop_table(name)
    artifacts = set(catalogue.artifact_users(store))
    if unused:
        locations.remove(store.checkpoints.folder)
        artifacts |= store.artifacts.digests()

    def delete_rows() -> None:
        for version in versions:
            models.remove_row(store, version, successor(store, version))
        catalogue.unname(store, features)
        weights.drop_trainings(store, None if unused else [])

    making_room(store, delete_rows)
    for digest in artifacts - catalogue.artifact_users(store).keys():
        locations.remove(store.artifacts.location(digest))
    removed = [*versions, *features, *tables]
    if unused and (images := orphans(store)):
        making_room(store, lambda: drop_images(store, images))
        making_room(store, lambda: purge_store(store))
        removed.append(f"{len(images):,} images that no file, dataset or model refers to")
    return removed


def _fits(action: Callable[[], object]) -> bool:
    """False if the disk was too full for it, which Lance tells only in its error's text."""
    try:
        action()
    except (OSError, RuntimeError, ValueError) as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return False
        raise
    return True


def _drop_history(store: Store) -> None:
    for name in store.table_names():
        if (table := store.stored_table(name)) is None:
            store.drop_table(name)
        else:
            table.drop_history()
    for file in locations.files_under(store.root):
        if file.location.endswith(".draft"):
            locations.remove(file.location)
