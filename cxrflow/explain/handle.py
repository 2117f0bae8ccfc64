"""The one image that a command looks at, whether it is stored, a new file, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.data.sources.lookup import resolve_image, stored_paths
from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.graph.compute import Interactive
from cxrflow.graph.planning import find_pending
from cxrflow.graph.step import FileStep, Step
from cxrflow.hashing import content_hash
from cxrflow.imaging.drawing import Picture
from cxrflow.imaging.formats import MAX_FILE_BYTES
from cxrflow.imaging.refusals import OUT_OF_MEMORY
from cxrflow.imaging.resizing import resize
from cxrflow.locations import Location, absolute, is_file, read_bytes
from cxrflow.options import Execution
from cxrflow.store.directory import Store
from cxrflow.store.outdated import outdated_among


@dataclass(frozen=True)
class ImageHandle:
    """An image and what derives from it. Nothing here writes to the store."""

    store: Store
    image_id: str
    given_file: str | None = None

    @classmethod
    def find(cls, store: Store, image: Location) -> "ImageHandle":
        """The image in a file, at a stored path, or with an id that starts so."""
        store.require()
        image_id, file = resolve_image(store, str(image)), absolute(image)
        return cls(store, image_id, file if is_file(file) else None)

    @cached_property
    def file(self) -> str | None:
        """A file that still holds this image."""
        if self.given_file is not None:
            return self.given_file
        paths = stored_paths(self.store, [self.image_id]).get(self.image_id, [])
        return next((path for path in paths if self.is_in(path)), None)

    @cached_property
    def metadata(self) -> dict[str, Any] | None:
        """Its size and header tags, unless the store has never seen it or has erased it."""
        return self.store[builtin.IMAGES.table].row(image_id=self.image_id)

    def is_in(self, path: str) -> bool:
        try:
            return is_file(path) and content_hash(_read(path)) == self.image_id
        except OSError:
            return False

    def pixels(self, size: int) -> np.ndarray:
        """uint8 (size, size), as a network of that size sees the image."""
        step = builtin.pixels(size)
        if (row := self.stored(step)) is not None:
            return step.values(row)[0]
        if self._original is None:
            raise self._lost(size)
        return resize(self._original, size)

    def picture(self, sizes: Sequence[int] = ()) -> Picture:
        """The best there is to show: the original, else the largest stored of these sizes."""
        if self._original is not None:
            return Picture(self._original, self._original.shape[1] / self._original.shape[0])
        metadata = self.metadata
        for size in sorted({builtin.KEPT_SIZE, *sizes}, reverse=True):
            step = builtin.pixels(size)
            if metadata and (row := self.stored(step)) is not None:
                return Picture(step.values(row)[0], metadata["width"] / metadata["height"])
        raise self._lost(builtin.KEPT_SIZE)

    @cached_property
    def is_stale(self) -> bool:
        """Whether its stored rows come from pixels that the decoder no longer gives."""
        if not outdated_among(self.store, [self.image_id]) or self._original is None:
            return False
        kept = builtin.pixels()
        row = self._row(kept)
        return row is None or not np.array_equal(
            kept.values(row)[0], resize(self._original, builtin.KEPT_SIZE)
        )

    def stored(self, step: Step) -> pa.Table | None:
        return None if self.is_stale else self._row(step)

    def _row(self, step: Step) -> pa.Table | None:
        row = self.store[step.table].find([self.image_id], step.table.schema.names)
        return None if row["image_id"].null_count else row

    def rows(self, wanted: Sequence[Step], execution: Execution) -> dict[Step, pa.Table]:
        """The image's row of each step: the stored one, else one that is computed here."""
        found = cache(self.stored)

        def has_row(step: Step, _: np.ndarray) -> np.ndarray:
            return np.array([found(step) is not None])

        masks = find_pending(wanted, np.ones(1, bool), has_row)
        pending = tuple(step for step, mask in masks.items() if mask.any())
        sizes = [step.size for step in pending if isinstance(step, FileStep)]
        if sizes and self._original is None:
            raise self._lost(sizes[0])
        files = pa.table({"image_id": [self.image_id], "path": [self.file if sizes else ""]})
        made, errors = Interactive(self.store, execution, pending, pending)(files)
        for error in errors.values():
            raise CxrflowError(f"{error} ({self.file})")
        return {step: made[step] if step in made else found(step) for step in wanted}

    @cached_property
    def _original(self) -> np.ndarray | None:
        from cxrflow.imaging.decoding import RefusedImage, decode

        try:
            return None if self.file is None else decode(_read(self.file)).pixels
        except MemoryError:
            raise CxrflowError(f"unreadable: {OUT_OF_MEMORY} ({self.file})") from None
        except RefusedImage as refusal:
            raise RefusedImage(f"{refusal} ({self.file})") from None

    def _lost(self, size: int) -> CxrflowError:
        return CxrflowError(
            f"The file of image {self.image_id[:12]} is gone or has changed, and the store does "
            f"not hold its pixels at {size} px. Give the path of a copy of the file."
        )


def _read(path: str) -> bytes:
    """One byte past the limit is enough for the decoder to refuse a file."""
    return read_bytes(path, MAX_FILE_BYTES + 1)
