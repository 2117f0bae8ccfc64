"""Give each image its findings, patient and part, from folders, tables, patterns and lists."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import patients
from cxrflow.data.images import SEPARATOR, ImageSet, counts, mapped
from cxrflow.data.labels import columns
from cxrflow.data.labels.classes import checked_classes
from cxrflow.data.labels.columns import Named
from cxrflow.data.labels.fitting import LayoutFit, fit_to_files, fit_to_tables
from cxrflow.data.labels.folders import read_folders
from cxrflow.data.labels.keys import Keys
from cxrflow.data.labels.merging import Matched, Merger
from cxrflow.data.labels.patterns import PathPattern
from cxrflow.data.labels.records import LabelTable, label_table
from cxrflow.data.labels.tables import TextTable, read_list, read_table
from cxrflow.data.layouts.spec import Layout, load_layout
from cxrflow.data.sources.names import below
from cxrflow.data.spelling import Part, class_spellings, tidy
from cxrflow.errors import CxrflowError

_AGREEING = 0.9


@dataclass(frozen=True)
class LabelOptions:
    """Where labels come from. A column of None is found by its header; "" means there is none."""

    tables: Sequence[Path] = ()
    layout: str | None = None
    label: str | None = None
    label_pattern: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    patient_column: str | None = None
    split_column: str | None = None
    patient_pattern: str | None = None
    train_list: Path | None = None
    test_list: Path | None = None


@dataclass(frozen=True)
class Labelling:
    """What is asserted of each file, the names that fit no file, and the other columns."""

    files: ImageSet
    """With only the patient ids that a table or the pattern gives."""
    rows_without_file: pa.Array
    files_without_row: pa.Array
    columns: list[str]
    layout: Layout | None

    def identified(self, header_patients: Sequence[str | None] = ()) -> ImageSet:
        """The files, with further patient ids from each one's DICOM header or else its path."""
        if not self.files["patient_id"].null_count:
            return self.files
        sources = [
            self.files["patient_id"].to_pylist(),
            list(map(patients.header_patient, header_patients)),
            patients.named_patients(self.files["path"].to_pylist(), self.layout),
        ]
        ids = patients.reconcile([sources[0], *filter(any, sources[1:])])
        return self.files.with_columns(patient_id=pa.array(ids, pa.string()))

    def of(self, files: ImageSet) -> "Labelling":
        """The same labels for the same paths, now that their files have been read."""
        known = self.files.with_columns(image_id=files["image_id"], error=files["error"])
        return replace(self, files=replace(known, skipped=files.skipped))


