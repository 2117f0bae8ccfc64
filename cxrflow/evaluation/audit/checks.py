"""Checks for leakage between training and test."""

from collections.abc import Sequence
from dataclasses import dataclass

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.records import Check

NOTHING = "Nothing to do."
MORE_IMAGES = "Add images of more patients to each class, then evaluate again."


@dataclass(frozen=True)
class LabelledImage:
    """An image's classes and the patients that it is ascribed to: none where that is unknown."""

    classes: tuple[str, ...]
    patients: frozenset[str]


def patient_overlap(train: Sequence[LabelledImage], test: Sequence[LabelledImage]) -> Check:
    """Whether a test image's patient is also in training."""
    name = "patient_overlap"
    if not train or not test:
        detail = "There are no training images or no test images to compare."
        return Check(name, "not_checked", None, detail, MORE_IMAGES)
    trained = {patient for image in train for patient in image.patients}
    leaked = sum(not trained.isdisjoint(image.patients) for image in test)
    if leaked:
        detail = f"{leaked:,} of {len(test):,} test images are of a patient seen in training."
        advice = "Train again with --split-by patient, and with --resplit if the split was given."
        return Check(name, "fail", leaked / len(test), detail, advice)

    images = [*train, *test]
    unknown = sum(not image.patients for image in images)
    if not unknown:
        detail = f"None of the {len(test):,} test images is of a patient seen in training."
        return Check(name, "pass", 0.0, detail, NOTHING)
    detail = f"{unknown:,} of {len(images):,} images have no patient id"
    bare = {name for image in images for name in image.classes}
    bare -= {name for image in images if image.patients for name in image.classes}
    if unknown < len(images):
        detail += f", including all of {', '.join(sorted(bare))}" if bare else ""
        detail += "; among the rest, no patient is on both sides"
    advice = "Give every image a patient id, as in a column of the label table, and train again."
    return Check(name, "not_checked", None, f"{detail}.", advice)


def duplicate_overlap(test_images: int, with_copy_in_training: int | None) -> Check:
    """Whether a test image has a copy in training. None if they could not be compared."""
    name, copies = "duplicate_overlap", with_copy_in_training
    if not 0 <= (copies or 0) <= test_images:
        raise CxrflowError(f"{copies} of {test_images} test images cannot have a copy.")
    if copies is None or not test_images:
        detail = "The test images could not be compared with the training images."
        advice = "Evaluate in a store that holds both the training images and the test images."
        return Check(name, "not_checked", None, detail, advice)
    if copies:
        detail = f"{copies:,} of {test_images:,} test images have a copy in training."
        advice = "Remove the copies, or train again with --resplit to keep them on one side."
        return Check(name, "fail", copies / test_images, detail, advice)
    detail = f"None of the {test_images:,} test images has a copy in training."
    return Check(name, "pass", 0.0, detail, NOTHING)
