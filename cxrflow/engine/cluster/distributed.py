"""The engine that works on Ray. Ray is imported when there is first work to do."""

import atexit
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any
from weakref import WeakSet

import pyarrow as pa

from cxrflow.engine.cluster import connection
from cxrflow.engine.cluster.placement import Node, place_stage, place_tasks
from cxrflow.engine.contract import StageFactory, Task


class RayEngine:
    """Runs stages on a Ray Data actor pool, and tasks as Ray tasks."""

    name = "ray"

    def __init__(self, device: str) -> None:
        self._device = device
        self._may_get_gpu = device != "cpu"
        self._connection: ExitStack | None = None
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()

    def map(
        self, factory: StageFactory, batches: Sequence[pa.Table], *, wants_gpu: bool
    ) -> Iterator[Mapping[str, pa.Table]]:
        self._streams.add(stream := self._pools(factory, batches, wants_gpu))
        yield from stream

    def fan_out(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        if not tasks:
            return
        placement = place_tasks(self._nodes(wants_gpu=True), self._device, len(tasks))
        from cxrflow.engine.cluster.tasks import run_tasks

        self._streams.add(stream := run_tasks(tasks, placement))
        yield from stream

    def close(self) -> None:
        with self._connection or ExitStack():
            self._connection = None
            # An exception's traceback can keep a half-read iterator, and its workers, alive.
            for stream in list(self._streams):
                stream.close()

    def _pools(
        self, factory: StageFactory, batches: Sequence[pa.Table], wants_gpu: bool
    ) -> Generator[Mapping[str, pa.Table], None, None]:
        """A pool, and another for what is left whenever a lost node takes one down.

        Ray spends a batch's retries on the node's actors before it knows that they are gone.
        """
        stalls = 0
        while batches:
            placement = place_stage(self._nodes(wants_gpu), self._device, wants_gpu)
            from cxrflow.engine.cluster.failures import ATTEMPTS, WorkLost
            from cxrflow.engine.cluster.pool import run_pool

            done, dead_before = set(), connection.dead_nodes()
            try:
                with closing(run_pool(factory, batches, placement)) as results:
                    for position, result in results:
                        done.add(position)
                        yield result
            except WorkLost:
                stalls = 0 if done else stalls + 1
                connection.await_node_failures()
                if stalls == ATTEMPTS or connection.dead_nodes() <= dead_before:
                    raise
            batches = [batch for position, batch in enumerate(batches) if position not in done]

    def _nodes(self, wants_gpu: bool) -> list[Node]:
        """The live nodes, once an autoscaler has added the first that the work needs."""
        if self._connection is None:
            stack = ExitStack()
            stack.enter_context(connection.connected())
            # If nobody closes the engine, its work must still stop before Ray does.
            atexit.register(self.close)
            stack.callback(atexit.unregister, self.close)
            self._connection = stack
        from cxrflow.engine.cluster.growth import request_node

        # A job that insists on a GPU learns that there is none before it does any other work.
        on_gpu = self._device == "cuda" or (wants_gpu and self._may_get_gpu)
        if on_gpu:
            self._may_get_gpu = request_node("GPU")
        if not (on_gpu and wants_gpu and self._may_get_gpu):
            request_node("CPU")
        return connection.nodes()
