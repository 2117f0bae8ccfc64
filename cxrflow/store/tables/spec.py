"""What the store knows of a table: its columns and keys, and all that upkeep must know."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

# Without this mark, two writers that merge the same key at once both insert it.
_KEY_MARK = {b"lance-schema:unenforced-primary-key": b"true"}


@dataclass(frozen=True)
class TableSpec:
    name: str
    schema: pa.Schema
    index: str | None = None
    """The column with a B-tree, for tables that grow with the number of images."""
    references: tuple[tuple[str, str], ...] = ()
    """A column, and the table whose column of that name holds each value. That commits first."""
    artifacts: str | None = None
    """The column that holds the hashes of artifacts."""
    if_dropped: str | None = None
    """What follows when damaged rows are dropped. None if they must be restored instead."""
    of_step: bool = False

    @property
    def keys(self) -> list[str]:
        return [field.name for field in self.schema if field.metadata == _KEY_MARK]


def table_spec(
    name: str, keys: dict[str, pa.DataType], columns: dict[str, pa.DataType], **traits: Any
) -> TableSpec:
    key_fields = [pa.field(key, kind, False, _KEY_MARK) for key, kind in keys.items()]
    return TableSpec(name, pa.schema([*key_fields, *columns.items()]), **traits)
