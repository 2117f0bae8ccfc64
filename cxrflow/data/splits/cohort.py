"""Which images of a dataset can be trained on, and why the others cannot."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import SEPARATOR, ImageSet, Values, among, counts, mapped, positions, ranks
from cxrflow.data.spelling import fold
from cxrflow.data.splits.links import Links, link_images, number_pictures
from cxrflow.errors import CxrflowError
from cxrflow.tasks.task import MultiClass, Task

UNLABELLED = "unlabelled"
SEVERAL_FINDINGS = "several findings"
NOT_CHOSEN = "class not chosen"
CONFLICTING_COPIES = "copies with conflicting labels"


@dataclass(frozen=True)
class Cohort:
    """The n trainable images: sorted `ids`, with their `targets` in the `task`.

    `files` and `links` cover the whole dataset, since an image that is left out can still tie
    two others together. `rows` (n,) places `ids` in `links.ids`.
    """

    ids: pa.Array
    targets: np.ndarray
    task: Task
    left_out: pa.Table
    """image_id and reason."""
    files: ImageSet
    links: Links
    rows: np.ndarray

    @property
    def strata(self) -> np.ndarray:
        return self.task.strata(self.targets)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes


def select_cohort(files: ImageSet, copies: pa.Table, classes: tuple[str, ...] | None) -> Cohort:
    """Keep the usable images, and of those only the ones in `classes` if they are given."""
    if not files.finding_counts().any():
        raise CxrflowError(
            "The dataset has no labelled image. "
            "Put the images in one folder per class, or give a label table with --labels."
        )
    links = link_images(files, copies)
    labels, unusable = usable_labels(files, links.pictures)
    left_out = first_reasons(files.ids, unusable)
    present = sorted(labels.unique().drop_null().to_pylist())
    if len(present) < 2:
        raise _too_few_classes(present, counts(left_out["reason"]))
    task = MultiClass(tuple(present if classes is None else _choose(classes, present)))
    chosen = among(labels, pa.array(task.classes))
    others = first_reasons(files.ids, {NOT_CHOSEN: np.asarray(labels.is_valid()) & ~chosen})
    ids, targets = files.ids.filter(chosen), task.targets(labels.filter(chosen))
    left_out = pa.concat_tables([left_out, others])
    return Cohort(ids, targets, task, left_out, files, links, np.flatnonzero(chosen))


def usable_labels(files: ImageSet, pictures: np.ndarray) -> tuple[Values, dict[str, np.ndarray]]:
    """Which images are usable with one class an image: those with one undisputed finding.

    Gives the label of each of `files.ids`, or null; and masks (n,) of the reasons for a null.
    """
    labelled = files.finding_counts() > 0
    source = np.zeros(len(files.ids), int)
    source[files.numbers[labelled]] = np.flatnonzero(labelled)
    labels = single_findings(files).take(source)
    unusable = {
        UNLABELLED: ~files.any_file(labelled),
        CONFLICTING_COPIES: _disputed(files, pictures),
        SEVERAL_FINDINGS: np.asarray(labels.is_null()),
    }
    return pc.if_else(np.any(list(unusable.values()), axis=0), None, labels), unusable


def single_findings(files: ImageSet) -> Values:
    """Each file's finding; null if it has none or several."""
    return mapped(_finding_sets(files), lambda names: None if SEPARATOR in names else names or None)


def first_reasons(ids: pa.Array, masks: Mapping[str, np.ndarray]) -> pa.Table:
    """image_id and reason for each image that is in a mask, by the first that it is in."""
    held = np.array(list(masks.values()), bool)
    rows = np.flatnonzero(held.any(axis=0))
    reasons = pa.array(list(masks)).take(held[:, rows].argmax(axis=0))
    return pa.table({"image_id": ids.take(rows), "reason": reasons})


def conflicting_copies(
    files: ImageSet, copies: pa.Table, shown: str = "image_id"
) -> list[list[str]]:
    """The labelled images of each picture whose files disagree, as sorted values of `shown`."""
    pictures = number_pictures(files.ids, copies)
    disputed = files.filter(_disputed(files, pictures)[files.numbers]).rows.sort_by("image_id")
    numbers = pictures[positions(disputed["image_id"], files.ids)].tolist()
    groups = defaultdict(set)
    for picture, value in zip(numbers, disputed[shown].to_pylist(), strict=True):
        groups[picture].add(value)
    return [sorted(values) for values in groups.values()]


def _finding_sets(files: ImageSet) -> Values:
    """Each file's findings as one string, whatever their order."""
    joined = pc.binary_join(files["findings"], SEPARATOR)
    return mapped(joined, lambda names: SEPARATOR.join(sorted(set(names.split(SEPARATOR)))))


def _disputed(files: ImageSet, pictures: np.ndarray) -> np.ndarray:
    """bool (n,): the labelled images whose picture has files that disagree on the findings."""
    labelled = files.finding_counts() > 0
    picture, stated = (
        pictures[files.numbers[labelled]],
        ranks(_finding_sets(files).filter(labelled)),
    )
    one = np.zeros(pictures.max(initial=0) + 1, int)
    one[picture] = stated
    return np.isin(pictures, picture[one[picture] != stated]) & files.any_file(labelled)


def _choose(wanted: tuple[str, ...], present: list[str]) -> list[str]:
    def plain(name: str) -> str:
        return fold(name.replace("_", " "))

    known = {plain(name) for name in present}
    listing = f"The classes are: {', '.join(present)}."
    for name in wanted:
        if plain(name) not in known:
            raise CxrflowError(f"--classes names {name!r}, which no usable image has. {listing}")
    chosen = [name for name in present if plain(name) in map(plain, wanted)]
    if len(chosen) < 2:
        raise CxrflowError(f"--classes must name two different classes or more. {listing}")
    return chosen


def _too_few_classes(present: list[str], reasons: dict[str, int]) -> CxrflowError:
    cause = f"The dataset has only one class, {present[0]!r}" if present else "No image is usable"
    if reasons:
        listing = ", ".join(f"{reason}: {count}" for reason, count in sorted(reasons.items()))
        cause += f" (left out as {listing})"
    return CxrflowError(
        f"{cause}. Training needs two classes or more, with one finding an image: "
        "use one folder per class, or give a label table with --labels."
    )
