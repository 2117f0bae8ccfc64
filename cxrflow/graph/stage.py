"""The one stage that engines run: decode a batch at most once, then compute its pending steps."""

import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.engine.contract import Slot, Stage
from cxrflow.errors import CxrflowError
from cxrflow.graph.builtin import IMAGES, PATHS, VERSIONS
from cxrflow.graph.step import Compute, FileStep, Step, Worker
from cxrflow.hardware import keep_freed_memory
from cxrflow.imaging.isolated import Decoders
from cxrflow.imaging.refusals import OUT_OF_MEMORY, RefusedImage
from cxrflow.options import Execution
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import to_column

_WARM_DECODERS = 2

OUTCOMES = "outcomes"
"""The part of a stage's result that has every image of the batch, with its error if it has one."""


def errors_in(rows: Mapping[str, pa.Table]) -> dict[str, str]:
    return {row["image_id"]: row["error"] for row in rows[OUTCOMES].drop_null().to_pylist()}


@contextmanager
def single_threaded(steps: Sequence[Step]) -> Iterator[None]:
    """Limit BLAS and torch to one thread, since each core runs its own batch.

    Splitting one small batch over cores is slower, and would make the last bits of a result
    depend on the machine's size.
    """
    from threadpoolctl import threadpool_limits

    with ExitStack() as limits:
        if any(step.uses_torch for step in steps):
            from cxrflow.nets.devices import torch_threads

            limits.enter_context(torch_threads(1))
        limits.enter_context(threadpool_limits(1, user_api="blas"))
        yield


class WorkerCache:
    """The decoders and networks of a workspace's latest stage, for the next one that wants them.

    Loading them takes several times as long as scoring a few images. A worker gets an empty one.
    """

    def __init__(self) -> None:
        self.decoders = Decoders()
        self._loaded: dict[tuple[Step, str, str], Compute] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerCache, ()

    def load(self, steps: Sequence[Step], worker: Worker) -> dict[Step, Compute]:
        keys = [(step, worker.device, worker.precision) for step in steps]
        loaded = self._loaded = {key: ready for key, ready in self._loaded.items() if key in keys}
        made = {key: loaded.get(key) or key[0].load(worker) for key in keys}
        # A GPU's memory is given back, since fine-tuning or another program may need it next.
        self._loaded = made if worker.device == "cpu" else {}
        return {key[0]: compute for key, compute in made.items()}


@dataclass(frozen=True)
class StagePlan:
    """What a worker needs to build the stage. It is all that travels to a Ray actor."""

    store: Store
    execution: Execution
    steps: tuple[Step, ...]
    kept: frozenset[Step]
    probe_path: str | None = None
    """A file that the driver can see, and that a worker must see too before it starts."""
    interactive: bool = False
    cache: WorkerCache = field(default_factory=WorkerCache)

    def __call__(self, slot: Slot) -> Stage:
        if self.probe_path is not None and not locations.is_file(self.probe_path):
            raise CxrflowError(
                f"A worker on {socket.gethostname()} cannot see {self.probe_path}. Put the images "
                "on S3, or on a file system that every node mounts at that path."
            )
        keep_freed_memory()
        if any(step.reads_file for step in self.steps):
            self.cache.decoders.warm(min(slot.cores, _WARM_DECODERS))
        uses_torch = any(step.uses_torch for step in self.steps)
        device, precision = self.execution.on(slot.gpu) if uses_torch else ("cpu", "fp32")
        worker = Worker(self.store, device, precision, self.interactive)
        return _Stage(worker, self.cache.load(self.steps, worker), self.kept, self.cache.decoders)


