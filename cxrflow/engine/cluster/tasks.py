"""Long tasks as Ray streaming generators."""

from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from cxrflow.engine.cluster import connection
from cxrflow.engine.cluster.failures import ATTEMPTS, Failure, lost
from cxrflow.engine.cluster.growth import request_node
from cxrflow.engine.cluster.placement import Placement
from cxrflow.engine.contract import Slot, Task
from cxrflow.errors import CxrflowError

_WAIT_S = 30


def run_tasks(
    tasks: Sequence[Task], placement: Placement
) -> Generator[tuple[int, Any], None, None]:
    """Yield (task index, event). Ray queues the tasks that do not fit yet."""
    # Ray's own retry drops whatever a replay sends in an earlier event's place, errors included.
    remote = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus, max_retries=0)(_events)
    running: dict[Any, int] = {}
    delivered = [0] * len(tasks)
    deaths = [0] * len(tasks)

    def submit(index: int) -> None:
        task = cloudpickle.dumps(tasks[index])
        running[remote.remote(task, placement.slot, delivered[index])] = index

    try:
        for index in range(len(tasks)):
            submit(index)
        while running:
            ready = ray.wait(list(running), timeout=_WAIT_S, fetch_local=False)[0]
            if not ready:
                _require_capacity(placement)
                continue
            stream: Any = ready[0]
            # Round robin, so that a task with many events does not starve the others.
            index = running[stream] = running.pop(stream)
            try:
                payload: Any = ray.get(next(stream))
            except StopIteration:
                del running[stream]
            except RayError as error:
                ray.cancel(stream, force=True)
                del running[stream]
                deaths[index] += 1
                if deaths[index] == ATTEMPTS:
                    raise lost(f"task {index + 1} of {len(tasks)}", error) from error
                submit(index)
            else:
                event = cloudpickle.loads(payload)
                if isinstance(event, Failure):
                    event.throw()
                delivered[index] += 1
                yield index, event
    finally:
        # Queued tasks go first, or they would start in the place of the running ones.
        for stream in sorted(running, key=running.__getitem__, reverse=True):
            ray.cancel(stream, force=True)


def _require_capacity(placement: Placement) -> None:
    """Ray would queue a task for ever once the last node that can hold it has left."""
    request_node("GPU" if placement.gpus else "CPU")
    if not any(n.cpus >= placement.cpus and n.gpus >= placement.gpus for n in connection.nodes()):
        raise CxrflowError(
            "The Ray cluster has lost every node that can hold this job's tasks. "
            "Repeat the command, which goes on with the nodes that are there."
        )


def _events(task: bytes, slot: Slot, delivered: int) -> Iterator[bytes]:
    """Pickling is done here so that its errors, such as a missing module, travel like any other."""
    try:
        for event in islice(cloudpickle.loads(task)(slot), delivered, None):
            yield cloudpickle.dumps(event)
    except Exception as error:
        yield cloudpickle.dumps(Failure.of(error))
