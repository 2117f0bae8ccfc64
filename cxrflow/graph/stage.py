"""The one stage that engines run: decode a batch at most once, then compute its missing steps."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.engine.contract import Slot, Stage
from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.graph.steps import Compute, Step, Worker
from cxrflow.hardware import keep_freed_memory
from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION
from cxrflow.imaging.isolated import Decoders
from cxrflow.imaging.refusals import OUT_OF_MEMORY, RefusedImage
from cxrflow.options import Execution
from cxrflow.store import schemas
from cxrflow.store.arrays import to_column
from cxrflow.store.directory import Store

_WARM_DECODERS = 2

OUTCOMES = "outcomes"
"""The part of a stage's result that has every image of the batch, with its error if it has one."""


def outcomes(rows: Mapping[str, pa.Table]) -> list[tuple[str, str | None]]:
    return [(row["image_id"], row["error"]) for row in rows[OUTCOMES].to_pylist()]


def work_batch(ids: Sequence[str], paths: Sequence[str], pending: Sequence[Step]) -> pa.Table:
    """A stage's input: images that all lack the same steps, which are listed inputs first."""
    batch = pa.table({"image_id": pa.array(ids, "string"), "path": pa.array(paths, "string")})
    return batch.append_column("steps", pa.repeat(" ".join(s.name for s in pending), len(batch)))


class WorkerCache:
    """The decoders and networks of a workspace's latest stage, for the next one that wants them.

    Loading them takes several times as long as scoring a few images. A worker gets an empty one.
    """

    def __init__(self) -> None:
        self.decoders = Decoders()
        self._loaded: dict[tuple[Step, str, str], Compute] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerCache, ()

    def load(self, pending: Sequence[Step], worker: Worker) -> dict[Step, Compute]:
        keys = [(step, worker.device, worker.precision) for step in pending]
        loaded = self._loaded = {key: ready for key, ready in self._loaded.items() if key in keys}
        made = {key: loaded.get(key) or load(worker) for key in keys if (load := key[0].load)}
        # A GPU's memory is given back, since fine-tuning or another program may need it next.
        self._loaded = made if worker.device == "cpu" else {}
        return {key[0]: compute for key, compute in made.items()}


@dataclass(frozen=True)
class StagePlan:
    """What a worker needs to build the stage. It is all that travels to a Ray actor."""

    store: Store
    execution: Execution
    pending: tuple[Step, ...]
    kept: frozenset[Step]
    probe_path: str | None = None
    """A file that the driver can see, and that a worker must see too before it starts."""
    interactive: bool = False
    warm: WorkerCache = field(default_factory=WorkerCache)

    def __call__(self, slot: Slot) -> Stage:
        if self.probe_path is not None and not locations.is_file(self.probe_path):
            raise CxrflowError(
                f"A worker on {socket.gethostname()} cannot see {self.probe_path}. Put the images "
                "on S3, or on a file system that every node mounts at that path."
            )
        keep_freed_memory()
        decoders = self.warm.decoders
        if any(step.load is None for step in self.pending):
            decoders.warm(min(slot.cores, _WARM_DECODERS))
        uses_torch = any(step.uses_torch for step in self.pending)
        device, precision = self.execution.on(slot.gpu) if uses_torch else ("cpu", "fp32")
        worker = Worker(self.store, device, precision, self.interactive)
        loaded = self.warm.load(self.pending, worker)
        return _Stage(
            worker, {step.name: step for step in self.pending}, loaded, self.kept, decoders
        )