@dataclass(frozen=True)
class _Stage:
    worker: Worker
    loaded: Mapping[Step, Compute]
    kept: frozenset[Step]
    decoders: Decoders

    @property
    def on_gpu(self) -> bool:
        return self.worker.device == "cuda"

    def __call__(self, batch: pa.Table) -> dict[str, pa.Table]:
        names, ids = batch["steps"][0].as_py().split(), batch["image_id"].to_pylist()
        pending = [step for step in self.loaded if step.name in names]
        sizes = sorted({step.size for step in pending if isinstance(step, FileStep)})
        decoded, errors, refusals = self._decode(batch, sizes) if sizes else ({}, {}, [])
        readable = [image for image in ids if image not in errors]
        rows: dict[Step, pa.Table] = {}
        out: dict[str, pa.Table] = {}
        for step in pending if readable else ():
            if step == PATHS:
                rows[step] = batch.filter([image not in errors for image in ids])
                continue
            tracebacks: dict[str, str] = {}
            rows[step] = self._compute(step, readable, rows, decoded, errors, tracebacks)
            if step in self.kept:
                out[step.name] = rows[step]
            if step in self.kept and step.errors and len(rows[step]) < len(readable):
                failed = sorted({*readable} - {*rows[step]["image_id"].to_pylist()})
                columns = [failed, [*map(errors.get, failed)], [*map(tracebacks.get, failed)]]
                out[step.errors.name] = pa.table(columns, schema=step.errors.schema)

        if refusals and IMAGES in pending:
            refused = pa.Table.from_pylist(refusals, IMAGES.table.schema)
            out[IMAGES.name] = pa.concat_tables([out.get(IMAGES.name, refused[:0]), refused])
        error = pa.array([errors.get(image) for image in ids], pa.string())
        return out | {OUTCOMES: batch.select(["image_id"]).append_column("error", error)}

    def _decode(
        self, batch: pa.Table, sizes: list[int]
    ) -> tuple[dict[str, Any], dict[str, str], list[dict[str, Any]]]:
        """Images and errors by id, and an ``images`` row for each error that will not pass."""
        decoded, errors, refusals = {}, {}, []
        for image, path in zip(
            *batch.select(["image_id", "path"]).to_pydict().values(), strict=True
        ):
            try:
                file = locations.read_bytes(path) if locations.is_remote(path) else Path(path)
                decoded[image] = self.decoders.decode(file, image, sizes)
            except OSError as error:
                errors[image] = f"unreadable: {error.strerror or error}"
            except MemoryError:
                errors[image] = f"unreadable: {OUT_OF_MEMORY}"
            except RefusedImage as error:
                errors[image] = str(error)
                refusals.append({"image_id": image, "error": str(error)} | VERSIONS)
        return decoded, errors, refusals

    def _compute(
        self,
        step: Step,
        ids: list[str],
        rows: dict[Step, pa.Table],
        decoded: Mapping[str, Any],
        errors: dict[str, str],
        tracebacks: dict[str, str],
    ) -> pa.Table:
        """The step's rows for the images that have all its inputs. Its errors join ``errors``."""
        for source in step.inputs:
            if source not in rows:
                rows[source] = self._stored(source, ids)
        given, schema = [rows[source] for source in step.inputs], step.table.schema
        if any(len(table) < len(ids) for table in given):
            whole = set.intersection(*(set(table["image_id"].to_pylist()) for table in given))
            if not (ids := [image for image in ids if image in whole]):
                return schema.empty_table()
            given = [table.filter(pc.field("image_id").isin(ids)) for table in given]
        values = [source.values(table) for source, table in zip(step.inputs, given, strict=True)]
        if step.reads_file:
            values = [[decoded[image] for image in ids]]

        columns = {**self.loaded[step](ids, values), "image_id": ids}
        if "precision" in schema.names:
            passes = [table for table in given if "precision" in table.column_names]
            own = [self.worker.precision] * len(ids)
            columns["precision"] = own if step.is_network or not passes else _inherited(passes)
        table = pa.table([to_column(columns[f.name], f.type) for f in schema], schema=schema)
        if "error" not in columns:
            return table
        failed = to_column(columns["error"], pa.string())
        errors |= {i: e for i, e in zip(ids, failed.to_pylist(), strict=True) if e is not None}
        if "traceback" in columns:
            tracebacks |= zip(ids, columns["traceback"].to_pylist(), strict=True)
        return table.filter(failed.is_null()) if failed.null_count < len(ids) else table

    def _stored(self, step: Step, ids: list[str]) -> pa.Table:
        found = self.worker.store[step.table].find(ids, step.table.schema.names)
        if found["image_id"].null_count:
            raise CxrflowError(f"Rows of {step.name} were removed during the job. Run it again.")
        return found


def _inherited(inputs: list[pa.Table]) -> pa.ChunkedArray:
    """The precision of the network passes behind each row."""
    precision = inputs[0]["precision"]
    for other in inputs[1:]:
        precision = pc.if_else(pc.equal(precision, other["precision"]), precision, "mixed")
    return precision
