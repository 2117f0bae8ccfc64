"""Work out which columns of a label table hold paths, labels, patients and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from cxrflow.data.images import counts
from cxrflow.data.labels.tables import TextTable
from cxrflow.data.labels.values import BLANK, MISSING, NEGATIVE, POSITIVE, value_of
from cxrflow.data.spelling import Part, fold, is_no_finding, part_named, squeeze
from cxrflow.errors import CxrflowError

_NUMBER = "(id|uid|instanceuid|no|number)?"
PATIENT = re.compile(r"(patient|subject|person)(id|no|number)?|patid|pid|mrn")
GROUP = re.compile(
    rf"(series|study|exam|case|accession){_NUMBER}|(folder|dir|directory)(name|path)?"
    rf"|{PATIENT.pattern}"
)
"""Headers of keys that several images can share."""

# Matched against squeezed headers. A later pattern counts only where no earlier one fits.
_HEADERS = {
    "path": [
        r"(image|img|file|imagefile|dicom|xray)(path|name|id|index)?|(rel|relative|full)?path"
        r"|fname|(sop)?instanceuid|(sop|image)uid",
        r"id|uid|name",
        rf"series{_NUMBER}",
        rf"(study|exam|case){_NUMBER}",
        GROUP.pattern,
    ],
    "label": [
        r"(finding|class)?labels?|findings?|class(name|es)?|diagnosis|dx|category|target"
        r"|pathology|disease|condition|groundtruth"
    ],
    "patient": [PATIENT.pattern],
    "split": [r"(data|dataset)?split"],
}
_MAYBE_SPLIT = re.compile(r"(sub|data)?set(id|name)?|part|partition|phase|usage|fold")
_VALUE = re.compile(r"value|present|presence|certainty|assertion")
# Columns that describe an image, and that nobody would take for its label.
_DESCRIPTIVE = re.compile(
    r"|(patient)?(age|sex|gender)|view(position)?|projection|modality|site|hospital|manufacturer"
    r"|(study|series)(id|uid|instanceuid)|(study)?(date|time)|width|height|rows|columns"
    r"|(is)?(male|female|frontal|lateral|portable)|frontallateral|appa|k?fold|unnamed\d*|index|id"
    r"|followup"
)


@dataclass(frozen=True)
class Named:
    """The headers that the user named. An empty one says that the table has no such column."""

    path: str | None
    label: str | None
    patient: str | None
    split: str | None

    def score(self, cells: Sequence[str]) -> int:
        """How many of the four roles these cells would fill as a header."""
        return sum(
            bool(headed(cells, name) if name is not None else _usual(cells, role, set()))
            for role, name in vars(self).items()
        )


@dataclass(frozen=True)
class Columns:
    """The position of each role's column, and of the others by a name that is unique."""

    path: int
    label: int | None
    patient: int | None
    split: int | None
    others: dict[str, int]


def choose_columns(table: TextTable, named: Named) -> Columns:
    """Give each role its column, or say which flag would settle the matter."""
    chosen: dict[str, int | None] = {}
    # Named columns go first, so that a guess does not take one of them.
    for role, name in sorted(vars(named).items(), key=lambda item: item[1] is None):
        # Where each patient has one image, one column can be both the path and the patient.
        taken = {at for other, at in chosen.items() if {role, other} != {"path", "patient"}}
        chosen[role] = _choose(table, role, name, taken)
    if (path := chosen["path"]) is None:
        raise CxrflowError(
            f"{table.path} has no usual header for the image files among {quote(table.header)}. "
            "Name one with --path-column, or add a header row if there is none."
        )
    roles = {at for role, at in chosen.items() if role != "path"}
    is_group = GROUP.fullmatch(squeeze(table.header[path]))
    others = _other_columns(table, roles if is_group else roles | {path})
    return Columns(path, chosen["label"], chosen["patient"], chosen["split"], others)


def headed(header: Sequence[str], name: str) -> list[int]:
    """The columns with this header: as written or, failing that, in another spelling."""
    for key in (str, fold, squeeze):
        if key(name) and (found := [at for at, c in enumerate(header) if key(c) == key(name)]):
            return found
    return []


def _usual(header: Sequence[str], role: str, taken: set[int | None]) -> list[int]:
    free = {at: squeeze(cell) for at, cell in enumerate(header) if at not in taken}
    found = ([at for at in free if re.fullmatch(form, free[at])] for form in _HEADERS[role])
    return next(filter(None, found), [])


def _choose(table: TextTable, role: str, name: str | None, taken: set[int | None]) -> int | None:
    found = _usual(table.header, role, taken) if name is None else headed(table.header, name)
    if name and not found:
        raise CxrflowError(
            f"{table.path} has no column {name!r}. "
            f"Give --{role}-column one of {quote(table.header)}."
        )
    if name is None and not found:
        free = [at for at in range(len(table.header)) if at not in taken]
        found = _by_content(table, role, free)
    if len(found) > 1:
        headers = [table.header[at] for at in found]
        fix = f"Choose one with --{role}-column" if len(set(headers)) > 1 else "Rename all but one"
        raise CxrflowError(f"{table.path}: the {role} column could be {quote(headers)}. {fix}.")
    return found[0] if found else None


