"""Which images of a dataset can be trained on, and why the others cannot."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cxrflow.data.members import Member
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
    """The n trainable images: sorted `ids`, and `labels` (n,) that index the sorted `classes`.

    `members` and `links` cover the whole dataset, since an image that is left out can still tie
    two others together. `rows` (n,) places `ids` in `links.ids`.
    """

    ids: list[str]
    targets: np.ndarray
    task: Task
    left_out: dict[str, str]
    members: tuple[Member, ...]
    links: Links
    rows: np.ndarray

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes


def select_cohort(
    members: Sequence[Member], copies: Sequence[tuple[str, str]], classes: tuple[str, ...] | None
) -> Cohort:
    """Keep the images that have one undisputed finding, among `classes` if those are given."""
    if not any(member.findings for member in members):
        raise CxrflowError(
            "The dataset has no labelled image. "
            "Put the images in one folder per class, or give a label table with --labels."
        )
    links = link_images(members, copies)
    label, left_out = single_labels(members, links)
    present = sorted(set(label.values()))
    if len(present) < 2:
        raise _too_few_classes(present, left_out.values())
    names = present if classes is None else _choose(classes, present)
    number = {name: index for index, name in enumerate(names)}
    left_out |= {image: NOT_CHOSEN for image, name in label.items() if name not in number}
    rows = [row for row, image in enumerate(links.ids) if image not in left_out]
    ids = [links.ids[row] for row in rows]
    labels = np.array([number[label[image]] for image in ids], np.int64)
    return Cohort(
        ids, labels, MultiClass(tuple(names)), left_out, tuple(members), links, np.array(rows)
    )


def single_labels(members: Sequence[Member], links: Links) -> tuple[dict[str, str], dict[str, str]]:
    """The label of each image that has one undisputed finding, and why each other has none."""
    disputed = {
        image for images in _conflicts(members, links.ids, links.pictures) for image in images
    }
    findings = {member.image_id: member.findings for member in members if member.findings}
    label, left_out = {}, {}
    for image in links.ids:
        if image not in findings:
            left_out[image] = UNLABELLED
        elif image in disputed:
            left_out[image] = CONFLICTING_COPIES
        elif len(set(findings[image])) > 1:
            left_out[image] = SEVERAL_FINDINGS
        else:
            label[image] = findings[image][0]
    return label, left_out


def conflicting_copies(
    members: Sequence[Member], copies: Sequence[tuple[str, str]]
) -> list[list[str]]:
    """The sorted, labelled image ids of each picture whose files disagree on the findings.

    A list has a single id when the files that disagree are byte for byte the same.
    """
    ids = sorted({member.image_id for member in members})
    return _conflicts(members, ids, number_pictures(ids, copies))


def _conflicts(members: Sequence[Member], ids: list[str], pictures: np.ndarray) -> list[list[str]]:
    picture = dict(zip(ids, pictures.tolist(), strict=True))
    labelled = [(picture[member.image_id], member) for member in members if member.findings]
    first: dict[int, tuple[str, ...]] = {}
    disputed = {
        number
        for number, member in labelled
        if set(first.setdefault(number, member.findings)) != set(member.findings)
    }
    images = defaultdict(set)
    for number, member in labelled:
        if number in disputed:
            images[number].add(member.image_id)
    return sorted(sorted(ids) for ids in images.values())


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


def _too_few_classes(present: list[str], reasons: Iterable[str]) -> CxrflowError:
    cause = f"The dataset has only one class, {present[0]!r}" if present else "No image is usable"
    counts = ", ".join(f"{reason}: {count}" for reason, count in sorted(Counter(reasons).items()))
    if counts:
        cause += f" (left out as {counts})"
    return CxrflowError(
        f"{cause}. Training needs two classes or more, with one finding an image: "
        "use one folder per class, or give a label table with --labels."
    )
