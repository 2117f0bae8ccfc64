"""Register a source's images and labels as a dataset."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from cxrflow.data import datasets, entries
from cxrflow.data.entries import Change
from cxrflow.data.labels.labelling import Labeller, LabelOptions
from cxrflow.data.sources.files import FORGOTTEN_ERROR, Source, identify
from cxrflow.data.splits.cohort import conflicting_copies
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.graph.steps import Step
from cxrflow.locations import local_copy
from cxrflow.options import LABEL_FILES
from cxrflow.store import schemas


@dataclass(frozen=True)
class ClassCount:
    images: int
    with_patient: int


@dataclass(frozen=True)
class IngestResult:
    """``new`` to ``skipped`` count this source's files; from ``classes`` on, the whole dataset."""

    dataset: str
    new: int
    known: int
    refused: int
    skipped: int
    refusals: list[dict[str, str]]
    removed: int
    changes: list[Change]
    label_table: str | None
    rows_without_file: int
    files_without_row: int
    classes: dict[str, ClassCount]
    unlabelled: int
    several_findings: int
    copies: int
    conflicting_copies: list[list[str]]
    """For each picture whose copies disagree on the label, the paths."""
    patients_in_other_datasets: dict[str, int]


Preview = Callable[[str, list[dict[str, Any]]], Sequence[Step]]
"""Sees a dataset's name and entries before any decoding. It may refuse them by raising, and
returns the steps that it would like from the same decode."""


def ingest(
    job: Job,
    source: Source,
    dataset: str | None,
    options: Mapping[str, str],
    reset_labels: bool,
    preview: Preview | None = None,
) -> IngestResult:
    store, root = job.store, source.listing.root
    name = dataset or datasets.default_name(store, source.path)
    options, labeller = _labeller(job, name, source, options, reset_labels)
    files = identify(job, source)
    paths = files.rows["path"].to_pylist()
    labelling = labeller.label(root, paths, {})
    wanted: Sequence[Step] = []
    if preview is not None:
        others = entries.of_other_sources(store, name, source)
        wanted = preview(name, others + entries.entry_rows(name, labelling, files))

    seen = store[schemas.IMAGES].find(files.rows["image_id"], ["image_id"])["image_id"].is_valid()
    files = files.after(compute(job, files.by_id(), wanted, "Decoding"))
    headers = store[schemas.IMAGES].find(files.rows["image_id"], ["patient_id"])["patient_id"]
    if headers.null_count < len(headers):
        by_path = {path: id_ for path, id_ in zip(paths, headers.to_pylist(), strict=True) if id_}
        labelling = labeller.label(root, paths, by_path)

    name = datasets.claim_name(store, source.path, dataset)
    rows = entries.entry_rows(name, labelling, files)
    forgotten = {file["path"] for file in files.refused() if file["error"] == FORGOTTEN_ERROR}
    entries.save_source(store, name, source, options, labelling, forgotten)
    changes, removed = entries.replace_entries(store, name, source, rows)
    known = pc.sum(pc.and_(seen, files.rows["error"].is_null())).as_py()
    counts = {"new": len(rows) - known, "known": known, "refused": len(paths) - len(rows)}
    job.outcome.update(dataset=name, **counts)
    return IngestResult(
        dataset=name,
        **counts,
        skipped=files.skipped,
        refusals=files.refused(),
        removed=removed,
        changes=changes,
        label_table=options.get("table"),
        rows_without_file=len(labelling.rows_without_file),
        files_without_row=len(labelling.files_without_row),
        **_describe(job, name),
    )


def _labeller(
    job: Job, dataset: str, source: Source, given: Mapping[str, str], reset: bool
) -> tuple[dict[str, str], Labeller]:
    options = {} if reset else entries.remembered_options(job.store, dataset, source.path)
    options |= given
    try:
        with ExitStack() as copies:
            fields: dict[str, Any] = {
                name: copies.enter_context(local_copy(value)) if name in LABEL_FILES else value
                for name, value in options.items()
            }
            return options, Labeller(LabelOptions(**fields))
    except CxrflowError as error:
        if options == given:
            raise
        raise CxrflowError(
            f"{error}\nLabel options were carried over from the last ingest of this source; "
            "--reset-labels drops them."
        ) from error


def _describe(job: Job, dataset: str) -> dict[str, Any]:
    stored = datasets.read_entries(job.store, dataset)
    members = datasets.as_members(stored)
    copies = datasets.dataset_copies(job.store, dataset, members)
    conflicts = conflicting_copies(members, copies) if members else []
    picture = {image: number for number, images in enumerate(conflicts) for image in images}
    paths: list[list[str]] = [[] for _ in conflicts]
    for entry in stored:
        if entry["image_id"] in picture:
            paths[picture[entry["image_id"]]].append(entry["path"])

    single = {(m.findings[0], m.image_id) for m in members if len(m.findings) == 1}
    identified = {m.image_id for m in members if m.patient_id}
    sizes = Counter(name for name, _ in single)
    with_patient = Counter(name for name, image in single if image in identified)
    images = {m.image_id for m in members}
    patients = {m.patient_id for m in members if m.patient_id}
    return {
        "classes": {name: ClassCount(sizes[name], with_patient[name]) for name in sorted(sizes)},
        "unlabelled": len(images - {m.image_id for m in members if m.findings}),
        "several_findings": len({m.image_id for m in members if len(m.findings) > 1}),
        "copies": len(copies) + len(members) - len(images),
        "conflicting_copies": [sorted(group) for group in paths],
        "patients_in_other_datasets": entries.patients_in_other_datasets(
            job.store, dataset, patients
        ),
    }
