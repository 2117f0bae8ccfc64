"""Turn the rows of a label table into checked columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import mapped, positions
from cxrflow.data.labels.columns import Columns, part_in, value_column
from cxrflow.data.labels.tables import TextTable
from cxrflow.data.labels.values import MISSING, VALUE_NAMES, findings_in, value_of, whole
from cxrflow.data.patients import known_patient
from cxrflow.data.spelling import fold
from cxrflow.errors import CxrflowError

_FORMULA_ERROR = r"^#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)$"
_ROUNDED = r"^\d([.,]\d+)?[eE]\+\d+$"
VALUES = len(VALUE_NAMES)


@dataclass(frozen=True)
class Statements:
    """What each row says of findings, as codes: a place in ``names`` * ``VALUES`` + a value."""

    names: list[str]
    codes: pa.ListArray
    apart: bool
    """Each finding is stated by itself, so that one which is not named is unknown."""


@dataclass(frozen=True)
class LabelTable:
    """What the rows of ``table`` say of the images that its column ``key`` names."""

    table: TextTable
    key: int
    statements: Statements | None
    facts: dict[str, pa.Array]
    """patient, part and boxes, where it has them. An empty cell is null."""
    others: dict[str, pa.Array]

    def name(self, row: int) -> str:
        return str(self.table.columns[self.key][row].as_py())


def label_table(
    table: TextTable, columns: Columns, findings: Collection[str] = (), boxes: str | None = None
) -> LabelTable:
    """Check every value that can be checked without the images.

    ``findings`` and ``boxes`` are among the other columns.
    """
    if not table.is_filled(columns.path):
        raise CxrflowError(
            f"{table.path}: the column {table.header[columns.path]!r} is empty. "
            "Fill in the file names, or name another column with --path-column."
        )
    rounded = "is an id that a spreadsheet rounded. Format the column as text and enter it again."
    for at in (columns.path, columns.patient):
        _refuse_matching(table, at, _ROUNDED, rounded)
    for at in (columns.label, columns.patient):
        _refuse_matching(
            table, at, _FORMULA_ERROR, "is a formula's error. Correct or empty the cell."
        )

    others, facts, statements = dict(columns.others), {}, None
    if wide := {name: others.pop(name) for name in findings}:
        statements = _from_columns(table, wide)
    elif columns.label is not None:
        value = value_column(table, columns)
        statements = _from_cells(table, columns.label, others.pop(value) if value else None)
    if columns.patient is not None:
        facts["patient"] = mapped(table.columns[columns.patient], lambda c: known_patient(whole(c)))
    if columns.split is not None:
        facts["part"] = _parts(table, columns.split)
    if boxes is not None:
        facts["boxes"] = table.filled(others.pop(boxes))
    cells = {name: table.filled(at) for name, at in others.items()}
    return LabelTable(table, columns.path, statements, facts, cells)


def _refuse(table: TextTable, at: int, cell: str, message: str) -> CxrflowError:
    line = table.lines[pc.index(table.columns[at], cell).as_py()]
    return CxrflowError(f"{table.path}, line {line}: {cell!r} {message}")


def _refuse_matching(table: TextTable, at: int | None, fault: str, message: str) -> None:
    if at is not None:
        cells = table.columns[at]
        if len(faulty := cells.filter(pc.match_substring_regex(cells, fault))):
            raise _refuse(table, at, faulty[0].as_py(), message)


def _values(table: TextTable, at: int) -> np.ndarray:
    values = {cell: value_of(cell) for cell in table.distinct(at)}
    for cell, value in values.items():
        if value is None:
            raise _refuse(
                table,
                at,
                cell,
                f"under {table.header[at]!r} is not a finding's value. Write 1, 0, -1 for "
                "uncertain or nothing, or remove the column if it is no finding.",
            )
    return np.array(list(values.values()), np.int32)[positions(table.columns[at], pa.array(values))]


def _from_columns(table: TextTable, wide: Mapping[str, int]) -> Statements:
    codes = np.column_stack([n * VALUES + _values(table, at) for n, at in enumerate(wide.values())])
    offsets = np.arange(len(table) + 1, dtype=np.int32) * len(wide)
    return Statements(list(wide), pa.ListArray.from_arrays(offsets, codes.ravel()), apart=True)


def _from_cells(table: TextTable, label: int, value: int | None) -> Statements:
    listed = findings_in(table.distinct(label), table.path)
    places: dict[str, int] = {}
    of_cells = [[places.setdefault(n, len(places)) * VALUES for n in ns] for ns in listed.values()]
    codes = pa.array(of_cells, pa.list_(pa.int32()))
    codes = codes.take(positions(table.columns[label], pa.array(listed)))
    if value is not None:
        values = _values(table, value)[pc.list_parent_indices(codes)]
        codes = pa.ListArray.from_arrays(codes.offsets, pc.add(codes.flatten(), values))
    return Statements(list(places), codes, apart=value is not None)


def _parts(table: TextTable, at: int) -> pa.Array:
    parts = {cell: part_in(table.header[at], cell) for cell in table.distinct(at)}
    for cell, part in parts.items():
        if part is None and fold(cell) not in MISSING:
            raise _refuse(
                table,
                at,
                cell,
                "is not a part of a split. Write train, validation or test, or give "
                '--split-column "" to ignore it.',
            )
    return mapped(table.columns[at], parts.get)
