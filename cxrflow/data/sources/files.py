"""From a source to image ids, reading only the files that changed since the store last saw them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.images import ImageSet, among, counts, look_up, mapped
from cxrflow.data.patients import well_known_patient
from cxrflow.data.sources.masks import find_masks
from cxrflow.data.sources.names import folders_of, names_of
from cxrflow.data.sources.walk import Listing, find_files
from cxrflow.errors import CxrflowError
from cxrflow.graph.job import Job
from cxrflow.hardware import usable_cores
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import HEAD_BYTES, MAX_FILE_BYTES, is_image
from cxrflow.imaging.refusals import RefusedImage, check_file_size
from cxrflow.store import datasets as stored
from cxrflow.store.directory import Store

_FILES_PER_COMMIT = 20_000
_FILES_PER_TASK = 32
_REMOTE_READERS, _FIRST_READ = 32, 4 << 20
FORGOTTEN_ERROR = "forgotten: this image was erased from the store, and is kept out of it"


@dataclass(frozen=True)
class Source:
    """A folder or file, and what a walk found there."""

    path: str
    listing: Listing
    masks: dict[str, int]
    """How many of the skipped files are masks, by the name of their folder."""

    @classmethod
    def find(cls, source: locations.Location) -> "Source":
        place = locations.absolute(source)
        if locations.is_remote(place):
            from cxrflow.data.sources.objects import find_objects

            listing = find_objects(place)
            single = listing.root != place
        else:
            listing, single = find_files(Path(place)), Path(place).is_file()
        is_mask = find_masks(listing.root, listing.files)
        masks = counts(names_of(folders_of(listing.files["path"].filter(is_mask))))
        skipped = listing.skipped + int(is_mask.sum())
        listing = replace(listing, files=listing.files.filter(~is_mask), skipped=skipped)
        path = listing.paths[0] if single and len(listing.files) else listing.root
        found = cls(path, listing, masks)
        if not len(listing.files) and not listing.unreadable:
            raise found.has_no_images()
        return found

    def has_no_images(self) -> CxrflowError:
        if self.masks:
            return CxrflowError(
                f"There are only masks in {self.path}, in {', '.join(list(self.masks)[:3])}. Give "
                "the folder of radiographs or, to take masks as images, their own folder."
            )
        return CxrflowError(
            f"There are no images in {self.path}. Give a folder that holds PNG, JPEG, TIFF, WebP, "
            "BMP or DICOM files; unpack archives first."
        )

    def hides(self, paths: pa.ChunkedArray) -> np.ndarray:
        """Where the walk could not tell if a file is there, as under a folder it cannot list."""
        places = tuple(f"{place}/" for place, _ in self.listing.unreadable)
        return np.array([f"{path}/".startswith(places) for path in paths.to_pylist()], bool)

    @property
    def holds(self) -> pc.Expression:
        """A filter on ``path`` for all that lies in this source; a range, so it uses the index."""
        path, folder = pc.field("path"), self.path.rstrip(os.sep)
        inside = (path >= folder + os.sep) & (path < folder + chr(ord(os.sep) + 1))
        return inside if self.path == self.listing.root else path == self.path


def identify(job: Job, source: Source) -> ImageSet:
    """Bring the store's files up to date for one source. Gives its image files, by path."""
    store, listing, listed = job.store, source.listing, source.listing.files
    known = stored.read_files(store, source.holds)
    before = look_up(known, "path", listed["path"])
    same_size, same_stamp = (pc.equal(before[name], listed[name]) for name in ("size", "stamp"))
    unchanged = pc.and_(same_size, same_stamp).fill_null(False)

    changed = listed.filter(pc.invert(unchanged))
    unreadable = [{"path": path, "error": f"unreadable: {why}"} for path, why in listing.unreadable]
    parts = [before.filter(unchanged), pa.Table.from_pylist(unreadable, stored.FILE_SCHEMA)]
    _record(store, known, parts[1], listed["path"][:0])
    with ThreadPoolExecutor(
        _REMOTE_READERS if locations.is_remote(source.path) else 2 * usable_cores()
    ) as threads:
        for start in range(0, len(changed), _FILES_PER_COMMIT):
            read = _read(job, changed.slice(start, _FILES_PER_COMMIT).to_pylist(), threads)
            barred = among(read["image_id"], stored.forgotten_ids(store))
            _record(store, known, read.filter(~barred), read["path"].filter(barred))
            errors = pc.if_else(barred, FORGOTTEN_ERROR, read["error"])
            parts.append(read.set_column(2, known.field("error"), errors))
    rows = pa.concat_tables([part.cast(known.schema) for part in parts])

    # A path that the walk passes over may have come in as a source of its own, and stays.
    if len(absent := known["path"].filter(~among(known["path"], rows["path"]))):
        absent = absent.filter(~source.hides(absent))
        missing = np.array([not locations.is_file(path) for path in absent.to_pylist()], bool)
        _record(store, known, rows[:0], absent.filter(missing | among(absent, listed["path"])))
    stored.tidy_files(store)
    if not len(rows):
        raise source.has_no_images()
    not_images = len(listed) + len(unreadable) - len(rows)
    return ImageSet.of(rows.sort_by("path"), listing.skipped + not_images)


