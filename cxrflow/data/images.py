"""``ImageSet``: image files and what is known of them, as Arrow columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Values: TypeAlias = pa.Array | pa.ChunkedArray

SEPARATOR = "\0"
"""Joins an image's findings into one string. No file name or table cell holds it."""

_TEXTS = (
    "path",
    "image_id",
    "error",
    "patient_id",
    "part",
    "columns",
    "boxes",
    "issuer",
    "study_uid",
)
STATEMENTS = ("findings", "negative", "uncertain", "blank")
"""The columns that list finding names: an image's positive ones, and those of each other value."""

_SCHEMA = pa.schema(
    dict.fromkeys(_TEXTS, pa.string()) | dict.fromkeys(STATEMENTS, pa.list_(pa.string()))
)


@dataclass(frozen=True)
class ImageSet:
    """A row for each file; identical files share an image id. What is unknown is null.

    ``error`` is why a file was refused, ``part`` its place in a split that came with the dataset,
    ``columns`` its label table's other cells and ``boxes`` its boxes, both as JSON, and ``issuer``
    that of ``patient_id``.

    Where ``negative`` is null, the labels list what is present, and all else is absent. Otherwise
    they speak of each finding apart: ``blank`` ones have an empty cell, and the rest are unknown.
    """

    rows: pa.Table
    skipped: int = 0
    """Files beside these that are not images."""

    @classmethod
    def of(cls, rows: pa.Table | Sequence[Mapping[str, Any]], skipped: int = 0) -> "ImageSet":
        """From rows that have any of the columns."""
        table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, _SCHEMA)
        columns = [
            table[field.name] if field.name in table.column_names else pa.nulls(len(table))
            for field in _SCHEMA
        ]
        return cls(pa.table(columns, schema=_SCHEMA), skipped)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> pa.ChunkedArray:
        return self.rows[column]

    def __add__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(pa.concat_tables([self.rows, other.rows]))

    def filter(self, mask: np.ndarray | Values) -> "ImageSet":
        return replace(self, rows=self.rows.filter(mask))

    def with_columns(self, **columns: Values) -> "ImageSet":
        kept = {name: self[name] for name in _SCHEMA.names}
        return self.of(pa.table(kept | columns), self.skipped)

    @cached_property
    def ids(self) -> pa.Array:
        """The n distinct image ids, sorted. Arrays (n,) run parallel to them."""
        return pc.unique(self["image_id"]).drop_null().sort()

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each file's place in ``ids``."""
        return positions(self["image_id"], self.ids)

    def any_file(self, mask: np.ndarray | Values) -> np.ndarray:
        """bool (n,): the images that have a file in ``mask``."""
        return np.bincount(self.numbers[np.asarray(mask)], minlength=len(self.ids)) > 0

    def finding_counts(self) -> np.ndarray:
        return np.asarray(pc.list_value_length(self["findings"]).fill_null(0))

    def labelled(self) -> np.ndarray:
        """bool: the files of which some finding is stated, if only by an empty cell."""
        lengths = [pc.list_value_length(self[name]).fill_null(0) for name in STATEMENTS]
        return np.any(lengths, axis=0)

    def accepted(self) -> "ImageSet":
        return (
            self.filter(self["error"].is_null()) if self["error"].null_count < len(self) else self
        )

    def paths(self) -> pa.Table:
        """image_id and a path for each distinct image that is not known to be refused."""
        return last_of_each(self.accepted().rows.select(["image_id", "path"]))

    def refusals(self) -> list[dict[str, str]]:
        return self.rows.select(["path", "error"]).filter(self["error"].is_valid()).to_pylist()

    def refusing(self, causes: Mapping[str, str]) -> "ImageSet":
        """The same files, with these errors for their image ids."""
        at = pc.index_in(self["image_id"], pa.array(causes.keys(), pa.string()))
        errors = pa.array(causes.values(), pa.string()).take(at)
        return self.with_columns(error=pc.coalesce(self["error"], errors))


def positions(values: Values, known: Values) -> np.ndarray:
    """The first place of each value in ``known``, or -1."""
    return np.asarray(pc.index_in(values, known).fill_null(-1), np.int64)


def among(values: Values, known: Values) -> np.ndarray:
    return positions(values, known.drop_null()) >= 0


def look_up(rows: pa.Table, key: str, values: Values) -> pa.Table:
    """The first row with each of these values in its ``key``; all null where there is none."""
    return rows.take(pc.index_in(values, rows[key], skip_nulls=True))


def last_of_each(rows: pa.Table) -> pa.Table:
    """Each image id's last row, in order of first appearance."""
    ids = pc.unique(rows["image_id"])
    return rows if len(ids) == len(rows) else look_up(rows[::-1], "image_id", ids)


def mapped(texts: Values, function: Callable[[str], str | None]) -> Values:
    """Apply ``function`` once to each distinct string. Nulls stay null."""
    distinct = pc.unique(texts).drop_null()
    results = pa.array(map(function, distinct.to_pylist()), pa.string())
    return results.take(pc.index_in(texts, distinct))


def ranks(values: Values) -> np.ndarray:
    """Each value's place among the sorted distinct values."""
    return positions(values, pc.unique(values).sort())


def counts(values: Values) -> dict[str, int]:
    """How often each value occurs, in order of first appearance."""
    return {row["values"]: row["counts"] for row in pc.value_counts(values).to_pylist()}
