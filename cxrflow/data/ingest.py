"""Register a source's images and labels as a dataset."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets, entries
from cxrflow.data.entries import Change
from cxrflow.data.images import ImageSet, among, counts
from cxrflow.data.labels.labelling import Labeller, Labelling, LabelOptions
from cxrflow.data.sources.files import FORGOTTEN_ERROR, Source, identify
from cxrflow.data.splits.cohort import conflicting_copies
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.locations import local_copy
from cxrflow.options import LABEL_FILES
from cxrflow.store import datasets as stored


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


@dataclass(frozen=True)
class Scan:
    """A source that has been listed, hashed and labelled, but not yet decoded."""

    dataset: str
    images: ImageSet
    """The whole dataset as it would be, with the files of its other sources."""
    source: Source
    chosen_name: str | None
    options: dict[str, str]
    labelling: Labelling
    files: ImageSet
    """This source's files, refused ones too."""


def scan(
    job: Job, source: Source, dataset: str | None, options: Mapping[str, str], reset_labels: bool
) -> Scan:
    name = dataset or datasets.default_name(job.store, source.path)
    options, labeller = _labeller(job, name, source, options, reset_labels)
    labelling = labeller.label(source.listing.root, identify(job, source))
    files = labelling.identified()
    images = datasets.read_dataset(job.store, name, ~source.holds) + files.accepted()
    return Scan(name, images, source, dataset, options, labelling, files)


def register(job: Job, scan: Scan, wanted: Sequence[Step] = ()) -> IngestResult:
    """Decode the new images, computing ``wanted`` from the same decode, and store the dataset."""
    store, source, labelling, files = job.store, scan.source, scan.labelling, scan.files
    seen = stored.find_headers(store, files["image_id"], "image_id")["image_id"].is_valid()
    refused = compute(job, files.paths(), wanted, "Decoding").refused
    headers = stored.find_headers(store, files["image_id"], "patient_id")["patient_id"]
    if headers.null_count < len(headers):
        files = labelling.identified(headers.to_pylist())
    files = files.refusing(refused)

    name = datasets.claim_name(store, source.path, scan.chosen_name)
    _save_source(job, name, scan, files)
    accepted = files.accepted()
    changes, removed = entries.replace_entries(store, name, source, accepted)
    known = pc.sum(pc.and_(seen, files["error"].is_null())).as_py()
    tally = {"new": len(accepted) - known, "known": known, "refused": len(files) - len(accepted)}
    job.outcome.update(dataset=name, **tally)
    return IngestResult(
        dataset=name,
        **tally,
        skipped=files.skipped,
        refusals=files.refusals(),
        removed=removed,
        changes=changes,
        label_table=scan.options.get("table"),
        rows_without_file=len(labelling.rows_without_file),
        files_without_row=len(labelling.files_without_row),
        **_describe(job, name),
    )


def _save_source(job: Job, dataset: str, scan: Scan, files: ImageSet) -> None:
    store, labelling, rowless = job.store, scan.labelling, scan.labelling.files_without_row
    forgotten = files["path"].filter(pc.equal(files["error"], FORGOTTEN_ERROR))
    unmatched = {
        "row without file": labelling.rows_without_file.to_pylist(),
        "file without row": rowless.filter(~among(rowless, forgotten)).to_pylist(),
    }
    stored.save_source(store, dataset, scan.source.path, scan.options, labelling.columns, unmatched)

    # A refused file has no entry, but its path is stored, and `forget` must know whose it is.
    owned = files.filter(pc.and_(files["error"].is_valid(), files["patient_id"].is_valid()))
    found = stored.find_files(store, owned["path"], "path", "image_id")
    unread = np.asarray(found["path"].is_valid()) & ~datasets.decoded(store, found["image_id"])
    owners = found.append_column("patient_id", owned["patient_id"])
    stored.remember(store, owners.filter(unread), dataset)


def _labeller(
    job: Job, dataset: str, source: Source, given: Mapping[str, str], reset: bool
) -> tuple[dict[str, str], Labeller]:
    # A plain repeat must not drop the source's label table.
    options = {} if reset else stored.label_options(job.store, dataset, source.path)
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
    files = datasets.read_dataset(job.store, dataset)
    copies = datasets.dataset_copies(job.store, dataset, files)
    findings = files.finding_counts()
    single = pa.table(
        {
            "name": pc.list_flatten(files["findings"].filter(findings == 1)),
            "image": files.numbers[findings == 1],
        }
    )
    names, images = single.group_by(single.column_names).aggregate([]).columns
    identified = files.any_file(files["patient_id"].is_valid())[images.to_numpy()]
    sizes, with_patient = counts(names), counts(names.filter(identified))

    # Two datasets' equal patient ids may be different people, so they are only reported.
    others = stored.read_entries(job.store, pc.field("dataset") != dataset, "dataset", "patient_id")
    shared = others.filter(among(others["patient_id"], files["patient_id"]))
    return {
        "classes": {n: ClassCount(sizes[n], with_patient.get(n, 0)) for n in sorted(sizes)},
        "unlabelled": int((~files.any_file(files.labelled())).sum()),
        "several_findings": int(files.any_file(findings > 1).sum()),
        "copies": len(copies) + len(files) - len(files.ids),
        "conflicting_copies": conflicting_copies(files, copies, "path"),
        "patients_in_other_datasets": counts(
            shared.group_by(shared.column_names, use_threads=False).aggregate([])["dataset"]
        ),
    }
