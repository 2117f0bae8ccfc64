"""What a store or a manifest keeps of a user's step or of imported features: data, and no code."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.graph.user.definition import Size
from cxrflow.graph.user.outputs import Outputs
from cxrflow.graph.user.running import Program, Reader, load_rows
from cxrflow.hashing import fingerprint
from cxrflow.nets.specs import Tap
from cxrflow.store import catalogue, step_tables
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn

Programs: TypeAlias = dict[str, Program]
"""By the fingerprint of their code. Steps that are built with one of these share what is loaded."""

_Hex = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]  # A bundle's text must not become a path.


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Pooled(_Record):
    """A backbone's features, as an input."""

    name: str
    weights: _Hex
    size: int
    length: int

    def step(self) -> Step:
        return builtin.features(self.weights, Tap(), self.size, (self.length,))


class StepRecord(_Record):
    name: str
    key: _Hex
    """The fingerprint of its table."""
    outputs: Outputs
    code: str | None = None
    """None for imported features."""
    size: Size = None
    inputs: tuple["StepRecord | Pooled | Literal['path']", ...] = ()
    gpu: bool = False

    def step(self, column: ArrayColumn | None = None, programs: Programs | None = None) -> Step:
        """Later steps get that column of it, or else its rows."""
        if self.code is None:
            table = step_tables.imported(self.key, **self.outputs.types())
            return Step(table, column, (), partial(_load_imported, self.name, self.outputs))
        programs = {} if programs is None else programs
        sources, readers = self.sources(programs)
        load = partial(load_rows, self.program(programs), readers, self.outputs)
        table = step_tables.of_user(self.key, **self.outputs.types())
        errors = step_tables.errors_of(table.name)
        return Step(table, column, sources, load, uses_torch=self.gpu, errors=errors)

    def program(self, programs: Programs) -> Program:
        assert self.code is not None
        return programs.setdefault(self.key, Program(self.name, self.code, self.gpu))

    def sources(self, programs: Programs) -> tuple[tuple[Step, ...], tuple[Reader, ...]]:
        """The step behind each of its arguments, and how that argument is read."""
        pairs: list[tuple[Step, Reader]] = []
        if self.size == "full":
            pairs.append((builtin.ORIGINALS, builtin.original_pixels))
        elif self.size is not None:
            pairs.append((builtin.pixels(self.size), np.array))
        for source in self.inputs:
            if isinstance(source, StepRecord):
                pairs.append((source.step(None, programs), source.outputs.from_arrow))
            elif isinstance(source, Pooled):
                pairs.append((source.step(), np.array))
            else:
                pairs.append((builtin.PATHS, _paths))
        return tuple(step for step, _ in pairs), tuple(reader for _, reader in pairs)

    def lineage(self) -> Iterator["StepRecord | Pooled"]:
        """All that it derives from, inputs first, and last itself."""
        for source in self.inputs:
            if isinstance(source, StepRecord):
                yield from source.lineage()
            elif isinstance(source, Pooled):
                yield source
        yield self

    def weights(self) -> list[str]:
        return [source.weights for source in self.lineage() if isinstance(source, Pooled)]

    def vectors(self) -> Step:
        column = self.outputs.column("vector")
        if column is None or len(column.shape) != 1:
            raise CxrflowError(
                f"The step {self.name} gives no features. Have it return an array (n, length), "
                'alone or as the column "vector".'
            )
        return self.step(column)

    def pictures(self, size: int) -> Step:
        """Its pictures, resized for a network."""
        column = self.outputs.column("pixels")
        if column is None or len(column.shape) != 2 or column.dtype != "uint8":
            raise CxrflowError(
                f"The step {self.name} gives no picture. Have it return uint8 (n, side, side), "
                'alone or as the column "pixels".'
            )
        own = self.step(column)
        if column.shape == (size, size):
            return own
        table = step_tables.pixels(fingerprint("resized", own.name, size), size)
        return Step(table, builtin.pixels(size).column, (own,), partial(_load_resized, size))

    def row(self) -> dict[str, Any]:
        """Its row in the store's catalogue."""
        *inputs, own = ({"name": s.name, "table_name": s.step().name} for s in self.lineage())
        vector = self.outputs.column("vector")
        return own | {
            "length": vector.shape[0] if vector and len(vector.shape) == 1 else None,
            "columns": list(self.outputs.types()),
            "inputs": inputs,
            "artifacts": self.weights(),
            "record": self.model_dump_json(),
        }


def named_record(store: Store, name: str) -> StepRecord | None:
    """The step or imported feature set that a store has under this name."""
    if (row := catalogue.named_steps(store).get(name)) is None:
        return None
    catalogue.require_current(store, name)
    return StepRecord.model_validate_json(row["record"])


def _paths(rows: pa.Table) -> list[str]:
    return list(rows["path"].to_pylist())


def _load_imported(name: str, outputs: Outputs, worker: Worker) -> Compute:
    error = f"{name} has no vector for it; add one with `cxrflow import-features`"
    kind = outputs.types()["vector"]
    return lambda ids, inputs: {"vector": pa.nulls(len(ids), kind), "error": [error] * len(ids)}


def _load_resized(size: int, worker: Worker) -> Compute:
    from cxrflow.imaging.resizing import resize

    return lambda ids, inputs: {"pixels": np.stack([resize(p, size) for p in inputs[0]])}
