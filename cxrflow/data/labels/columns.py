"""Work out which columns of a label table hold paths, labels, patients and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cxrflow.data.labels.tables import TextTable
from cxrflow.data.spelling import fold, part_named, squeeze
from cxrflow.errors import CxrflowError

# Matched against squeezed headers. A vague one counts only where no usual one is present.
_USUAL = {
    "path": re.compile(
        r"(image|img|file|imagefile|dicom|xray)(path|name|id|index)?|(rel|relative|full)?path"
        r"|fname|sopinstanceuid"
    ),
    "label": re.compile(
        r"(finding|class)?labels?|findings?|class(name|es)?|diagnosis|dx|category|target"
        r"|pathology|disease|condition|groundtruth"
    ),
    "patient": re.compile(r"(patient|subject|person)(id|no|number)?|patid|pid|mrn"),
    "split": re.compile(r"(data|dataset)?split"),
}
_VAGUE = {
    "path": re.compile(r"id|uid|name"),
    "split": re.compile(r"set|subset|dataset|part|partition|phase|usage|fold"),
}
# Columns that describe an image, and that nobody would take for its label.
_DESCRIPTIVE = re.compile(
    r"|(patient)?(age|sex|gender)|view(position)?|projection|modality|site|hospital|manufacturer"
    r"|(study|series)(id|uid|instanceuid)|(study)?(date|time)|width|height|rows|columns"
)
_TICKS = {
    "findings": re.compile(r"\+?1([.,]0+)?|true|yes|y|positive|present"),
    "negative": re.compile(r"-?0([.,]0+)?|false|no|n|negative|absent"),
    "uncertain": re.compile(r"-1([.,]0+)?|uncertain|\?"),
    "blank": re.compile(r"|-|na|n/a|#n/a|nan|<na>|null|none|\\n"),
}


def tick(cell: str) -> str | None:
    """Which of an image's lists of findings a cell in a finding's own column puts it in."""
    return next((name for name, form in _TICKS.items() if form.fullmatch(fold(cell))), None)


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
            bool(_candidates(cells, role, name) or (name is None and _vague(cells, role)))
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
    findings: tuple[str, ...] = ()
    """Those of the others that each state one finding."""


def choose_columns(table: TextTable, named: Named) -> Columns:
    """Give each role its column, or say which flag would settle the matter."""
    chosen: dict[str, int | None] = {}
    # Named columns go first, so that a guess does not take one of them.
    for role, name in sorted(vars(named).items(), key=lambda item: item[1] is None):
        # Where each patient has one image, one column can be both the path and the patient.
        taken = {at for other, at in chosen.items() if {role, other} != {"path", "patient"}}
        chosen[role] = _choose(table, role, name, taken)
    if chosen["path"] is None:
        raise CxrflowError(
            f"{table.path} has no usual header for the image files among {_quote(table.header)}. "
            "Name one with --path-column, or add a header row if there is none."
        )
    others = _other_columns(table, set(chosen.values()))
    columns = Columns(chosen["path"], chosen["label"], chosen["patient"], chosen["split"], others)
    if columns.label is None and named.label is None:
        return replace(columns, findings=_finding_columns(table, columns))
    return columns


def _candidates(header: Sequence[str], role: str, name: str | None) -> list[int]:
    if name is None:
        return [at for at, cell in enumerate(header) if _USUAL[role].fullmatch(squeeze(cell))]
    for key in (str, fold, squeeze):
        if key(name) and (found := [at for at, c in enumerate(header) if key(c) == key(name)]):
            return found
    return []


def _vague(header: Sequence[str], role: str) -> list[int]:
    pattern = _VAGUE.get(role)
    return [at for at, cell in enumerate(header) if pattern and pattern.fullmatch(squeeze(cell))]


def _choose(table: TextTable, role: str, name: str | None, taken: set[int | None]) -> int | None:
    found = _candidates(table.header, role, name)
    if name and not found:
        raise CxrflowError(
            f"{table.path} has no column {name!r}. "
            f"Give --{role}-column one of {_quote(table.header)}."
        )
    if name is None:
        found = [at for at in found if at not in taken] or [
            at
            for at in _vague(table.header, role)
            if at not in taken and (role != "split" or any(map(part_named, set(table.column(at)))))
        ]
    if len(found) > 1:
        headers = [table.header[at] for at in found]
        fix = f"Choose one with --{role}-column" if len(set(headers)) > 1 else "Rename all but one"
        raise CxrflowError(f"{table.path}: the {role} column could be {_quote(headers)}. {fix}.")
    return found[0] if found else None


def _other_columns(table: TextTable, taken: set[int | None]) -> dict[str, int]:
    others: dict[str, int] = {}
    for at, header in enumerate(table.header):
        if at not in taken and (header or any(table.column(at))):
            name = header or f"column {at + 1}"
            while name in others:
                name = f"{name} ({at + 1})"
            others[name] = at
    return others


def _finding_columns(table: TextTable, columns: Columns) -> tuple[str, ...]:
    """Refuse to fall back on class folders while some column might have been the label."""
    unknown = [name for name in columns.others if not _DESCRIPTIVE.fullmatch(squeeze(name))]
    if not unknown and (columns.patient is not None or columns.split is not None):
        return ()
    values = {name: set(table.column(columns.others[name])) for name in unknown}
    ticked = [name for name, seen in values.items() if any(seen) and all(map(tick, seen))]
    if len(ticked) > 1:
        return tuple(ticked)
    raise CxrflowError(
        f"{table.path} has no usual header for the labels among {_quote(table.header)}. Name one "
        'with --label-column, or give --label-column "" to take classes from the folders.'
    )


def _quote(headers: Sequence[str], limit: int = 24) -> str:
    shown = [repr(header[:60]) for header in headers if header]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
