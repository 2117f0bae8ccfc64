"""What an engine runs, and what every engine promises."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa


@dataclass(frozen=True)
class Slot:
    """What a worker was given. `gpu` means: use one if it can be found from there."""

    gpu: bool
    cores: int

    @property
    def threads(self) -> int:
        """Beside a GPU, a second thread keeps each core decoding while the first waits."""
        return self.cores * (2 if self.gpu else 1)


Stage = Callable[[pa.Table], Mapping[str, pa.Table]]
"""A batch in, rows for several named tables out.

Up to `Slot.threads` threads call it at once, so it is thread-safe and spreads no work over cores
itself. One that has found a GPU says so with a true attribute `on_gpu`.
"""

StageFactory = Callable[[Slot], Stage]
"""Does the costly set-up, such as loading networks, once per worker. Picklable."""

Task = Callable[[Slot], Iterator[Any]]
"""A long job that yields events. The job and its events are picklable.

When retried, it yields its earlier events again, in the same order, before it goes on.
"""


class Engine(Protocol):
    """Work begins when an iterator is first read, and is cancelled when that is closed or dropped.

    An exception from a stage, factory or task is raised, as itself, by the iterator.
    """

    name: str

    def map(
        self, factory: StageFactory, batches: Sequence[pa.Table], *, wants_gpu: bool
    ) -> Iterator[Mapping[str, pa.Table]]:
        """Yield one result per batch, as they finish. A slow reader causes back-pressure."""
        ...

    def fan_out(self, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Start the tasks in order and yield (task index, event), live, each event once."""
        ...
