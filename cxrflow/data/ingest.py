"""Register a source's images and labels as a dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets, entries
from cxrflow.data.entries import Change
from cxrflow.data.images import STATEMENTS, ImageSet, among, counts
from cxrflow.data.labels.labelling import Labeller, Labelling, LabelOptions
from cxrflow.data.sources.files import FORGOTTEN_ERROR, Source, identify
from cxrflow.data.sources.headers import likely_images
from cxrflow.data.splits.cohort import conflicting_copies
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.locations import local_copy
from cxrflow.options import listed
from cxrflow.store import datasets as stored

_ONE_CLASS = {"label", "label_pattern"}


@dataclass(frozen=True)
class ClassCount:
    images: int
    with_patient: int


@dataclass(frozen=True)
class FindingCount:
    positive: int
    negative: int
    uncertain: int
    blank: int


@dataclass(frozen=True)
class IngestResult:
    """``new`` to ``skipped`` count this source's files; from ``classes`` on, the whole dataset."""

    dataset: str
    new: int
    known: int
    refused: int
    skipped: int
    masks: dict[str, int]
    """How many of the skipped files are masks, by the name of their folder."""
    refusals: list[dict[str, str]]
    removed: int
    changes: list[Change]
    label_table: str | None
    """The first of ``label_tables``."""
    label_tables: list[str]
    layout: str | None
    rows_without_file: int
    files_without_row: int
    classes: dict[str, ClassCount]
    """The images that have exactly one finding."""
    findings: dict[str, FindingCount]
    """Where an image has several findings or a table states each apart; otherwise empty."""
    unlabelled: int
    without_patient: int
    """Labelled images whose patient is not known."""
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
    options: dict[str, Any]
    labelling: Labelling
    files: ImageSet
    """This source's files, refused ones too."""


def scan(
    job: Job, source: Source, dataset: str | None, options: Mapping[str, Any], reset_labels: bool
) -> Scan:
    name = dataset or datasets.default_name(job.store, source.path)
    # A plain repeat must not drop the source's label table.
    carried = {} if reset_labels else stored.label_options(job.store, name, source.path)
    replaced = options.keys() | (_ONE_CLASS if _ONE_CLASS & options.keys() else set())
    carried = {key: value for key, value in carried.items() if key not in replaced}
    options, root = carried | dict(options), source.listing.root
    with _blaming(carried):
        labeller = _labeller(options)
        # Labels go by paths, so their faults can show before every file has been read.
        likely = ImageSet.of(pa.table({"path": likely_images(source.listing.files["path"])}))
        labelling = labeller.label(root, likely) if len(likely) else None
    found = identify(job, source)
    with _blaming(carried):
        unchanged = labelling is not None and found["path"].equals(likely["path"])
        labelling = labelling.of(found) if labelling and unchanged else labeller.label(root, found)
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
    tables = listed(scan.options.get("table", ()))
    return IngestResult(
        dataset=name,
        **tally,
        skipped=files.skipped,
        masks=source.masks,
        refusals=files.refusals(),
        removed=removed,
        changes=changes,
        label_table=tables[0] if tables else None,
        label_tables=tables,
        layout=labelling.layout.name if labelling.layout else None,
        rows_without_file=len(labelling.rows_without_file),
        files_without_row=len(labelling.files_without_row),
        **_describe(job, name),
    )


def _save_source(job: Job, dataset: str, scan: Scan, files: ImageSet) -> None:
    store, labelling, rowless = job.store, scan.labelling, scan.labelling.files_without_row
    forgotten = files["path"].filter(pc.equal(files["error"], FORGOTTEN_ERROR))
    unmatched = {
        "row without file": labelling.rows_without_file,
        "file without row": rowless.filter(~among(rowless, forgotten)),
    }
    stored.save_source(store, dataset, scan.source.path, scan.options, labelling.columns, unmatched)

    # A refused file has no entry, but its path is stored, and `forget` must know whose it is.
    owned = files.filter(pc.and_(files["error"].is_valid(), files["patient_id"].is_valid()))
    found = stored.find_files(store, owned["path"], "path", "image_id")
    unread = np.asarray(found["path"].is_valid()) & ~datasets.decoded(store, found["image_id"])
    owners = found.append_column("patient_id", owned["patient_id"])
    stored.remember(store, owners.filter(unread), dataset)


def _labeller(options: Mapping[str, Any]) -> Labeller:
    fields = dict(options)
    with ExitStack() as copies:
        tables = dict.fromkeys(listed(fields.pop("table", ())))
        fields["tables"] = [copies.enter_context(local_copy(table)) for table in tables]
        for name in fields.keys() & {"train_list", "test_list"}:
            fields[name] = copies.enter_context(local_copy(fields[name]))
        return Labeller(LabelOptions(**fields))


@contextmanager
def _blaming(carried: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except CxrflowError as error:
        if not carried:
            raise
        raise CxrflowError(
            f"{error}\nLabel options were carried over from the last ingest of this source; "
            "--reset-labels drops them."
        ) from error


def _images_with(files: ImageSet, column: str) -> dict[str, int]:
    """How many images have each name in a column of lists."""
    lists = files[column].combine_chunks()
    images = files.numbers[pc.list_parent_indices(lists)]
    pairs = pa.table({"name": lists.flatten(), "image": images})
    return counts(pairs.group_by(pairs.column_names).aggregate([])["name"])


def _findings(files: ImageSet) -> dict[str, FindingCount]:
    listing = np.asarray(files["negative"].is_null()) & files.labelled()
    if listing.sum() == files.labelled().sum() and files.finding_counts().max(initial=0) < 2:
        return {}
    sizes = [_images_with(files, column) for column in STATEMENTS]
    listed_in = _images_with(files.filter(listing), "findings")
    for name, positive in listed_in.items():
        sizes[1][name] = sizes[1].get(name, 0) + int(files.any_file(listing).sum()) - positive
    names = sorted({name for size in sizes for name in size})
    return {name: FindingCount(*(size.get(name, 0) for size in sizes)) for name in names}


def _describe(job: Job, dataset: str) -> dict[str, Any]:
    files = datasets.read_dataset(job.store, dataset)
    copies = datasets.dataset_copies(job.store, dataset, files)
    findings = files.finding_counts()
    identified = files.any_file(files["patient_id"].is_valid())
    sizes, with_patient = (
        _images_with(files.filter(chosen), "findings")
        for chosen in (findings == 1, (findings == 1) & identified[files.numbers])
    )
    labelled = files.any_file(files.labelled())

    # Two datasets' equal patient ids may be different people, so they are only reported.
    others = stored.read_entries(job.store, pc.field("dataset") != dataset, "dataset", "patient_id")
    shared = others.filter(among(others["patient_id"], files["patient_id"]))
    return {
        "classes": {n: ClassCount(sizes[n], with_patient.get(n, 0)) for n in sorted(sizes)},
        "findings": _findings(files),
        "unlabelled": int((~labelled).sum()),
        "without_patient": int((labelled & ~identified).sum()),
        "several_findings": int(files.any_file(findings > 1).sum()),
        "copies": len(copies) + len(files) - len(files.ids),
        "conflicting_copies": conflicting_copies(files, copies, "path"),
        "patients_in_other_datasets": counts(
            shared.group_by(shared.column_names, use_threads=False).aggregate([])["dataset"]
        ),
    }
