"""From a source to image ids, reading only the files that changed since the store last saw them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.sources.walk import Listing, find_files
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import Work
from cxrflow.graph.job import Job
from cxrflow.hardware import usable_cores
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import HEAD_BYTES, is_image
from cxrflow.imaging.refusals import RefusedImage, check_file_size
from cxrflow.store.directory import Store
from cxrflow.store.schemas import FILES, FORGOTTEN
from cxrflow.upkeep.owners import remember

_FILES_PER_COMMIT = 20_000
_FILES_PER_TASK = 32
_REMOTE_READERS, _FIRST_READ = 32, 4 << 20
FORGOTTEN_ERROR = "forgotten: this image was erased from the store, and is kept out of it"
_COLUMNS = ["path", "image_id", "error"]


@dataclass(frozen=True)
class Source:
    """A folder or file, and what a walk found there."""

    path: str
    listing: Listing

    @classmethod
    def find(cls, source: locations.Location) -> "Source":
        place = locations.absolute(source)
        if locations.is_remote(place):
            from cxrflow.data.sources.objects import find_objects

            listing = find_objects(place)
            single = listing.root != place
        else:
            listing, single = find_files(Path(place)), Path(place).is_file()
        found = cls(listing.paths[0] if single and listing.paths else listing.root, listing)
        if not listing.paths and not listing.unreadable:
            raise found.has_no_images()
        return found

    def has_no_images(self) -> CxrflowError:
        return CxrflowError(
            f"There are no images in {self.path}. Give a folder that holds PNG, JPEG, TIFF, WebP, "
            "BMP or DICOM files; unpack archives first."
        )

    def is_unreadable(self, path: str) -> bool:
        """Whether the walk could not tell if a file is there, as under a folder it cannot list."""
        return any(f"{path}/".startswith(f"{place}/") for place, _ in self.listing.unreadable)

    @property
    def holds(self) -> pc.Expression:
        """A filter on ``path`` for all that lies in this source; a range, so it uses the index."""
        path, folder = pc.field("path"), self.path.rstrip(os.sep)
        inside = (path >= folder + os.sep) & (path < folder + chr(ord(os.sep) + 1))
        return inside if self.path == self.listing.root else path == self.path


@dataclass(frozen=True)
class ImageFiles:
    rows: pa.Table
    """path, image_id and error for each image file, by path."""
    skipped: int

    @classmethod
    def of_rows(cls, rows: list[dict[str, Any]]) -> "ImageFiles":
        return cls(pa.Table.from_pylist(rows, FILES.schema).select(_COLUMNS), 0)

    def by_id(self) -> dict[str, str]:
        """A path for each distinct image that is not known to be refused."""
        good = self.rows.filter(self.rows["error"].is_null())
        return dict(zip(good["image_id"].to_pylist(), good["path"].to_pylist(), strict=True))

    def refused(self) -> list[dict[str, str]]:
        return self.rows.filter(self.rows["error"].is_valid()).select(["path", "error"]).to_pylist()

    def after(self, work: Work) -> "ImageFiles":
        """The same files, with the decoder's refusals among the errors."""
        refused = pc.index_in(self.rows["image_id"], pa.array(list(work.refused), pa.string()))
        causes = pa.array(list(work.refused.values()), pa.string()).take(refused)
        errors = pc.coalesce(self.rows["error"], causes)
        return ImageFiles(self.rows.set_column(2, "error", errors), self.skipped)


def identify(job: Job, source: Source) -> ImageFiles:
    """Bring the ``files`` table up to date for one source."""
    listing, table = source.listing, job.store[FILES]
    paths = pa.array(listing.paths, pa.string())
    stored = table.read(source.holds)
    before = stored.take(pc.index_in(paths, stored["path"].combine_chunks()))
    unchanged = pc.and_(
        pc.equal(before["size"], pa.array(listing.sizes, pa.int64())),
        pc.equal(before["stamp"], pa.array(listing.stamps, pa.int64())),
    ).fill_null(False)

    changed = pc.indices_nonzero(pc.invert(unchanged)).to_pylist()
    unreadable = [{"path": path, "error": f"unreadable: {why}"} for path, why in listing.unreadable]
    parts = [before.filter(unchanged), pa.Table.from_pylist(unreadable, FILES.schema)]
    _record(job.store, parts[1], stored)
    with ThreadPoolExecutor(
        _REMOTE_READERS if locations.is_remote(source.path) else 2 * usable_cores()
    ) as threads:
        for start in range(0, len(changed), _FILES_PER_COMMIT):
            chosen = changed[start : start + _FILES_PER_COMMIT]
            read = _read(job, listing, chosen, threads)
            barred = (
                job.store[FORGOTTEN].find(read["image_id"], ["image_id"])["image_id"].is_valid()
            )
            _record(job.store, read.filter(pc.invert(barred)), stored)
            _drop(job.store, read["path"].filter(barred).to_pylist(), stored)
            parts.append(
                read.set_column(2, "error", pc.if_else(barred, FORGOTTEN_ERROR, read["error"]))
            )
    rows = pa.concat_tables([part.select(_COLUMNS) for part in parts])

    # A path that the walk passes over may have come in as a source of its own, and stays.
    absent = stored["path"].filter(pc.invert(pc.is_in(stored["path"], rows["path"]))).to_pylist()
    listed = set(listing.paths) if absent else set()
    absent = [path for path in absent if not source.is_unreadable(path)]
    _drop(job.store, [p for p in absent if p in listed or not locations.is_file(p)], stored)
    table.tidy()
    if not len(rows):
        raise source.has_no_images()
    not_images = len(paths) + len(unreadable) - len(rows)
    return ImageFiles(rows.sort_by("path"), listing.skipped + not_images)


def _record(store: Store, rows: pa.Table, stored: pa.Table) -> None:
    """A file that cannot be read just now, and so has no stamp, keeps the image that it had."""
    if not len(rows):
        return
    old = stored.take(pc.index_in(rows["path"], stored["path"].combine_chunks()))
    keeps = pc.and_(rows["stamp"].is_null(), old["image_id"].is_valid())
    same = pc.equal(old["image_id"], rows["image_id"]).fill_null(False)
    replaced = pc.and_not(old["image_id"].is_valid(), pc.or_(keeps, same))
    remember(store, old.filter(replaced).to_pylist())
    store[FILES].upsert(rows.filter(pc.invert(keeps)))


def _drop(store: Store, paths: list[str], stored: pa.Table) -> None:
    if paths:
        remember(store, stored.filter(pc.field("path").isin(paths)).to_pylist())
        store[FILES].delete_among("path", paths)


def _read(job: Job, listing: Listing, chosen: list[int], threads: ThreadPoolExecutor) -> pa.Table:
    def read_some(indices: Sequence[int]) -> list[dict[str, Any] | None]:
        return [file_row(listing.paths[i], listing.sizes[i], listing.stamps[i]) for i in indices]

    tasks = [chosen[i : i + _FILES_PER_TASK] for i in range(0, len(chosen), _FILES_PER_TASK)]
    rows = []
    with job.progress.count("Reading", len(chosen), "files") as advance:
        for some in threads.map(read_some, tasks):
            rows += [row for row in some if row is not None]
            advance(len(some))
    return pa.Table.from_pylist(rows, FILES.schema)


def file_row(path: str, size: int, stamp: int) -> dict[str, Any] | None:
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
