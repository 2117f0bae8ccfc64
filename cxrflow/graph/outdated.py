"""Images that an older decoder read, and replacing what a fix to it has changed.

No fingerprint holds the decoder's version, so a fix retires no model. Instead a job decodes again
the images that a fix can change, before it derives anything from them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import compress
from operator import or_

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.graph import steps
from cxrflow.graph.steps import Step
from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION
from cxrflow.store import schemas
from cxrflow.store.directory import Store

_FORMAT, _DECODER = pc.field("format"), pc.field("decoder")

# For each decoder version, the images whose pixels or tags it may read otherwise than the last.
_FIXES = {
    2: (_FORMAT == "DICOM") | ((_FORMAT == "TIFF") & (pc.field("width") <= 5)),
}
_OUTDATED = pc.field("error").is_null() & reduce(
    or_, (images & (version > _DECODER) for version, images in _FIXES.items())
)
_COLUMNS = ["image_id", "error", "decoder", "preprocessing", "format", "width"]
_IDS_PER_DELETE, _ATTEMPTS = 2_000, 20


def verdicts(store: Store, ids: Sequence[str] | pa.Array) -> pa.Table:
    """For each id: is it ``known``, with what ``error``, and is its picture ``outdated``?

    An older decoder's refusal does not count as known, so it is tried again.
    """
    rows = store[schemas.IMAGES].find(ids, _COLUMNS)
    stands = pc.or_(rows["error"].is_null(), pc.greater_equal(rows["decoder"], DECODER_VERSION))
    known = pc.and_(stands, pc.equal(rows["preprocessing"], PREPROCESSING_VERSION)).fill_null(False)
    outdated = pc.is_in(rows["image_id"], rows.filter(_OUTDATED)["image_id"].combine_chunks())
    error = pc.if_else(known, rows["error"], None)
    return pa.table({"known": known, "error": error, "outdated": pc.and_(known, outdated)})


def outdated_among(store: Store, ids: Sequence[str]) -> list[str]:
    return list(compress(ids, verdicts(store, ids)["outdated"].to_pylist()))


def served(store: Store, ids: list[str]) -> list[tuple[list[Step], list[str]]]:
    """The steps of each model and extracted feature set, with those of ``ids`` that it has."""
    from cxrflow.models.manifest import Manifest

    def held(name: str) -> list[str]:
        table = store.stored_table(name)
        return [] if table is None else table.read_among(ids, ["image_id"])[0].to_pylist()

    found = []
    for row in store.rows(schemas.MODELS):
        if row["preprocessing"] == PREPROCESSING_VERSION and (
            has := held(row["predictions_table"])
        ):
            found.append((Manifest.load(store, row["manifest"]).stored_steps(), has))
    for row in store.rows(schemas.FEATURE_SETS):
        if has := held(row["table_name"]):
            found.append(([steps.extracted(store, row)], has))
    return found


def replace_outdated(store: Store, rows: Mapping[str, pa.Table], keep_pixels: bool) -> None:
    """Commit a new decode's ``images`` and pixel rows. Unchanged pixels keep what they led to.

    Stale rows go first, then the pixels that tell of the change, and last the row that says
    outdated. So after a kill the next job finds the same work, or finds it done.
    """
    images, kept = rows[steps.IMAGES.name], steps.pixels()
    fresh = rows.get(kept.name, kept.table.schema.empty_table())
    stored = store[kept.table].find(fresh["image_id"], ["pixels"])["pixels"]
    same = pc.equal(stored, fresh["pixels"]).fill_null(False)
    changed = sorted(
        {*images["image_id"].to_pylist()} - {*fresh["image_id"].filter(same).to_pylist()}
    )
    refused = images.filter(images["error"].is_valid())["image_id"].to_pylist()
    if changed:
        fixed = {spec.name for spec in schemas.FIXED}
        for name in sorted(set(store.table_names()) - fixed):
            # Kept pixels are replaced in one commit, since another job may be reading them.
            _drop_while_outdated(store, name, refused if name == kept.name else changed)
        _reset_copies(store, changed)
    wanted = pc.or_(stored.is_valid(), keep_pixels)
    store[kept.table].upsert(fresh.filter(pc.and_not(wanted, same)))
    store[schemas.IMAGES].upsert(images)


def drop_overtaken(store: Store, ids: list[str], written: Iterable[Step]) -> bool:
    """Drop rows made from outdated pixels, if another job has read the file meanwhile."""
    overtaken = sorted({*ids} - {*outdated_among(store, ids)})
    for step in written:
        if step.load is not None:
            store[step.table].delete_among("image_id", overtaken)
    return bool(overtaken)


def _drop_while_outdated(store: Store, name: str, ids: list[str]) -> None:
    """Delete stale rows, but never the new ones of a job that replaced the same image first.

    Such a job writes them after the image's row. So a version of the table that was opened while
    the image was still outdated holds none, and the delete is bound to that version.
    """
    for start in range(0, len(ids), _IDS_PER_DELETE):
        for attempt in range(1, _ATTEMPTS + 1):
            if (version := store.dataset(name)) is None:
                return
            stale = outdated_among(store, ids[start : start + _IDS_PER_DELETE])
            where = pc.field("image_id").isin(stale)
            try:
                if stale and version.count_rows(where):
                    version.delete(where, conflict_retries=0)
                break
            except OSError:
                if attempt == _ATTEMPTS:
                    raise


def _reset_copies(store: Store, ids: list[str]) -> None:
    """Copies were found by the old signatures, so the images' datasets are searched again."""
    listed = store[schemas.ENTRIES].read(pc.field("image_id").isin(ids), ["dataset"])["dataset"]
    datasets = store[schemas.DATASETS].read()
    searched = datasets.filter(pc.is_in(datasets["dataset"], listed))["copies_of"].drop_null()
    sharing = datasets.filter(pc.is_in(datasets["copies_of"], searched)).to_pylist()
    store[schemas.DATASETS].upsert([row | {"copies_of": None} for row in sharing])
    for column in ("image_id", "copy_id"):
        store[schemas.COPIES].delete_among(column, ids)
