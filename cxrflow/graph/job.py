"""What every job carries: its store, engines, settings and run record."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cxrflow.engine.choice import Engines
from cxrflow.graph.stage import WorkerCache
from cxrflow.graph.step import Step
from cxrflow.options import Execution
from cxrflow.progress import Progress
from cxrflow.store.directory import Store
from cxrflow.store.runs import recorded


@dataclass(frozen=True)
class Job:
    store: Store
    execution: Execution
    engines: Engines
    progress: Progress
    cache: WorkerCache
    run_id: str
    steps_in_use: Callable[[], list[list[Step]]]
    """The stored steps of each model and feature set, which a decoder's fix must renew."""
    outcome: dict[str, Any] = field(default_factory=dict)
    """What the job made, for its row in ``runs``."""


@contextmanager
def running(
    store: Store,
    execution: Execution,
    progress: Progress,
    cache: WorkerCache,
    steps_in_use: Callable[[], list[list[Step]]],
    command: str,
    arguments: Mapping[str, Any],
    exclusive: bool = False,
) -> Iterator[Job]:
    store.create()
    with (
        recorded(store, command, arguments, exclusive) as run,
        Engines(execution.engine, execution.device) as engines,
    ):
        job = Job(store, execution, engines, progress, cache, run["run_id"], steps_in_use)
        try:
            yield job
        finally:
            run.update(
                engine="+".join(sorted(engines.used)) or None, result=json.dumps(job.outcome)
            )
