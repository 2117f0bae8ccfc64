"""The loop behind every job: find what is pending, run the stage over it, commit the rows.

``files`` is a table with an ``image_id`` and a ``path`` for each distinct image.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.engine.contract import Slot, Stage
from cxrflow.engine.inline import InlineEngine
from cxrflow.errors import CxrflowError
from cxrflow.graph.builtin import IMAGES, pixels
from cxrflow.graph.job import Job
from cxrflow.graph.planning import Pending, find_pending, plan_batches
from cxrflow.graph.sink import Sink, replaces
from cxrflow.graph.stage import OUTCOMES, StagePlan, errors_in, single_threaded
from cxrflow.graph.step import Step, in_order
from cxrflow.hardware import usable_cores
from cxrflow.locations import is_file, is_remote
from cxrflow.options import Execution
from cxrflow.store import outdated
from cxrflow.store.directory import Store
from cxrflow.store.step_tables import is_users

RAY_WORTH_PASSES = 20_000
"""Network passes from which Ray's start-up is a small share of a job."""
_DRY_RUN_IMAGES = 8


@dataclass(frozen=True)
class Work:
    computed: int
    """Images that had work pending and now have all that was wanted."""
    refused: dict[str, str]
    """Why each image that cannot have it was refused, in this job or an earlier one."""


def compute(job: Job, files: pa.Table, wanted: Sequence[Step], title: str) -> Work:
    """Store the missing rows of ``wanted``.

    Steps that are needed but not wanted are computed on the way and dropped, except that an
    image which has to be decoded anyway leaves its pixels at the kept size. Images that an older
    decoder may have misread are decoded again first, and if their pixels change, all models get
    new rows for them. Where such a file cannot be read, its stored rows serve.
    """
    if any(step.errors for step in wanted):
        files = files.sort_by("image_id")  # So the first failures are those of a fair sample.
    ids = files["image_id"]
    known = outdated.verdicts(job.store, ids)
    older, served = files.filter(known["outdated"]), []
    unread = dict.fromkeys(
        older["image_id"].to_pylist(), f"unreadable: {os.strerror(errno.ENOENT)}"
    )
    there = [is_remote(path) or is_file(path) for path in older["path"].to_pylist()]
    if any(there):
        older = older.filter(there)
        served = [(s, older.filter(_has_rows(job.store, s[-1], older))) for s in job.steps_in_use()]
        again = dict.fromkeys([IMAGES, pixels()], np.ones(len(older), bool))
        unread |= _run(older, again, list(again), _Replacing(job, list(again)), "Decoding again")
        known = outdated.verdicts(job.store, ids)

    pending, refused = _pending(job, files, wanted, known, unread)
    kept = [IMAGES, *wanted, *[pixels()] * job.execution.pixels]
    refused |= _run(files, pending, kept, Sink(job, list(pending)), title)
    worked = ids.filter(np.logical_or.reduce([np.zeros(len(ids), bool), *pending.values()]))

    left = ids.filter(known["outdated"]).to_pylist()
    derived = [step.table for step in pending if not step.reads_file]
    if left and outdated.drop_overtaken(job.store, left, derived):
        return compute(job, files, wanted, title)
    for steps, theirs in served:
        renewed = pc.invert(pc.is_in(theirs["image_id"], pa.array(left, pa.string())))
        compute(job, theirs.filter(renewed), steps, "Computing again")
    failed = pc.sum(pc.is_in(worked, pa.array(refused, pa.string())), min_count=0).as_py()
    return Work(len(worked) - failed, refused)


def compute_all(job: Job, files: pa.Table, wanted: Sequence[Step], title: str) -> None:
    """``compute`` for work that cannot go on without any of its images."""
    if refused := compute(job, files, wanted, title).refused:
        image, cause = next(iter(refused.items()))
        example = f"such as {files['path'][files['image_id'].index(image).as_py()]} ({cause})"
        if any(is_users(step.name) for step in in_order(wanted)):
            raise CxrflowError(
                f"A step or an imported feature set has no row for {len(refused):,} of the images, "
                f"{example}. Fix that, or leave them out with --where."
            )
        raise CxrflowError(
            f"{len(refused):,} of the dataset's files can no longer be read, {example}. "
            "Repeat the command once they can be, or run `cxrflow ingest` on their source again."
        )


def dry_run(job: Job, files: pa.Table, step: Step) -> Iterator[dict[str, str]]:
    """Compute a step here, a few images at a time, and store nothing. Yields their errors by id."""
    execution = job.execution.here()
    for start in range(0, len(files), _DRY_RUN_IMAGES):
        some = files.slice(start, _DRY_RUN_IMAGES)
        known = outdated.verdicts(job.store, some["image_id"])
        pending, errors = _pending(job, some, [step], known, defaultdict(lambda: "outdated pixels"))
        if pending:
            steps = tuple(pending)
            plan = StagePlan(job.store, execution, steps, frozenset(), cache=job.cache)
            with single_threaded(steps):
                stage = plan(Slot(gpu=execution.device != "cpu", cores=usable_cores()))
                for batch in plan_batches(some, pending):
                    errors |= errors_in(stage(batch))
        yield errors