@dataclass(frozen=True)
class _Stage:
    worker: Worker
    steps: Mapping[str, Step]
    loaded: Mapping[Step, Compute]
    kept: frozenset[Step]
    decoders: Decoders

    @property
    def on_gpu(self) -> bool:
        return self.worker.device == "cuda"

    def __call__(self, batch: pa.Table) -> dict[str, pa.Table]:
        pending = [self.steps[name] for name in batch["steps"][0].as_py().split()]
        ids = batch["image_id"].to_pylist()
        rows: dict[Step, pa.Table] = {}
        errors: dict[str, str] = {}
        if from_file := [step for step in pending if step.load is None]:
            sizes = [step for step in from_file if step != steps.IMAGES]
            rows, errors = _decode(self.decoders, ids, batch["path"].to_pylist(), sizes)
        error = pa.array([errors.get(image) for image in ids], pa.string())
        out = {OUTCOMES: batch.select(["image_id"]).append_column("error", error)}
        if ids := [image for image in ids if image not in errors]:
            for step in pending:
                if step.load is not None:
                    rows[step] = self._compute(step, ids, rows)
        kept = [step for step in pending if step in self.kept or step == steps.IMAGES]
        return out | {step.name: rows[step] for step in kept if step in rows}

    def _compute(self, step: Step, ids: list[str], rows: dict[Step, pa.Table]) -> pa.Table:
        for source in step.inputs:
            if source not in rows:
                rows[source] = self._stored(source, ids)
        given = [rows[source] for source in step.inputs]
        arrays = [source.column.of(rows[source]) for source in step.inputs]
        columns = {
            name: to_column(value, step.table.schema.field(name).type)
            if isinstance(value, np.ndarray)
            else value
            for name, value in self.loaded[step](ids, arrays).items()
        }
        if "precision" not in step.table.schema.names:
            return pa.table({"image_id": ids, **columns})
        precision = [self.worker.precision] * len(ids) if step.is_network else _inherited(given)
        return pa.table({"image_id": ids, **columns, "precision": precision})

    def _stored(self, step: Step, ids: list[str]) -> pa.Table:
        names = [n for n in ("precision", step.column.name) if n in step.table.schema.names]
        found = self.worker.store[step.table].find(ids, names)
        if found[step.column.name].null_count:
            raise CxrflowError(f"Rows of {step.name} were removed during the job. Run it again.")
        return found


def _inherited(inputs: list[pa.Table]) -> pa.ChunkedArray:
    """The precision of the network passes behind each row."""
    precision = inputs[0]["precision"]
    for other in inputs[1:]:
        precision = pc.if_else(pc.equal(precision, other["precision"]), precision, "mixed")
    return precision


def _decode(
    decoders: Decoders, ids: list[str], paths: list[str], sizes: list[Step]
) -> tuple[dict[Step, pa.Table], dict[str, str]]:
    """The rows of each step, and the errors by id. An error that may pass gets no row."""
    from cxrflow.imaging.signature import signature

    sides = sorted({steps.KEPT_SIZE, *(step.column.shape[0] for step in sizes)})
    resized: dict[int, list[np.ndarray]] = {side: [] for side in sides}
    decoded, images, errors = [], [], {}
    for image_id, path in zip(ids, paths, strict=True):
        row: dict[str, Any] = {
            "image_id": image_id,
            "decoder": DECODER_VERSION,
            "preprocessing": PREPROCESSING_VERSION,
        }
        try:
            file = locations.read_bytes(path) if locations.is_remote(path) else Path(path)
            image = decoders.decode(file, image_id, sides)
        except OSError as error:
            errors[image_id] = f"unreadable: {error.strerror or error}"
            continue
        except MemoryError:
            errors[image_id] = f"unreadable: {OUT_OF_MEMORY}"
            continue
        except RefusedImage as error:
            errors[image_id] = str(error)
            images.append(row | {"error": errors[image_id]})
            continue
        for side in sides:
            resized[side].append(image.pixels[side])
        images.append(row | image.facts | {"signature": signature(image.pixels[steps.KEPT_SIZE])})
        decoded.append(image_id)

    rows = {steps.IMAGES: pa.Table.from_pylist(images, schemas.IMAGES.schema)}
    for step in sizes if decoded else ():
        stacked = np.stack(resized[step.column.shape[0]])
        column = to_column(stacked, step.table.schema.field("pixels").type)
        rows[step] = pa.table({"image_id": decoded, "pixels": column})
    return rows, errors
