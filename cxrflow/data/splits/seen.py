"""What a model has seen: its saved fit, and those images' copies, patients and studies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets
from cxrflow.data.identity import as_seen_from, owners_of
from cxrflow.data.images import ImageSet, Values, among, counts, look_up, mapped, positions
from cxrflow.data.patients import well_known_patient
from cxrflow.data.splits.cohort import Cohort, first_reasons
from cxrflow.data.splits.links import Links, link_images
from cxrflow.data.splits.mapping import targets_in
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig
from cxrflow.store.directory import Store
from cxrflow.store.splits import read_split
from cxrflow.tasks.task import Task

SEEN, SEEN_COPY, SEEN_PATIENT = "trained on", "copy trained on", "patient trained on"

DatasetImages = tuple[str | None, pa.Array]
"""Distinct image ids, after the name of the dataset that they came from if this store has it."""


@dataclass(frozen=True)
class SavedFit:
    """The images of the fit that became a model, or some of them, in order of id."""

    rows: pa.Table
    """image_id, part, label and group_id. The last two are null for an image that only the
    starting model saw, and for all of an imported model's."""
    task: Task

    @classmethod
    def read(cls, store: Store, split: str, task: Task) -> "SavedFit":
        return cls(read_split(store, split, repeat=0, fold=0).sort_by("image_id"), task)

    def __len__(self) -> int:
        return len(self.rows)

    def seen(self) -> "SavedFit":
        return SavedFit(self.rows.filter(pc.not_equal(self.rows["part"], "test")), self.task)

    def labelled(self, *parts: str) -> "SavedFit":
        """The images of these parts that have targets and groups."""
        chosen = pc.and_(
            pc.is_in(self.rows["part"], pa.array(parts)), self.rows["label"].is_valid()
        )
        return SavedFit(self.rows.filter(chosen), self.task)

    def find(self, ids: Values | Sequence[str]) -> pa.Table:
        """A row for each id, all null for an image that is not among these."""
        ids = ids if isinstance(ids, pa.ChunkedArray) else pa.array(ids, pa.string())
        return look_up(self.rows, "image_id", ids)

    @property
    def ids(self) -> pa.Array:
        return self.rows["image_id"].combine_chunks()

    @property
    def targets(self) -> np.ndarray:
        return self.task.targets(self.rows["label"])

    @property
    def groups(self) -> np.ndarray:
        return self.rows["group_id"].to_numpy()


@dataclass(frozen=True)
class Unseen:
    """The usable images of a dataset that no model saw, with targets in the models' classes."""

    ids: pa.Array
    targets: np.ndarray
    groups: np.ndarray
    left_out: dict[str, int]


def unseen_images(
    store: Store,
    dataset: str,
    seen: Sequence[DatasetImages],
    task: Task,
    mapping: Mapping[str, str],
    same_patients: bool,
    protocol: SplitConfig,
) -> Unseen:
    """Leave out the ``seen`` images, their copies, patients and studies."""
    files = datasets.identified(store, datasets.read_dataset(store, dataset))
    trained = ImageSet.of([])
    for origin, ids in seen:
        more = _files_of(store, origin, ids)
        if not same_patients and origin != dataset:
            # A public dataset's file name is one person everywhere.
            named = _named_patients(more)
            more = as_seen_from(files, more, named.filter(among(named, _named_patients(files))))
        trained += more

    links = _link(store, files + trained)
    rows = positions(files.ids, links.ids)
    targets, unusable = targets_in(task, files, links.pictures[rows], mapping, protocol)
    ties = [tied[rows] for tied in links.ties_to(trained.ids)]
    closest_first = dict(zip((SEEN, SEEN_COPY, SEEN_PATIENT), ties, strict=True))
    reasons = first_reasons(files.ids, closest_first | unusable)
    kept, left_out = ~among(files.ids, reasons["image_id"]), counts(reasons["reason"])
    if not kept.any():
        listing = "; ".join(f"{count:,} {text}" for text, count in left_out.items())
        raise CxrflowError(
            f"No image of {dataset} is left to test on ({listing}). Use new, labelled data."
        )
    return Unseen(files.ids.filter(kept), targets[kept], links.groups()[rows[kept]], left_out)


def tied_to(store: Store, cohort: Cohort, protocol: SplitConfig, seen: pa.Array) -> np.ndarray:
    """A mask over the cohort: the ``seen`` images, their copies, patients and studies."""
    links = _link(store, cohort.files + as_seen_from(cohort.files, _files_of(store, None, seen)))
    return links.under(protocol).ties_to(seen)[-1][positions(cohort.ids, links.ids)]


def copies_of(store: Store, ids: pa.Array, candidates: pa.Array) -> np.ndarray:
    """Which ``candidates`` are one picture with any of ``ids``."""
    links = _link(store, _bare(ids) + _bare(candidates))
    return links.ties_to(ids)[1][positions(candidates, links.ids)]


def patients_of(store: Store, seen: DatasetImages, tested: DatasetImages) -> dict[str, set[str]]:
    """Keys for each image's patients, which two images share if they may be of one person."""
    files = _files_of(store, *seen) + _files_of(store, *tested)
    pairs, patients = owners_of(files)
    images, owners = pairs.T
    # A study on both sides shows a leak, but one on a single side rules none out.
    shared = np.intersect1d(*(owners[among(files.ids, ids)[images]] for _, ids in (seen, tested)))
    images, owners = pairs[(owners < patients) | np.isin(owners, shared)].T
    keys = defaultdict(set)
    for image, owner in zip(files.ids.take(images).to_pylist(), owners.tolist(), strict=True):
        keys[image].add(str(owner))
    return keys


def _bare(ids: pa.Array) -> ImageSet:
    return ImageSet.of(pa.table({"image_id": ids}))


def _files_of(store: Store, dataset: str | None, ids: pa.Array) -> ImageSet:
    """``ids`` as identified files of the dataset, which some may have left."""
    listed = datasets.read_dataset(store, dataset)
    files = datasets.identified(store, listed + _bare(ids.filter(~among(ids, listed["image_id"]))))
    return files.filter(among(files["image_id"], ids))


def _link(store: Store, files: ImageSet) -> Links:
    """Link files that may be of several datasets, with a fresh search for copies."""
    decoded = files.ids.filter(datasets.decoded(store, files.ids))
    return link_images(files, datasets.copies_among(store, decoded))


def _named_patients(files: ImageSet) -> Values:
    patients = files["patient_id"]
    return patients.filter(pc.equal(patients, mapped(files["path"], well_known_patient)))
