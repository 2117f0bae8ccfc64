"""Learning a new step's columns, by running it in the driver on the first few images."""

import uuid
from typing import Any

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import dry_run
from cxrflow.graph.job import Job
from cxrflow.graph.sink import FAILURES_TO_STOP, failing_everywhere
from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.graph.user.outputs import Outputs
from cxrflow.graph.user.records import Programs, StepRecord
from cxrflow.graph.user.running import details
from cxrflow.store.step_tables import step_table


def probe(job: Job, files: pa.Table, record: StepRecord, programs: Programs) -> Outputs:
    program, (sources, readers) = record.program(programs), record.sources(programs)
    found: list[Outputs] = []
    failures: list[Exception] = []

    def load(worker: Worker) -> Compute:
        call = program.load(worker)

        def compute(ids: list[str], inputs: list[Any]) -> dict[str, Any]:
            for result in program.run(call, readers, inputs, Outputs.of):
                if isinstance(result, Outputs):
                    found.append(result)
                    break
                failures.append(result)
            return {}

        return compute

    table = step_table(f"probe_{uuid.uuid4().hex}")
    trial = Step(table, None, sources, load, stored=False, uses_torch=record.gpu)
    cause = "there is none"
    for errors in dry_run(job, files.sort_by("image_id"), trial):
        if found:
            return found[0]
        cause = next(iter(errors.values()), cause)
        if len(failures) >= FAILURES_TO_STOP:
            break
    if failures:
        raise failing_everywhere(len(failures), f"The step {record.name}", details(failures[0]))
    raise CxrflowError(f"The step {record.name} has no image to run on ({cause}).")
