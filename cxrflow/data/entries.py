"""Keeping what is asserted about a dataset's files up to date with its source."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import SEPARATOR, STATEMENTS, ImageSet, among, look_up, mapped
from cxrflow.data.sources.files import Source
from cxrflow.data.spelling import class_spellings
from cxrflow.locations import is_file
from cxrflow.store import datasets as stored
from cxrflow.store.directory import Store

_ASSERTED = (*STATEMENTS, "patient_id", "part")


@dataclass(frozen=True)
class Change:
    """A file whose findings, patient or given part differ from the last ingest."""

    path: str
    field: str
    before: str | None
    after: str | None


def replace_entries(
    store: Store, dataset: str, source: Source, files: ImageSet
) -> tuple[list[Change], int]:
    """Make ``files`` the source's entries. Returns the changes, and how many entries went."""
    here, ids = pc.field("dataset") == dataset, files["image_id"]
    before, others = (
        stored.read_entries(store, here & where) for where in (source.holds, ~source.holds)
    )
    # Another source's entry goes only once its file has turned up here: a file that is merely
    # missing may be on a disk that is not mounted.
    moved = among(others["image_id"], ids)
    moved[moved] = [not is_file(path) for path in others["path"].filter(moved).to_pylist()]
    rows = _respelt(files, others.select(STATEMENTS).filter(~moved)).rows

    left = _really_gone(store, source, before.filter(~among(before["path"], rows["path"])))
    leaving = pa.concat_tables([left, others.filter(moved)])
    old = look_up(before, "path", rows["path"])
    lost_patient = pc.and_(old["patient_id"].is_valid(), rows["patient_id"].is_null())
    disowned = old.filter(pc.or_(pc.not_equal(old["image_id"], ids), lost_patient))
    stored.remember(store, pa.concat_tables([leaving, disowned]), dataset)
    changed = _differences(old, rows, ("image_id", "columns", "boxes", *_ASSERTED)).any(axis=1)
    rows, old = rows.filter(changed), old.filter(changed)
    stored.write_entries(store, dataset, rows, leaving["path"].to_pylist())

    # A file that moved, perhaps to another class's folder, is compared with its old entry.
    former = look_up(left.sort_by([("path", "descending")]), "image_id", rows["image_id"])
    stayed = old["path"].is_valid()
    old = pa.table({c: pc.if_else(stayed, old[c], former[c]) for c in ("path", *_ASSERTED)})
    differs = _differences(old, rows, _ASSERTED) & np.asarray(old["path"].is_valid())[:, None]
    changes = [
        Change(rows["path"][row].as_py(), field, _shown(old[field][row]), _shown(rows[field][row]))
        for row, field in ((row, _ASSERTED[at]) for row, at in np.argwhere(differs).tolist())
    ]
    return changes, int((~among(pc.unique(left["image_id"]), ids)).sum())


def _differences(old: pa.Table, new: pa.Table, columns: tuple[str, ...]) -> np.ndarray:
    """bool (rows, columns). Null equals null."""

    def text(rows: pa.Table, name: str) -> pa.ChunkedArray:
        if name not in STATEMENTS:
            return rows[name].fill_null("")
        # No negatives at all mean something else than an empty list of them.
        return pc.binary_join(rows[name], SEPARATOR).fill_null(SEPARATOR * (name == "negative"))

    return np.column_stack([pc.not_equal(text(old, name), text(new, name)) for name in columns])


def _really_gone(store: Store, source: Source, missing: pa.Table) -> pa.Table:
    """An entry stays if its file is there, and only could not be read this time."""
    if not len(missing):
        return missing
    ids = stored.find_files(store, missing["path"], "image_id")["image_id"]
    images = stored.find_headers(store, ids, "image_id", "error")
    same = pc.and_(pc.equal(images["image_id"], missing["image_id"]), images["error"].is_null())
    there = among(missing["path"], source.listing.files["path"]) | source.hides(missing["path"])
    return missing.filter(~(np.asarray(same.fill_null(False)) & there))


def _respelt(files: ImageSet, others: pa.Table) -> ImageSet:
    """Spell each finding as the dataset's other sources do."""

    def names_in(rows: pa.Table) -> set[str]:
        return {n for c in STATEMENTS for n in pc.list_flatten(rows[c]).unique().to_pylist()}

    if not (established := names_in(others)):
        return files
    spelling = class_spellings(established | names_in(files.rows))
    preferred = {spelling[name]: name for name in established}

    def respelt(lists: pa.ListArray) -> pa.ListArray:
        offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0)))
        names = mapped(lists.flatten(), lambda name: preferred.get(spelling[name], name))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), names, mask=lists.is_null())

    return files.with_columns(**{c: respelt(files[c].combine_chunks()) for c in STATEMENTS})


def _shown(cell: pa.Scalar) -> str | None:
    value = cell.as_py()
    return "|".join(value) or None if isinstance(value, list) else value