def identify_paths(paths: Sequence[locations.Location]) -> ImageSet:
    """A row for each path, in order, with nothing stored."""
    rows = []
    for path in map(locations.absolute, paths):
        size = Path(path).stat().st_size if Path(path).is_file() else MAX_FILE_BYTES
        rows.append(_file_row(path, size, 0) or {"path": path, "error": "not an image"})
    return ImageSet.of(rows)


def _record(store: Store, known: pa.Table, rows: pa.Table, gone: pa.ChunkedArray) -> None:
    """A file that cannot be read just now, and so has no stamp, keeps the image that it had."""
    if not len(rows) and not len(gone):
        return
    old = look_up(known, "path", rows["path"])
    keeps = pc.and_(rows["stamp"].is_null(), old["image_id"].is_valid())
    same = pc.equal(old["image_id"], rows["image_id"]).fill_null(False)
    replaced = old.filter(pc.invert(pc.or_(keeps, same)))
    former = pa.concat_tables([replaced, look_up(known, "path", gone)])
    former = former.filter(former["image_id"].is_valid())
    former = former.append_column("patient_id", mapped(former["path"], well_known_patient))
    stored.write_files(store, rows.filter(pc.invert(keeps)), gone.to_pylist(), former)


def _read(job: Job, files: list[dict[str, Any]], threads: ThreadPoolExecutor) -> pa.Table:
    tasks = [files[i : i + _FILES_PER_TASK] for i in range(0, len(files), _FILES_PER_TASK)]
    rows = []
    with job.progress.count("Reading", len(files), "files") as advance:
        for some in threads.map(lambda task: [_file_row(**file) for file in task], tasks):
            rows += [row for row in some if row is not None]
            advance(len(some))
    return pa.Table.from_pylist(rows, stored.FILE_SCHEMA)


def _file_row(path: str, size: int, stamp: int) -> dict[str, Any] | None:
    """A file's row in ``files``, or None if it is not an image and does not claim to be."""
    row = {"path": path, "size": size, "stamp": stamp}
    try:
        # On S3 a second request costs more than reading a small file whole.
        start = locations.read_bytes(path, _FIRST_READ if locations.is_remote(path) else HEAD_BYTES)
        if not is_image(Path(path).name, start[:HEAD_BYTES]):
            return None
        check_file_size(size)
        data = start if len(start) >= size else locations.read_bytes(path)
        return row | {"image_id": content_hash(data)}
    except RefusedImage as error:
        return row | {"error": str(error)}
    except OSError as error:
        # With no stamp it is tried again next time, as the fault may lie in the disk or network.
        return {"path": path, "error": f"unreadable: {error.strerror or error}"}
