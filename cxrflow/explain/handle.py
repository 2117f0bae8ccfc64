"""The one image that a command looks at, whether it is stored, a new file, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.engine.contract import Slot
from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.graph.outdated import outdated_among
from cxrflow.graph.stage import StagePlan, outcomes, work_batch
from cxrflow.graph.steps import Step
from cxrflow.graph.threads import single_threaded
from cxrflow.hardware import usable_cores
from cxrflow.hashing import content_hash
from cxrflow.imaging.drawing import Picture
from cxrflow.imaging.formats import MAX_FILE_BYTES
from cxrflow.imaging.refusals import OUT_OF_MEMORY
from cxrflow.imaging.resizing import resize
from cxrflow.locations import Location, absolute, is_file, read_bytes
from cxrflow.options import Execution
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.upkeep.browse import resolve_image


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

    def is_in(self, path: str) -> bool:
        try:
            return is_file(path) and content_hash(_read(path)) == self.image_id
        except OSError:
            return False

    def pixels(self, size: int) -> np.ndarray:
        """uint8 (size, size), as a network of that size sees the image."""
        step = steps.pixels(size)
        if (row := self.stored(step)) is not None:
            return step.column.of(row)[0]
        if self._original is None:
            raise self._lost(size)
        return resize(self._original, size)

    def picture(self, sizes: Sequence[int] = ()) -> Picture:
        """The best there is to show: the original, else the largest stored of these sizes."""
        if self._original is not None:
            return Picture(self._original, self._original.shape[1] / self._original.shape[0])
        facts = self.store[schemas.IMAGES].row(image_id=self.image_id)
        for size in sorted({steps.KEPT_SIZE, *sizes}, reverse=True):
            step = steps.pixels(size)
            if facts and (row := self.stored(step)) is not None:
                return Picture(step.column.of(row)[0], facts["width"] / facts["height"])
        raise self._lost(steps.KEPT_SIZE)

    @cached_property
    def is_stale(self) -> bool:
        """Whether its stored rows come from pixels that the decoder no longer gives."""
        if not outdated_among(self.store, [self.image_id]) or self._original is None:
            return False
        kept = steps.pixels()
        row = self._row(kept)
        return row is None or not np.array_equal(
            kept.column.of(row)[0], resize(self._original, steps.KEPT_SIZE)
        )

    def stored(self, step: Step) -> pa.Table | None:
        return None if self.is_stale else self._row(step)

    def _row(self, step: Step) -> pa.Table | None:
        row = self.store[step.table].find([self.image_id], step.table.schema.names)
        return None if row["image_id"].null_count else row

    def rows(self, wanted: Sequence[Step], execution: Execution) -> dict[Step, pa.Table]:
        """The image's row of each step: the stored one, else one that is computed here."""
        found: dict[Step, pa.Table] = {}
        needed, missing = set(wanted), []
        for step in reversed(steps.in_order(wanted)):
            if step in needed and (row := self.stored(step)) is not None:
                found[step] = row
            elif step in needed:
                missing.append(step)
                needed.update(step.inputs)
        if missing:
            found |= self._compute(missing[::-1], execution)
        return {step: found[step] for step in wanted}

    def _compute(self, pending: list[Step], execution: Execution) -> dict[Step, pa.Table]:
        from_file = [step for step in pending if step.load is None]
        if from_file and self._original is None:
            raise self._lost(from_file[0].column.shape[0])
        plan = StagePlan(
            self.store, execution, tuple(pending), frozenset(pending), interactive=True
        )
        with single_threaded(pending):
            stage = plan(Slot(gpu=execution.device != "cpu", cores=usable_cores()))
            rows = stage(work_batch([self.image_id], [self.file or ""], pending))
        [(_, error)] = outcomes(rows)
        if error is not None:
            raise CxrflowError(f"{error} ({self.file})")
        return {step: rows[step.name] for step in pending}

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


def stored_paths(store: Store, ids: Sequence[str]) -> dict[str, list[str]]:
    """The paths at which each image was last seen, in order; none for an unknown image."""
    if not ids:
        return {}
    files = store[schemas.FILES].read(pc.field("image_id").isin(ids), ["image_id", "path"])
    paths: dict[str, list[str]] = {}
    for row in files.sort_by("path").to_pylist():
        paths.setdefault(row["image_id"], []).append(row["path"])
    return paths
