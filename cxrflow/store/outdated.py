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

from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.spec import TableSpec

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


def verdicts(store: Store, ids: Sequence[str] | pa.ChunkedArray) -> pa.Table:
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


def replace(store: Store, rows: Mapping[str, pa.Table], kept: TableSpec, keep_pixels: bool) -> None:
    """Commit a new decode's ``images`` and pixel rows. Unchanged pixels keep what they led to.

    Stale rows go first, then the pixels that tell of the change, and last the row that says
    outdated. So after a kill the next job finds the same work, or finds it done.
    """
    images = rows.get(schemas.IMAGES.name, schemas.IMAGES.schema.empty_table())
    fresh = rows.get(kept.name, kept.schema.empty_table())
    stored = store[kept].find(fresh["image_id"], ["pixels"])["pixels"]
    same = pc.equal(stored, fresh["pixels"]).fill_null(False)
    changed = sorted(
        {*images["image_id"].to_pylist()} - {*fresh["image_id"].filter(same).to_pylist()}
    )
    refused = images.filter(images["error"].is_valid())["image_id"].to_pylist()
    if changed:
        for name in store.step_table_names():
            # Kept pixels are replaced in one commit, since another job may be reading them.
            _drop_while_outdated(store, name, refused if name == kept.name else changed)
        _reset_copies(store, changed)
    wanted = pc.or_(stored.is_valid(), keep_pixels)
    store[kept].upsert(fresh.filter(pc.and_not(wanted, same)))
    store[schemas.IMAGES].upsert(images)


def drop_overtaken(store: Store, ids: list[str], written: Iterable[TableSpec]) -> bool:
    """Drop rows made from outdated pixels, if another job has read the file meanwhile."""
    overtaken = sorted({*ids} - {*outdated_among(store, ids)})
    for table in written:
        store[table].delete_among("image_id", overtaken)
    return bool(overtaken)


def never_decoded(store: Store) -> pa.Table:
    """A file of each image that has no row in ``images``."""
    files = store[schemas.FILES].read(pc.field("image_id").is_valid(), ["image_id", "path"])
    files = files.filter(store[schemas.IMAGES].find(files["image_id"], ["image_id"])[0].is_null())
    return (
        files.group_by("image_id").aggregate([("path", "min")]).rename_columns(files.schema.names)
    )


def before_dropping(store: Store, table: str) -> None:
    """Datasets record that their copies are known, which ends when ``copies`` loses rows."""
    if table == schemas.COPIES.name:
        datasets = store.rows(schemas.DATASETS)
        store[schemas.DATASETS].upsert([row | {"copies_of": None} for row in datasets])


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
