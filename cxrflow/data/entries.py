"""Keeping what is said about a dataset's files up to date with its source."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.labels.labelling import Labelling
from cxrflow.data.sources.files import ImageFiles, Source
from cxrflow.data.spelling import class_spellings
from cxrflow.locations import is_file
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching
from cxrflow.upkeep.owners import remember

_ASSERTED = ("findings", "patient_id", "part")


@dataclass(frozen=True)
class Change:
    """A file whose findings, patient or given part differ from the last ingest."""

    path: str
    field: str
    before: str | None
    after: str | None


def remembered_options(store: Store, dataset: str, source: str) -> dict[str, str]:
    """The label options of the source's last ingest: a plain repeat must not drop its table."""
    row = store[schemas.SOURCES].row(dataset=dataset, source=source)
    return dict(json.loads(row["label_options"])) if row else {}


def entry_rows(dataset: str, labelling: Labelling, files: ImageFiles) -> list[dict[str, Any]]:
    """A row for each file that has not been refused."""
    return [
        {
            "dataset": dataset,
            "path": entry.path,
            "image_id": file["image_id"],
            "findings": list(entry.findings),
            "patient_id": entry.patient_id,
            "part": entry.part,
            "columns": json.dumps(entry.columns) if entry.columns else None,
        }
        for entry, file in zip(labelling.entries, files.rows.to_pylist(), strict=True)
        if file["error"] is None
    ]


def of_other_sources(store: Store, dataset: str, source: Source) -> list[dict[str, Any]]:
    return store[schemas.ENTRIES].read(matching(dataset=dataset) & ~source.holds).to_pylist()


def save_source(
    store: Store,
    dataset: str,
    source: Source,
    options: Mapping[str, str],
    labelling: Labelling,
    forgotten: set[str],
) -> None:
    key = {"dataset": dataset, "source": source.path}
    rowless = [path for path in labelling.files_without_row if path not in forgotten]
    columns = next((list(entry.columns) for entry in labelling.entries if entry.columns), [])
    store[schemas.SOURCES].upsert(
        [key | {"label_options": json.dumps(options), "columns": columns}]
    )
    unmatched = store[schemas.UNMATCHED]
    unmatched.delete(matching(**key))
    unmatched.insert(
        [key | {"kind": "row without file", "name": name} for name in labelling.rows_without_file]
        + [key | {"kind": "file without row", "name": name} for name in rowless]
    )
    unmatched.tidy()

    # A refused file has no entry, but its path is stored, and `forget` must know whose it is.
    files = store[schemas.FILES].read(source.holds, ["path", "image_id"])
    unread = store[schemas.IMAGES].find(files["image_id"], ["width"])["width"].is_null()
    refused = {file["path"]: file for file in files.filter(unread).to_pylist()}
    owned = [entry for entry in labelling.entries if entry.path in refused and entry.patient_id]
    remember(store, [key | refused[e.path] | {"patient_id": e.patient_id} for e in owned])


def replace_entries(
    store: Store, dataset: str, source: Source, rows: list[dict[str, Any]]
) -> tuple[list[Change], int]:
    """Make ``rows`` the source's entries. Returns the changes, and how many entries went."""
    table, here = store[schemas.ENTRIES], matching(dataset=dataset)
    before = {row["path"]: row for row in table.read(here & source.holds).to_pylist()}
    others = of_other_sources(store, dataset, source)

    # Another source's entry goes only once its file has turned up here: a file that is merely
    # missing may be on a disk that is not mounted.
    ids = {row["image_id"] for row in rows}
    moved = {o["path"] for o in others if o["image_id"] in ids and not is_file(o["path"])}
    _adopt_spellings(rows, {f for o in others if o["path"] not in moved for f in o["findings"]})

    missing = [before[path] for path in before.keys() - {row["path"] for row in rows}]
    leaving = _really_gone(store, source, missing) + [o for o in others if o["path"] in moved]
    gone = sorted(entry["path"] for entry in leaving)
    disowned = [
        old
        for row in rows
        if (old := before.get(row["path"])) is not None
        and (old["image_id"] != row["image_id"] or (old["patient_id"] and not row["patient_id"]))
    ]
    remember(store, leaving + disowned)
    table.upsert([row for row in rows if row != before.get(row["path"])])
    table.delete_among("path", gone, within=here)
    table.tidy()

    # A file that moved, perhaps to another class's folder, is compared with its old entry.
    left = {before[path]["image_id"]: before[path] for path in gone if path in before}
    changes = [
        Change(row["path"], field, _shown(old[field]), _shown(row[field]))
        for row in rows
        if (old := before.get(row["path"]) or left.get(row["image_id"])) is not None
        for field in _ASSERTED
        if old[field] != row[field]
    ]
    return changes, sum(image_id not in ids for image_id in left)


def patients_in_other_datasets(store: Store, dataset: str, patients: set[str]) -> dict[str, int]:
    """How many of these patient ids each other dataset has too. They may be different people."""
    others = store[schemas.ENTRIES].read(~matching(dataset=dataset), ["dataset", "patient_id"])
    shared = others.filter(pc.is_in(others["patient_id"], pa.array(patients, pa.string())))
    counts = shared.group_by("dataset").aggregate([("patient_id", "count_distinct")]).to_pydict()
    return dict(zip(counts["dataset"], counts["patient_id_count_distinct"], strict=True))


def _really_gone(
    store: Store, source: Source, missing: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """An entry stays if its file is there, and only could not be read this time."""
    if not missing:
        return []
    listed = set(source.listing.paths)
    files = store[schemas.FILES].find([entry["path"] for entry in missing], ["image_id"])
    images = store[schemas.IMAGES].find(files["image_id"], ["image_id", "error"]).to_pylist()
    return [
        entry
        for entry, image in zip(missing, images, strict=True)
        if image != {"image_id": entry["image_id"], "error": None}
        or not (entry["path"] in listed or source.is_unreadable(entry["path"]))
    ]


def _adopt_spellings(rows: list[dict[str, Any]], established: set[str]) -> None:
    """Spell each class as the dataset's other sources do."""
    spelling = class_spellings(established | {name for row in rows for name in row["findings"]})
    preferred = {spelling[name]: name for name in established}
    for row in rows:
        row["findings"] = [preferred.get(spelling[name], name) for name in row["findings"]]


def _shown(value: list[str] | str | None) -> str | None:
    return "|".join(value) or None if isinstance(value, list) else value
