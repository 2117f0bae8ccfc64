"""Turn the rows of a label table into checked records, and merge those of one image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cxrflow.data.images import STATEMENTS
from cxrflow.data.labels.columns import Named, choose_columns, tick
from cxrflow.data.labels.tables import TextTable, read_table
from cxrflow.data.patients import known_patient
from cxrflow.data.spelling import Part, class_spellings, fold, part_named
from cxrflow.errors import CxrflowError

# "None" and "unknown" are not here: people use them as classes.
_MISSING = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "<na>", "null", "\\n"})
_FORMULA_ERROR = re.compile(r"#(REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
# Data frames write 1 as 1.0 in any column that has a gap.
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0")


@dataclass(frozen=True, slots=True)
class Record:
    """What one row says about the image called `name`."""

    line: int
    name: str
    findings: tuple[str, ...]
    patient: str | None
    part: Part | None
    cells: list[str]
    ticks: dict[str, list[str]] | None


@dataclass(frozen=True)
class LabelTable:
    """A table's records; `others` gives the place in `Record.cells` of each further column."""

    path: Path
    records: list[Record]
    has_labels: bool
    others: dict[str, int]


def read_label_table(path: Path, named: Named) -> LabelTable:
    """Read a label table and check every value that can be checked without the images."""
    table = read_table(path, named.score)
    columns = choose_columns(table, named)
    names, labels, patients, splits = (
        [""] * len(table.rows) if at is None else table.column(at)
        for at in (columns.path, columns.label, columns.patient, columns.split)
    )
    if not any(names):
        raise CxrflowError(
            f"{path}: the column {table.header[columns.path]!r} is empty. "
            "Fill in the file names, or name another column with --path-column."
        )
    for ids in (names, patients):
        _refuse(
            table,
            ids,
            _ROUNDED,
            "is an id that a spreadsheet rounded. Format the column as text and enter it again.",
        )
    for cells in (labels, patients):
        _refuse(table, cells, _FORMULA_ERROR, "is a formula's error. Correct or empty the cell.")
    findings = _findings(set(labels))
    known = {cell: known_patient(_whole(cell)) for cell in set(patients)}
    parts = _parts(table, splits)
    wide = {name: columns.others[name] for name in sorted(columns.findings, key=fold)}
    meanings = {cell: tick(cell) for at in wide.values() for cell in set(table.column(at))}

    def ticks(cells: list[str]) -> dict[str, list[str]] | None:
        lists = {s: [n for n, at in wide.items() if meanings[cells[at]] == s] for s in STATEMENTS}
        return lists if wide else None

    records = [
        Record(line, name, findings[label], known[patient], parts[split], cells, ticks(cells))
        for line, name, label, patient, split, cells in zip(
            table.lines, names, labels, patients, splits, table.rows, strict=True
        )
    ]
    return LabelTable(path, records, columns.label is not None or bool(wide), columns.others)


def merge(path: Path, records: Sequence[Record]) -> Record:
    """The one record of an image. Further rows may repeat it or fill its gaps, not contradict."""
    merged = records[0]
    if len(records) == 1:
        return merged
    for field in ("findings", "patient", "part"):
        given = [(record, value) for record in records if (value := getattr(record, field))]
        for record, value in given:
            first, expected = given[0]
            if value != expected:
                hint = " (write several findings as A|B)" if field == "findings" else ""
                raise CxrflowError(
                    f"{path}, line {record.line}: {record.name!r} has the {field} {_show(value)}, "
                    f"but line {first.line} gives that image {_show(expected)}. "
                    f"Keep one row for it{hint}."
                )
        if given:
            merged = replace(merged, **{field: given[0][1]})
    return merged


def _show(value: str | tuple[str, ...]) -> str:
    return repr(value if isinstance(value, str) else "|".join(value))


def _whole(cell: str) -> str:
    found = _WHOLE_FLOAT.fullmatch(cell)
    return found[1] if found else cell


def _refuse(table: TextTable, cells: list[str], fault: re.Pattern[str], message: str) -> None:
    if cell := next(filter(fault.fullmatch, cells), None):
        raise CxrflowError(
            f"{table.path}, line {table.lines[cells.index(cell)]}: {cell!r} {message}"
        )


def _findings(cells: set[str]) -> dict[str, tuple[str, ...]]:
    pieces = {
        cell: [_whole(piece.strip()) for piece in cell.split("|") if fold(piece) not in _MISSING]
        for cell in cells
    }
    spellings = class_spellings(name for names in pieces.values() for name in names)
    return {
        cell: tuple(sorted({spellings[name] for name in names}, key=fold))
        for cell, names in pieces.items()
    }


def _parts(table: TextTable, cells: list[str]) -> dict[str, Part | None]:
    parts = {cell: part_named(cell) for cell in dict.fromkeys(cells)}
    for cell, part in parts.items():
        if part is None and fold(cell) not in _MISSING:
            raise CxrflowError(
                f"{table.path}, line {table.lines[cells.index(cell)]}: {cell!r} is not a part of a "
                'split. Write train, validation or test, or give --split-column "" to ignore it.'
            )
    return parts