class Labeller:
    """Labels images. Construction reads and checks the options, so that faults show early."""

    def __init__(self, options: LabelOptions) -> None:
        self._options = options
        self._named = named = Named(
            options.path_column, options.label_column, options.patient_column, options.split_column
        )
        if options.label and options.label_pattern:
            raise CxrflowError("--label and --label-pattern each give the class. Keep one.")
        self._class_given = options.label is not None or bool(options.label_pattern)
        self._label_pattern = PathPattern.of("label", options.label_pattern)
        self._patient_pattern = PathPattern.of("patient", options.patient_pattern)

        given = [read_table(path, named.score) for path in dict.fromkeys(options.tables)]
        self._fit = self._fitted(given)
        used = self._fit.used if self._fit else []
        self._tables = self._read([table for table in given if table not in used])
        lists: dict[Part, Path | None] = {"train": options.train_list, "test": options.test_list}
        self._lists = [(part, path, read_list(path)) for part, path in lists.items() if path]
        for part, path, names in self._lists:
            if not names:
                raise CxrflowError(f"{path} is empty. --{part}-list needs one file name a line.")

    def _fitted(self, given: list[TextTable]) -> LayoutFit | None:
        layout = self._options.layout
        if layout and layout != "none":
            fit = LayoutFit.of(load_layout(layout), given)
            fit.check(given)
            return fit
        for role, name in vars(self._named).items():
            if name and not given:
                raise CxrflowError(f"--{role}-column needs a table. Give one with --labels.")
        # Whoever names a column means the table as it is written.
        as_written = layout is not None or any(vars(self._named).values())
        return None if as_written or not given else fit_to_tables(given)

    def _read(self, tables: list[TextTable]) -> list[LabelTable]:
        """A column that the user names need only be in one of the tables."""
        chosen = []
        for table in tables:
            elsewhere = {
                role: "" if role == "label" else None
                for role, name in vars(self._named).items()
                if name and not columns.headed(table.header, name)
                if self._fit or any(columns.headed(other.header, name) for other in tables)
            }
            chosen.append(columns.choose_columns(table, replace(self._named, **elsewhere)))
        both = list(zip(tables, chosen, strict=True))
        settled = (
            self._options.label or self._label_pattern or self._named.label is not None or self._fit
        )
        findings: set[str] = set()
        if not settled and all(own.label is None for own in chosen):
            findings = {name for pair in both for name in columns.finding_columns(*pair)}
            for pair in [] if findings or self._class_given else both:
                columns.check_no_label_is_meant(*pair)
        return [label_table(t, own, [n for n in own.others if n in findings]) for t, own in both]

    def label(self, root: str, files: ImageSet) -> Labelling:
        """Label files that all lie under `root`."""
        paths = files["path"].combine_chunks()
        names = below(root, paths)
        relative = names.to_pylist()
        by_pattern = self._patient_pattern.find(relative) if self._patient_pattern else []
        by_pattern = list(map(patients.known_patient, by_pattern))
        fit, tables = self._with_layout(names)
        layout = fit.layout if fit else None
        keys = Keys(
            root, relative, lambda: by_pattern or patients.named_patients(paths.to_pylist(), layout)
        )
        matched = keys.match(tables)
        merger = Merger(matched, len(paths))

        owners = merger.fact("patient")
        if by_pattern:
            owners = pa.array(patients.reconcile([by_pattern, owners.to_pylist()]), pa.string())
        folders = read_folders(relative)
        classes = [name for name, _ in folders]
        in_folders = pa.array([part for _, part in folders], pa.string())
        stating = [table.table.path for table in tables if table.statements]
        if stating and (self._options.label or self._label_pattern):
            raise CxrflowError(
                f"Both {stating[0]} and --label{'-pattern' * bool(self._label_pattern)} give the "
                'class. Keep one, or give --label-column "" to use the table for the rest.'
            )
        statements = merger.statements() if stating else {}
        unasked = not self._fit and not self._tables
        if not stating or (unasked and _agree(classes, statements["findings"])):
            statements = {"findings": _as_lists(self._classes(root, relative, classes, owners))}
        others, cells = merger.other_columns()
        labelled = files.with_columns(
            **statements,
            patient_id=owners,
            part=pc.coalesce(self._listed(keys, len(paths)), merger.fact("part"), in_folders),
            columns=cells,
            boxes=merger.fact("boxes"),
        )
        rowless = paths.filter(~merger.has_row()) if tables else paths[:0]
        fileless = pa.chunked_array(map(_rows_without_file, matched), pa.string()).combine_chunks()
        return Labelling(labelled, fileless, rowless, others, layout)

    def _with_layout(self, relative: pa.Array) -> tuple[LayoutFit | None, list[LabelTable]]:
        fit = self._fit
        if not (fit or self._tables or self._class_given or self._options.layout is not None):
            fit = fit_to_files(relative)
        if fit is None:
            return None, self._tables
        fit.check_files(relative)
        return fit, [fit.select(relative, self._named), *self._tables]

    def _classes(
        self, root: str, relative: list[str], folders: list[str | None], owners: pa.Array
    ) -> Sequence[str | None]:
        if self._label_pattern:
            return self._label_pattern.find(relative)
        if self._options.label is not None:
            return [tidy(self._options.label) or None] * len(relative)
        return checked_classes(root, relative, folders, owners)

    def _listed(self, keys: Keys, count: int) -> pa.Array:
        parts: list[Part | None] = [None] * count
        for part, path, names in self._lists:
            for file, rows in keys.index.match(path, names).items():
                if parts[file] not in (None, part):
                    line, name = names[rows[0]]
                    raise CxrflowError(
                        f"{path}, line {line}: {name!r} is in both --train-list and --test-list. "
                        "Remove it from one."
                    )
                parts[file] = part
        return pa.array(parts, pa.string())


def _as_lists(classes: Sequence[str | None]) -> pa.ListArray:
    names = pa.array(classes, pa.string())
    offsets = np.append(0, np.cumsum(names.is_valid())).astype(np.int32)
    spelling = class_spellings(filter(None, set(classes)))
    return pa.ListArray.from_arrays(offsets, mapped(names.drop_null(), spelling.get))


def _agree(folders: list[str | None], findings: pa.Array) -> bool:
    """Whether someone has sorted the files by a layout's classes, and perhaps corrected a few."""
    if None in folders or len(set(folders)) < 2:
        return False
    labels = pc.binary_join(findings, SEPARATOR)
    pairs = counts(pc.binary_join_element_wise(pa.array(folders), labels, "/"))
    largest = {pair.partition("/")[0]: pairs[pair] for pair in sorted(pairs, key=pairs.__getitem__)}
    sorted_by_class = len(largest) == len(pc.unique(labels.filter(pc.not_equal(labels, ""))))
    return sorted_by_class and sum(largest.values()) >= _AGREEING * len(folders)


def _rows_without_file(matched: Matched) -> pa.Array:
    table = matched.labels.table
    left = np.bincount(matched.rows, minlength=len(table)) == 0
    lines = pa.array(table.lines[left]).cast(pa.string())
    nameless = pc.binary_join_element_wise("(no name on line ", lines, ")", "")
    return pc.coalesce(table.filled(matched.labels.key).filter(left), nameless)
