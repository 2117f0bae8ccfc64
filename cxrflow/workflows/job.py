"""What every job carries: its store, engines, settings and run record."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cxrflow.engine.choice import Engines
from cxrflow.progress import Progress
from cxrflow.store.directory import Store
from cxrflow.store.runs import end_run, start_run
from cxrflow.workflows.settings import Execution


@dataclass(frozen=True)
class Job:
    store: Store
    execution: Execution
    engines: Engines
    progress: Progress
    run_id: str
    outcome: dict[str, Any] = field(default_factory=dict)
    """What the job made, for its row in ``runs``."""


@contextmanager
def running(
    store: Store,
    execution: Execution,
    progress: Progress,
    command: str,
    arguments: Mapping[str, Any],
) -> Iterator[Job]:
    store.create()
    run = start_run(store, command, arguments)
    engines = Engines(execution.engine, execution.device)
    job = Job(store, execution, engines, progress, run["run_id"])
    status, error = "done", None
    try:
        with engines:
            yield job
    except BaseException as failure:
        status = "failed" if isinstance(failure, Exception) else "interrupted"
        error = str(failure) or None
        raise
    finally:
        engine = "+".join(sorted(engines.used)) or None
        result = json.dumps(job.outcome)
        end_run(store, run, status=status, error=error, result=result, engine=engine)
