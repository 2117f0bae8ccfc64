"""The loop behind every job: find what is pending, run the stage over it, merge the rows."""

import errno
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.graph import outdated, steps
from cxrflow.graph.job import Job
from cxrflow.graph.stage import OUTCOMES, StagePlan, outcomes, work_batch
from cxrflow.graph.steps import Step
from cxrflow.graph.threads import single_threaded
from cxrflow.hardware import usable_cores
from cxrflow.locations import is_file, is_remote
from cxrflow.store.schemas import TableSpec

BATCH_IMAGES = 16
_BATCH_WITHOUT_PIXELS = 128
_IMAGES_PER_LARGER_BATCH = 50_000
_COMMIT_ROWS, _COMMIT_BYTES, _COMMIT_SECONDS = 1_000, 256 << 20, 10

RAY_WORTH_PASSES = 20_000
"""Network passes from which Ray's start-up is a small share of a job."""

_Commit = Callable[[Mapping[str, pa.Table]], None]
"""Stores a stage's rows, which it gets by table name."""


@dataclass(frozen=True)
class Work:
    computed: list[str]
    """Images that had work pending and now have all that was wanted."""
    refused: dict[str, str]
    """Why each image that cannot have it was refused, in this job or an earlier one."""


def compute(job: Job, paths: Any, wanted: Sequence[Step], title: str) -> Work:
    """Store the missing rows of ``wanted`` for the image ids in ``paths``.

    Steps that are needed but not wanted are computed on the way and dropped, except that an
    image which has to be decoded anyway leaves its pixels at the kept size. Images that an older
    decoder may have misread are decoded again first, and if their pixels change, all models get
    new rows for them. Where such a file cannot be read, its stored rows serve.
    """
    paths = _by_id(paths)
    ids = pa.array(list(paths), pa.string())
    known = outdated.verdicts(job.store, ids)
    older = {image: paths[image] for image in ids.filter(known["outdated"]).to_pylist()}
    unread = dict.fromkeys(older, f"unreadable: {os.strerror(errno.ENOENT)}")
    served = []
    if there := {image: path for image, path in older.items() if is_remote(path) or is_file(path)}:
        served = outdated.served(job.store, list(there))
        unread |= _decode_again(job, there).refused
        known = outdated.verdicts(job.store, ids)

    pending, refused = _pending(job, ids, [steps.IMAGES, *wanted], known, unread)
    kept = frozenset([*wanted, *[steps.pixels()] * job.execution.pixels])
    work = _run(job, paths, pending, kept, title, partial(_commit, job, list(pending)))
    computed, refused = work.computed, refused | work.refused

    left = set(ids.filter(known["outdated"]).to_pylist())
    if left and outdated.drop_overtaken(job.store, sorted(left), pending):
        again = compute(job, paths, wanted, title)
        computed, refused = list({*computed, *again.computed} - {*again.refused}), again.refused
    for other, images in served:
        compute(job, {i: paths[i] for i in images if i not in left}, other, "Computing again")
    return Work(computed, refused)


def compute_all(job: Job, paths: Any, wanted: Sequence[Step], title: str) -> None:
    """``compute`` for work that cannot go on without any of its images."""
    if refused := compute(job, paths, wanted, title).refused:
        image, cause = next(iter(refused.items()))
        raise CxrflowError(
            f"{len(refused):,} of the dataset's files can no longer be read, such as "
            f"{_by_id(paths)[image]} ({cause}). "
            "Repeat the command once they can be, or run `cxrflow ingest` on their source again."
        )


def _decode_again(job: Job, paths: Mapping[str, str]) -> Work:
    pending = dict.fromkeys([steps.IMAGES, steps.pixels()], np.ones(len(paths), bool))
    commit = partial(outdated.replace_outdated, job.store, keep_pixels=job.execution.pixels)
    return _run(job, paths, pending, frozenset(pending), "Decoding again", commit)


def _run(
    job: Job,
    paths: Mapping[str, str],
    pending: Mapping[Step, np.ndarray],
    kept: frozenset[Step],
    title: str,
    commit: _Commit,
) -> Work:
    """Run each step over its mask of ``paths``."""
    if not pending:
        return Work([], {})
    ids = pa.array(list(paths), pa.string())
    batches = _batches(ids, pa.array(list(paths.values()), pa.string()), pending)
    passes = sum(int(mask.sum()) for step, mask in pending.items() if step.is_network)
    engine = job.engines.pick(large=passes >= RAY_WORTH_PASSES)
    to_decode = (paths[ids[mask.argmax()].as_py()] for s, mask in pending.items() if s.load is None)
    probe_path = next(filter(is_file, to_decode), None)
    plan = StagePlan(job.store, job.execution, tuple(pending), kept, probe_path, warm=job.warm)
    wants_gpu = any(step.uses_torch for step in pending)
    computed: list[str] = []
    refused: dict[str, str] = {}
    with (
        job.progress.count(title, sum(map(len, batches)), "images") as advance,
        single_threaded(list(pending)) if engine.name == "inline" else nullcontext(),
        closing(_Commits(commit)) as commits,
    ):
        for rows in engine.map(plan, batches, wants_gpu=wants_gpu):
            commits.add(rows)
            done = outcomes(rows)
            computed += [image for image, error in done if error is None]
            refused |= {image: error for image, error in done if error is not None}
            advance(len(done))
    for step in dict.fromkeys([steps.IMAGES, *pending]):
        job.store[step.table].tidy()
    return Work(computed, refused)


