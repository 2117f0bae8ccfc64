"""Where a stage's rows go: gathered until they are worth a commit, then merged into the store."""

import time
from collections.abc import Mapping, Sequence

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.graph.builtin import IMAGES
from cxrflow.graph.job import Job
from cxrflow.graph.stage import OUTCOMES
from cxrflow.graph.step import Step

_COMMIT_ROWS, _COMMIT_BYTES, _COMMIT_SECONDS = 1_000, 256 << 20, 10

FAILURES_TO_STOP = 64
"""A step that raises for so many new images before it works for any is taken to be broken."""


def failing_everywhere(count: int, what: str, traceback: str) -> CxrflowError:
    return CxrflowError(f"{what} failed on every image that it got ({count:,}).\n{traceback}")


def replaces(job: Job, step: Step) -> bool:
    """Whether the job asked for a precision, so that rows made with another give way."""
    return job.execution.precision != "auto" and "precision" in step.table.schema.names


class Sink:
    def __init__(self, job: Job, steps: Sequence[Step]) -> None:
        self.job, self.steps = job, steps
        self._waiting: list[Mapping[str, pa.Table]] = []
        self._rows = self._bytes = 0
        self._since = time.monotonic()
        self._unproven = {step: 0 for step in steps if step.errors}

    def add(self, rows: Mapping[str, pa.Table]) -> None:
        """Take a stage's result, by table name."""
        self._stop_if_broken(rows)
        self._waiting.append(rows)
        self._rows += len(rows[OUTCOMES])
        self._bytes += sum(table.nbytes for table in rows.values())
        overdue = time.monotonic() - self._since >= _COMMIT_SECONDS
        if overdue or self._rows >= _COMMIT_ROWS or self._bytes >= _COMMIT_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if names := {name for rows in waiting for name in rows}:
            self.commit({n: pa.concat_tables(r[n] for r in waiting if n in r) for n in names})
        self._rows = self._bytes = 0
        self._since = time.monotonic()

    def commit(self, rows: Mapping[str, pa.Table]) -> None:
        """Merge a table at a time, inputs before what derives from them."""
        for step in self.steps:
            if step.name in rows:
                table = self.job.store[step.table]
                mutable = step == IMAGES or replaces(self.job, step)
                (table.upsert if mutable else table.insert)(rows[step.name])
            if step.errors and step.errors.name in rows:
                self.job.store[step.errors].upsert(rows[step.errors.name])

    def _stop_if_broken(self, rows: Mapping[str, pa.Table]) -> None:
        """An image that failed in an earlier job does not count."""
        for step in list(self._unproven):
            if len(rows.get(step.name, ())):
                del self._unproven[step]
            elif step.errors and step.errors.name in rows:
                raised = rows[step.errors.name].drop_null()
                [before] = self.job.store[step.errors].find(raised["image_id"], ["image_id"])
                self._unproven[step] += before.null_count
                if (count := self._unproven[step]) >= FAILURES_TO_STOP:
                    raise failing_everywhere(count, "A step", raised["traceback"][0].as_py())
