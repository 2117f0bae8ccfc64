"""Where a stage's rows go: gathered until they are worth a commit, then merged into the store."""

import time
from collections.abc import Mapping, Sequence

import pyarrow as pa

from cxrflow.graph.builtin import IMAGES
from cxrflow.graph.job import Job
from cxrflow.graph.stage import OUTCOMES
from cxrflow.graph.step import Step

_COMMIT_ROWS, _COMMIT_BYTES, _COMMIT_SECONDS = 1_000, 256 << 20, 10


def replaces(job: Job, step: Step) -> bool:
    """Whether the job asked for a precision, so that rows made with another give way."""
    return job.execution.precision != "auto" and "precision" in step.table.schema.names


class Sink:
    def __init__(self, job: Job, steps: Sequence[Step]) -> None:
        self.job, self.steps = job, steps
        self._waiting: list[Mapping[str, pa.Table]] = []
        self._rows = self._bytes = 0
        self._since = time.monotonic()

    def add(self, rows: Mapping[str, pa.Table]) -> None:
        """Take a stage's result, by table name."""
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
