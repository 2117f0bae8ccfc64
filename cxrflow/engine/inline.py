"""The engine that works in this process."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import pyarrow as pa

from cxrflow.engine.contract import Slot, StageFactory, Task
from cxrflow.hardware import usable_cores


class InlineEngine:
    """Shares one stage between threads, and runs tasks in turn."""

    name = "inline"

    def __init__(self, device: str) -> None:
        self._allows_gpu = device != "cpu"

    def map(
        self, factory: StageFactory, batches: Sequence[pa.Table], *, wants_gpu: bool
    ) -> Iterator[Mapping[str, pa.Table]]:
        if not batches:
            return
        cores = usable_cores()
        stage = factory(Slot(gpu=wants_gpu and self._allows_gpu, cores=cores))
        waiting = iter(batches)
        count = Slot(getattr(stage, "on_gpu", False), cores).threads
        threads = ThreadPoolExecutor(count, thread_name_prefix="cxrflow-stage")
        try:
            # Two batches a thread keep the cores busy while the reader commits.
            running = {threads.submit(stage, batch) for batch in islice(waiting, 2 * count)}
            while running:
                finished, running = wait(running, return_when=FIRST_COMPLETED)
                for future in finished:
                    result = future.result()
                    running.update(threads.submit(stage, batch) for batch in islice(waiting, 1))
                    yield result
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def fan_out(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        slot = Slot(gpu=self._allows_gpu, cores=usable_cores())
        for index, task in enumerate(tasks):
            for event in task(slot):
                yield index, event