def _pending(
    job: Job, ids: pa.Array, wanted: Sequence[Step], known: pa.Table, unread: Mapping[str, str]
) -> tuple[dict[Step, np.ndarray], dict[str, str]]:
    """A mask over ``ids`` for each step that has work, inputs first; and the known refusals."""
    decoded, usable = known["known"].to_numpy(), known["error"].is_null().to_numpy()
    errors = known["error"].filter(~usable).to_pylist()
    refused = dict(zip(ids.filter(~usable).to_pylist(), errors, strict=True))

    ordered = steps.in_order(wanted)
    needed = {step: usable & (step in wanted) for step in ordered}
    for step in reversed(ordered):
        mask = needed[step]
        if step == steps.IMAGES:
            mask &= ~decoded
        elif mask.any():
            mask[mask] = ~_stored(job, step, ids.filter(mask))
        for source in step.inputs:
            needed[source] |= mask
    decoding = np.logical_or.reduce([mask for s, mask in needed.items() if s.load is None])
    # An image that is still outdated has only its stored rows: new pixels would mix with them.
    if (stuck := decoding & known["outdated"].to_numpy()).any():
        refused |= {image: unread[image] for image in ids.filter(stuck).to_pylist()}
        for mask in (decoding, *needed.values()):
            mask &= ~stuck
    if job.execution.pixels:
        decoding[decoding] = ~_stored(job, steps.pixels(), ids.filter(decoding))
        needed[steps.pixels()] = decoding
    return {step: mask for step, mask in needed.items() if mask.any()}, refused


def _stored(job: Job, step: Step, ids: pa.Array) -> np.ndarray:
    table = job.store[step.table]
    if _replaces(job, step.table):
        return _equal(table.find(ids, ["precision"])["precision"], job.execution.precision)
    return table.find(ids, ["image_id"])["image_id"].is_valid().to_numpy()


def _replaces(job: Job, table: TableSpec) -> bool:
    """Whether the job asked for a precision, so that rows made with another give way."""
    return job.execution.precision != "auto" and "precision" in table.schema.names


def _equal(column: pa.ChunkedArray, value: object) -> np.ndarray:
    return np.array(pc.equal(column, value).fill_null(False))


def _batches(ids: pa.Array, paths: pa.Array, pending: Mapping[Step, np.ndarray]) -> list[pa.Table]:
    masks = np.stack(list(pending.values()), axis=1)
    packed = np.packbits(masks, axis=1)
    _, first, kind = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    batches = []
    for number, example in enumerate(first):
        lacking = [step for step, lacks in zip(pending, masks[example], strict=True) if lacks]
        if not lacking:
            continue
        alike = kind == number
        work = work_batch(ids.filter(alike), paths.filter(alike), lacking)
        heavy = any(step.is_network or step.load is None for step in lacking)
        size = _batch_size(len(work)) if heavy else _BATCH_WITHOUT_PIXELS
        batches += [work.slice(start, size) for start in range(0, len(work), size)]
    return batches


def _batch_size(images: int) -> int:
    """A few images still reach every core, and a very large job pays for fewer batches."""
    if images <= BATCH_IMAGES * usable_cores():
        return BATCH_IMAGES // 2
    return BATCH_IMAGES * min(4, 1 + images // _IMAGES_PER_LARGER_BATCH)


def _commit(job: Job, pending: Sequence[Step], rows: Mapping[str, pa.Table]) -> None:
    """Merge a table at a time, inputs before what derives from them."""
    for step in pending:
        if step.name in rows:
            table = job.store[step.table]
            mutable = step == steps.IMAGES or _replaces(job, step.table)
            (table.upsert if mutable else table.insert)(rows[step.name])


class _Commits:
    """Gathers results until they are worth a commit."""

    def __init__(self, commit: _Commit) -> None:
        self._commit = commit
        self._waiting: list[Mapping[str, pa.Table]] = []
        self._rows = self._bytes = 0
        self._since = time.monotonic()

    def add(self, rows: Mapping[str, pa.Table]) -> None:
        self._waiting.append(rows)
        self._rows += len(rows[OUTCOMES])
        self._bytes += sum(table.nbytes for table in rows.values())
        overdue = time.monotonic() - self._since >= _COMMIT_SECONDS
        if overdue or self._rows >= _COMMIT_ROWS or self._bytes >= _COMMIT_BYTES:
            self.close()

    def close(self) -> None:
        """Commit what is waiting."""
        waiting, self._waiting = self._waiting, []
        if names := {name for rows in waiting for name in rows}:
            self._commit({n: pa.concat_tables(r[n] for r in waiting if n in r) for n in names})
        self._rows = self._bytes = 0
        self._since = time.monotonic()


def _by_id(files: pa.Table | Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(files, pa.Table):
        return files
    return dict(zip(files["image_id"].to_pylist(), files["path"].to_pylist(), strict=True))
