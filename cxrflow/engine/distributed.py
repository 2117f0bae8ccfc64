"""The engine that works on Ray. Ray is imported when there is first work to do."""

import atexit
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar
from weakref import WeakSet

import pyarrow as pa

from cxrflow.engine import cluster
from cxrflow.engine.contract import StageFactory, Task
from cxrflow.engine.placement import Node, place_stage, place_tasks

T = TypeVar("T")


class RayEngine:
    """Runs stages on a Ray Data actor pool, and tasks as Ray tasks."""

    name = "ray"

    def __init__(self, device: str) -> None:
        self._device = device
        self._connection: ExitStack | None = None
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()

    def map(
        self, factory: StageFactory, batches: Sequence[pa.Table], *, wants_gpu: bool
    ) -> Iterator[Mapping[str, pa.Table]]:
        if not batches:
            return
        placement = place_stage(self._nodes(), self._device, wants_gpu)
        from cxrflow.engine.pool import run_pool

        yield from self._tracked(run_pool(factory, batches, placement))

    def fan_out(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        if not tasks:
            return
        placement = place_tasks(self._nodes(), self._device, len(tasks))
        from cxrflow.engine.tasks import run_tasks

        yield from self._tracked(run_tasks(tasks, placement))

    def close(self) -> None:
        with self._connection or ExitStack():
            self._connection = None
            # An exception's traceback can keep a half-read iterator, and its workers, alive.
            for stream in list(self._streams):
                stream.close()

    def _tracked(self, stream: Generator[T, None, None]) -> Generator[T, None, None]:
        self._streams.add(stream)
        return stream

    def _nodes(self) -> list[Node]:
        if self._connection is None:
            connection = ExitStack()
            connection.enter_context(cluster.connected())
            # If nobody closes the engine, its work must still stop before Ray does.
            atexit.register(self.close)
            connection.callback(atexit.unregister, self.close)
            self._connection = connection
        return cluster.nodes()
