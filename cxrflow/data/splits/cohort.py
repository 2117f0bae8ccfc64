"""Which images of a dataset can be trained on, and why the others cannot."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import SEPARATOR, ImageSet, Values, among, counts, mapped, positions, ranks
from cxrflow.data.spelling import fold, is_no_finding
from cxrflow.data.splits.findings import file_targets, finding_names, is_multilabel, merged, stating
from cxrflow.data.splits.links import Links, link_images, number_pictures
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig, TaskName
from cxrflow.tasks.multilabel import UNKNOWN, MultiLabel
from cxrflow.tasks.task import MultiClass, Task

UNLABELLED = "unlabelled"
SEVERAL_FINDINGS = "several findings"
NO_KNOWN_FINDING = "no finding is known"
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

    def without(self, classes: Collection[str]) -> "Cohort":
        """The same images, in a task that lacks these classes."""
        task = replace(self.task, classes=tuple(c for c in self.classes if c not in classes))
        return replace(self, task=task, targets=task.targets(self.task.labels(self.targets)))


def task_of(files: ImageSet, protocol: SplitConfig, preferred: TaskName | None = None) -> TaskName:
    """The options decide, then a recipe's preference, then the labels themselves."""
    inferred: TaskName = "multilabel" if is_multilabel(files) else "multiclass"
    return protocol.asked_task or preferred or inferred


def select_cohort(files: ImageSet, copies: pa.Table, protocol: SplitConfig) -> Cohort:
    """Keep the images that are usable for the protocol's task, by default a multi-class one."""
    if not stating(files).any():
        raise CxrflowError(
            "The dataset has no labelled image. "
            "Put the images in one folder per class, or give a label table with --labels."
        )
    links = link_images(files, copies)
    task: Task
    if protocol.asked_task == "multilabel":
        task = MultiLabel(_findings(protocol.findings, finding_names(files)))
        targets, unusable = usable_findings(files, links.pictures, task.classes, protocol)
    else:
        labels, unusable = usable_labels(files, links.pictures)
        present = sorted(labels.unique().drop_null().to_pylist())
        if len(present) < 2:
            raise _too_few_classes(present, counts(first_reasons(files.ids, unusable)["reason"]))
        task = MultiClass(_classes(protocol.classes, present))
        targets = task.targets(labels)
        unusable[NOT_CHOSEN] = ~among(labels, pa.array(task.classes))
    rows = np.flatnonzero(~np.any(list(unusable.values()), axis=0))
    left_out = first_reasons(files.ids, unusable)
    return Cohort(files.ids.take(rows), targets[rows], task, left_out, files, links, rows)


def usable_findings(
    files: ImageSet, pictures: np.ndarray, names: Sequence[str], protocol: SplitConfig
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The targets (n, names) of ``files.ids``, and masks (n,) of the reasons to leave one out."""
    stated = file_targets(files, names, protocol)
    targets, _ = merged(stated, files.numbers, len(files.ids))
    _, disputed = merged(stated, pictures[files.numbers], pictures.max() + 1)
    return targets, {
        UNLABELLED: ~files.any_file(stating(files)),
        CONFLICTING_COPIES: disputed[pictures],
        NO_KNOWN_FINDING: (targets == UNKNOWN).all(axis=1),
    }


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


def plain(name: str) -> str:
    """A key under which ``Pleural_Thickening`` and ``pleural thickening`` are one name."""
    return fold(name.replace("_", " "))


def _chosen(flag: str, wanted: Sequence[str], present: list[str]) -> tuple[str, ...]:
    for name in wanted:
        if plain(name) not in map(plain, present):
            raise CxrflowError(
                f"--{flag} names {name!r}, which no usable image has. "
                f"The {flag} are: {', '.join(present)}."
            )
    return tuple(name for name in present if plain(name) in map(plain, wanted))


def _classes(wanted: Sequence[str] | None, present: list[str]) -> tuple[str, ...]:
    if len(chosen := _chosen("classes", wanted or present, present)) < 2:
        raise CxrflowError(
            "--classes must name two different classes or more. "
            f"The classes are: {', '.join(present)}."
        )
    return chosen


def _findings(wanted: Sequence[str] | None, present: list[str]) -> tuple[str, ...]:
    """The absence of findings is learned only if it is asked for."""
    wanted = wanted or [name for name in present if not is_no_finding(name)]
    if not (chosen := _chosen("findings", wanted, present)):
        raise CxrflowError(f"The dataset names no finding to learn, only {', '.join(present)}.")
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