@dataclass(frozen=True)
class Interactive:
    """Computes steps in this process for a caller who is waiting, and stores nothing."""

    store: Store
    execution: Execution
    steps: tuple[Step, ...]
    kept: tuple[Step, ...]

    def __call__(self, files: pa.Table) -> tuple[dict[Step, pa.Table], dict[str, str]]:
        """The rows of each kept step, in no order, and the errors by image id."""
        if not self.steps:
            return {}, {}
        batches = plan_batches(files, dict.fromkeys(self.steps, np.ones(len(files), bool)))
        with single_threaded(self.steps):
            engine = InlineEngine(self.execution.device)
            results = list(engine.map(lambda slot: self._stage, batches, wants_gpu=True))
        rows = {
            step: pa.concat_tables(
                [
                    step.table.schema.empty_table(),
                    *(r[step.name] for r in results if step.name in r),
                ]
            )
            for step in self.kept
        }
        return rows, {image: error for r in results for image, error in errors_in(r).items()}

    @cached_property
    def _stage(self) -> Stage:
        plan = StagePlan(self.store, self.execution, self.steps, frozenset(self.kept), None, True)
        return plan(Slot(gpu=self.execution.device != "cpu", cores=usable_cores()))


class _Replacing(Sink):
    def commit(self, rows: Mapping[str, pa.Table]) -> None:
        outdated.replace(self.job.store, rows, pixels().table, self.job.execution.pixels)


def _run(
    files: pa.Table, pending: Pending, kept: Sequence[Step], sink: Sink, title: str
) -> dict[str, str]:
    """Run each step over its mask of ``files``. Returns the errors by image id."""
    if not pending:
        return {}
    job, steps, batches = sink.job, tuple(pending), plan_batches(files, pending)
    passes = sum(int(mask.sum()) for step, mask in pending.items() if step.is_network)
    engine = job.engines.pick(large=passes >= RAY_WORTH_PASSES)
    to_decode = (files["path"][pending[s].argmax()].as_py() for s in steps if s.reads_file)
    probe_path = next(filter(is_file, to_decode), None)
    stored = frozenset(step for step in kept if step.stored)
    plan = StagePlan(job.store, job.execution, steps, stored, probe_path, cache=job.cache)
    errors: dict[str, str] = {}
    with (
        job.progress.count(title, sum(map(len, batches)), "images") as advance,
        single_threaded(steps) if engine.name == "inline" else nullcontext(),
    ):
        try:
            for rows in engine.map(plan, batches, wants_gpu=any(s.uses_torch for s in steps)):
                sink.add(rows)
                errors |= errors_in(rows)
                advance(len(rows[OUTCOMES]))
        finally:
            sink.flush()
    for step in steps:
        job.store[step.table].tidy()
    return errors


def _pending(
    job: Job, files: pa.Table, wanted: Sequence[Step], known: pa.Table, unread: Mapping[str, str]
) -> tuple[Pending, dict[str, str]]:
    """The steps that have work, and the known refusals."""
    ids, usable = files["image_id"], known["error"].is_null().to_numpy()
    errors = known["error"].filter(~usable).to_pylist()
    refused = dict(zip(ids.filter(~usable).to_pylist(), errors, strict=True))

    def has_rows(step: Step, mask: np.ndarray) -> np.ndarray:
        if step == IMAGES:
            return known["known"].to_numpy()[mask]
        precision = job.execution.precision if replaces(job, step) else None
        return _has_rows(job.store, step, files.filter(mask), precision)

    pending = find_pending([IMAGES, *wanted], usable, has_rows)
    decoding = np.logical_or.reduce([mask for step, mask in pending.items() if step.reads_file])
    # An image that is still outdated has only its stored rows: new pixels would mix with them.
    if (stuck := decoding & known["outdated"].to_numpy()).any():
        refused |= {image: unread[image] for image in ids.filter(stuck).to_pylist()}
        for mask in (decoding, *pending.values()):
            mask &= ~stuck
    if job.execution.pixels:
        pending |= find_pending([pixels()], decoding, has_rows)
    return {step: mask for step, mask in pending.items() if mask.any()}, refused


def _has_rows(
    store: Store, step: Step, files: pa.Table, precision: str | None = None
) -> np.ndarray:
    [found] = store[step.table].find(files["image_id"], ["precision" if precision else "image_id"])
    return np.array(pc.equal(found, precision).fill_null(False) if precision else found.is_valid())
