"""A step: a cached function of an image id, with a table of its own.

The table's name holds a fingerprint of the step's settings and inputs, so equal work lands in one
table whichever job or model asks for it. Building a step is cheap and imports no numeric library
beyond NumPy; ``load`` does the rest, once, on the worker that will compute its rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyarrow as pa

from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn, Ids, StoredRows
from cxrflow.store.tables.spec import TableSpec

Compute = Callable[[list[str], list[Any]], Mapping[str, Any]]
"""From image ids and each input's values, to the step's columns: NumPy or Arrow arrays, or lists.

A further column ``error`` is null, or says why that image has no row. Such an image is reported,
the steps that need its row pass over it, and the next job tries it again.
"""


@dataclass(frozen=True)
class Worker:
    store: Store
    device: str = "cpu"
    precision: str = "fp32"
    interactive: bool = False
    """Its results go to a caller who is waiting, and not into the store."""


@dataclass(frozen=True, eq=False)
class Step:
    """Two steps with one name are equal."""

    table: TableSpec
    column: ArrayColumn | None
    """The array that later steps read. With none, they get the rows as an Arrow table."""
    inputs: tuple["Step", ...]
    load: Callable[[Worker], Compute]
    _: KW_ONLY
    stored: bool = True
    """False for a step that is cheaper to compute than to read."""
    uses_torch: bool = False
    is_network: bool = False
    errors: TableSpec | None = None
    """Where its errors are kept, with its column ``traceback`` if it gives one."""
    reads_file: ClassVar = False

    @property
    def name(self) -> str:
        return self.table.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def values(self, rows: pa.Table) -> Any:
        return rows if self.column is None else self.column.of(rows)

    def rows(self, store: Store, ids: Ids) -> StoredRows:
        assert self.column is not None
        return StoredRows(store[self.table], self.column, ids)


@dataclass(frozen=True, eq=False)
class FileStep(Step):
    """A step whose one input is the decoded files, so that all such steps share one decode."""

    size: int
    """The side of the pixels that it needs, or ``FULL_SIZE``."""
    reads_file: ClassVar = True


def in_order(wanted: Sequence[Step]) -> list[Step]:
    """``wanted`` and all that they derive from, once each, inputs first."""
    ordered: dict[Step, None] = {}
    for step in wanted:
        ordered |= dict.fromkeys([*in_order(step.inputs), step])
    return list(ordered)