def _by_content(table: TextTable, role: str, free: list[int]) -> list[int]:
    if role == "split":
        return [at for at in free if _holds_parts(table, at)]
    if role == "path":
        return [at for at in free if table.names_images(at)]
    if role == "label" and not table.has_header:
        rest = [at for at in free if table.is_filled(at) and not _holds_parts(table, at)]
        return rest if len(rest) == 1 else []
    return []


def _few(table: TextTable, at: int) -> dict[str, int]:
    """How often each filled cell occurs, in a column that has few distinct ones."""
    if pc.count_distinct(table.columns[at]).as_py() > 32:
        return {}
    return {cell: n for cell, n in counts(table.columns[at]).items() if fold(cell) not in MISSING}


def _holds_parts(table: TextTable, at: int) -> bool:
    cells, header = _few(table, at), squeeze(table.header[at])
    parts = {cell: part for cell in cells if (part := part_in(header, cell))}
    if _MAYBE_SPLIT.fullmatch(header):
        return bool(parts)
    # In most rows, `is_valid` says that the image passed a check.
    held_out = sum(cells[cell] for cell, part in parts.items() if part == "validation")
    if header == "isvalid" and 2 * held_out > len(table):
        return False
    named = sum(cells[cell] for cell in parts)
    return len(set(parts.values())) > 1 and 2 * named > sum(cells.values())


def part_in(header: str, cell: str) -> Part | None:
    """The part that a cell names or, under a header such as `is_test`, answers for."""
    asked = part_named(squeeze(header).removeprefix("is"))
    answer = value_of(cell) if asked else None
    if answer in (POSITIVE, NEGATIVE):
        return asked if answer == POSITIVE else "test" if asked == "train" else "train"
    return part_named(cell)


def _other_columns(table: TextTable, taken: set[int | None]) -> dict[str, int]:
    others: dict[str, int] = {}
    for at, header in enumerate(table.header):
        if at not in taken and (header or table.is_filled(at)):
            name = header or f"column {at + 1}"
            while name in others:
                name = f"{name} ({at + 1})"
            others[name] = at
    return others


def _unexplained(table: TextTable, columns: Columns) -> dict[str, int]:
    return {
        name: at
        for name, at in columns.others.items()
        if at != columns.path and not _DESCRIPTIVE.fullmatch(squeeze(table.header[at]))
    }


def finding_columns(table: TextTable, columns: Columns) -> list[str]:
    """Those of the other columns that each state one finding."""
    unknown = _unexplained(table, columns) if table.has_header else {}
    cells = {name: _few(table, at) for name, at in unknown.items()}
    strays = {name: [c for c in cells[name] if value_of(c) is None] for name in unknown}
    ticked = [unknown[name] for name in unknown if cells[name] and not strays[name]]

    def belongs(name: str, at: int) -> bool:
        if strays[name]:  # A slip in a cell is to be reported, and must not hide its column.
            slips = sum(cells[name][cell] for cell in strays[name])
            return len(strays[name]) <= 2 and 2 * slips < sum(cells[name].values())
        if at in ticked or table.is_filled(at):
            return at in ticked
        return min(ticked) < at < max(ticked) or is_no_finding(name)

    found = [name for name, at in unknown.items() if ticked and belongs(name, at)]
    return found if len(found) > 1 or len(unknown) == 1 else []


def value_column(table: TextTable, columns: Columns) -> str | None:
    """In a table with a row for each finding, the column that says whether it is present."""
    for name, at in columns.others.items():
        if columns.label is None or not _VALUE.fullmatch(squeeze(name)):
            continue
        values = {value_of(cell) for cell in table.distinct(at)}
        pairs = pc.binary_join_element_wise(table.columns[columns.label], table.columns[at], "\0")
        # A number for each class would be a function of the label, in one row for each image.
        varies = len(pc.unique(pairs)) > len(table.distinct(columns.label))
        repeats = len(pc.unique(table.columns[columns.path])) < len(table)
        if values - {None, BLANK} and (varies or repeats):
            return name
    return None


def check_no_label_is_meant(table: TextTable, columns: Columns) -> None:
    """Refuse to fall back on class folders while some column might have been the label."""
    if not _unexplained(table, columns) and (columns.patient, columns.split) != (None, None):
        return
    if not table.has_header:
        first = quote([column[0].as_py() for column in table.columns])
        raise CxrflowError(
            f"{table.path} has no header, and its first row is {first}. Add a header, with commas "
            "between the columns, or name the labels as in --label-column 'column 2'."
        )
    raise CxrflowError(
        f"{table.path} has no usual header for the labels among {quote(table.header)}. Name one "
        'with --label-column, or give --label-column "" to take classes from the folders.'
    )


def quote(headers: Sequence[str], limit: int = 24) -> str:
    shown = [repr(header[:60]) for header in headers if header]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
