"""Give each image its findings, patient and part, from folders, a table and split lists."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from cxrflow.data import patients
from cxrflow.data.images import STATEMENTS, ImageSet
from cxrflow.data.labels.columns import Named
from cxrflow.data.labels.folders import read_folders
from cxrflow.data.labels.matching import FileIndex
from cxrflow.data.labels.records import Record, merge, read_label_table
from cxrflow.data.labels.tables import read_list
from cxrflow.data.spelling import Part
from cxrflow.errors import CxrflowError


@dataclass(frozen=True)
class LabelOptions:
    """Where labels come from. A column of None is found by its header; "" means there is none."""

    table: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    patient_pattern: str | None = None
    train_list: Path | None = None
    test_list: Path | None = None


@dataclass(frozen=True)
class Labelling:
    """What is asserted of each file, the table's names that fit no file, and its other columns."""

    files: ImageSet
    """With only the patient ids that the table or the pattern gives."""
    rows_without_file: pa.Array
    files_without_row: pa.Array
    columns: list[str]

    def identified(self, header_patients: Sequence[str | None] = ()) -> ImageSet:
        """The files, with further patient ids from each one's DICOM header or else its path."""
        sources = [
            self.files["patient_id"].to_pylist(),
            list(map(patients.header_patient, header_patients)),
            list(map(patients.well_known_patient, self.files["path"].to_pylist())),
        ]
        ids = patients.reconcile([sources[0], *filter(any, sources[1:])])
        return self.files.with_columns(patient_id=pa.array(ids, pa.string()))


class Labeller:
    """Labels images. Construction reads and checks the options, so that faults show early."""

    def __init__(self, options: LabelOptions) -> None:
        named = Named(
            options.path_column, options.label_column, options.patient_column, options.split_column
        )
        for role, name in vars(named).items():
            if name and options.table is None:
                raise CxrflowError(f"--{role}-column needs a table. Give one with --labels.")
        self._table = read_label_table(options.table, named) if options.table else None
        pattern = options.patient_pattern
        self._pattern = patients.compile_pattern(pattern) if pattern else None
        lists: dict[Part, Path | None] = {"train": options.train_list, "test": options.test_list}
        self._lists = [(part, path, read_list(path)) for part, path in lists.items() if path]
        for part, path, names in self._lists:
            if not names:
                raise CxrflowError(f"{path} is empty. --{part}-list needs one file name a line.")

    def label(self, root: str, files: ImageSet) -> Labelling:
        """Label files that all lie under `root`."""
        paths = files["path"].to_pylist()
        start = len(root.rstrip("/")) + 1
        relative = [path[start:] for path in paths]
        records: dict[int, Record] = {}
        listed: dict[int, Part] = {}
        rows_without_file: list[str] = []
        if self._table or self._lists:
            index = FileIndex(root, relative)
            records, rows_without_file = self._match_table(index)
            listed = self._match_lists(index)
        rows = [records.get(file) for file in range(len(paths))]

        sources = [[row.patient if row else None for row in rows]]
        if self._pattern:
            sources.insert(0, patients.pattern_patients(self._pattern, relative))

        others = self._table.others if self._table else {}
        findings, parts, columns = [], [], []
        for file, (folder_class, folder_part) in enumerate(read_folders(relative)):
            row = rows[file]
            if self._table and self._table.has_labels:
                findings.append(row.findings if row else ())
            else:
                findings.append((folder_class,) if folder_class else ())
            parts.append(listed.get(file) or (row and row.part) or folder_part)
            cells = {name: row.cells[at] or None for name, at in others.items()} if row else {}
            columns.append(json.dumps(cells) if cells else None)
        labelled = files.with_columns(
            findings=pa.array(findings, pa.list_(pa.string())),
            patient_id=pa.array(patients.reconcile(sources), pa.string()),
            part=pa.array(parts, pa.string()),
            columns=pa.array(columns, pa.string()),
        )
        if any(row and row.ticks for row in rows):
            lists = {s: [row and row.ticks and row.ticks[s] for row in rows] for s in STATEMENTS}
            lists["findings"] = [names or [] for names in lists["findings"]]
            labelled = labelled.with_columns(
                **{s: pa.array(names, pa.list_(pa.string())) for s, names in lists.items()}
            )
        missing = [path for file, path in enumerate(paths) if self._table and file not in records]
        fileless, rowless = (pa.array(names, pa.string()) for names in (rows_without_file, missing))
        return Labelling(labelled, fileless, rowless, list(others) if records else [])

    def _match_table(self, index: FileIndex) -> tuple[dict[int, Record], list[str]]:
        """The record of each file that has one, and the names of the rows left over."""
        if self._table is None:
            return {}, []
        path, records = self._table.path, self._table.records
        matches = index.match(path, [(record.line, record.name) for record in records])
        used = {row for rows in matches.values() for row in rows}
        return (
            {file: merge(path, [records[row] for row in rows]) for file, rows in matches.items()},
            [
                record.name or f"(no name on line {record.line})"
                for row, record in enumerate(records)
                if row not in used
            ],
        )

    def _match_lists(self, index: FileIndex) -> dict[int, Part]:
        parts: dict[int, Part] = {}
        for part, path, names in self._lists:
            for file, rows in index.match(path, names).items():
                if parts.setdefault(file, part) != part:
                    line, name = names[rows[0]]
                    raise CxrflowError(
                        f"{path}, line {line}: {name!r} is in both --train-list and --test-list. "
                        "Remove it from one."
                    )
        return parts
