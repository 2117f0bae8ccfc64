"""Checks for leakage between training and test, and for shortcuts that predict the class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit.fields import encode_field
from cxrflow.evaluation.audit.probes import Sample as Sample
from cxrflow.evaluation.audit.probes import kernel_probe, run_probe, tree_probe
from cxrflow.evaluation.records import Check
from cxrflow.evaluation.statistics.columns import Cells
from cxrflow.evaluation.statistics.summary import summarise
from cxrflow.tasks.metrics import class_metrics
from cxrflow.tasks.outcomes import Outcomes

_FEWEST_GROUPS = 3  # of each class, on each side, for a probe's failure to mean anything
_TREES = 25
_NOTHING = "Nothing to do."
_MORE_IMAGES = "Add images of more patients to each class, then evaluate again."


@dataclass(frozen=True)
class LabelledImage:
    """An image's class and the patients that it is ascribed to: none where that is unknown."""

    label: str
    patients: frozenset[str]


def patient_overlap(train: Sequence[LabelledImage], test: Sequence[LabelledImage]) -> Check:
    """Whether a test image's patient is also in training."""
    name = "patient_overlap"
    if not train or not test:
        detail = "There are no training images or no test images to compare."
        return Check(name, "not_checked", None, detail, _MORE_IMAGES)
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
        return Check(name, "pass", 0.0, detail, _NOTHING)
    detail = f"{unknown:,} of {len(images):,} images have no patient id"
    bare = {image.label for image in images} - {image.label for image in images if image.patients}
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
    return Check(name, "pass", 0.0, detail, _NOTHING)


def border_only(features: np.ndarray, sample: Sample, model_score: float) -> Check:
    """Whether features (n, d) of images with their centres blanked predict the class."""
    name = "border_only"
    if features.ndim != 2 or len(features) != len(sample.labels) or not np.isfinite(features).all():
        raise CxrflowError(
            f"The border probe needs finite features for each of its {len(sample.labels)} images."
        )
    if not _can_probe(sample):
        return _too_small(name)
    outcomes = run_probe(kernel_probe(features, sample), sample)
    advice = (
        "Do not read the score as diagnostic skill until it holds on data in which every class "
        "comes from the same sources."
    )
    return _judge(name, "The border alone", outcomes, sample, model_score, advice)


def metadata_only(fields: Mapping[str, Cells], sample: Sample, model_score: float) -> Check:
    """Whether fields, each with one cell an image, predict the class.

    One probe on all fields decides, since the best of many probes would beat chance by luck.
    """
    name = "metadata_only"
    if any(len(column) != len(sample.labels) for column in fields.values()):
        raise CxrflowError(f"Each field needs a cell for each of the {len(sample.labels)} images.")
    encoded = {key: encode_field(key, column, sample.groups) for key, column in fields.items()}
    known = {key: table for key, table in encoded.items() if table is not None}
    if not known:
        detail = "Every metadata field is empty or an identifier."
        advice = "Add columns such as view and site to the label table, then evaluate again."
        return Check(name, "not_checked", None, detail, advice)
    if not _can_probe(sample):
        return _too_small(name)
    varying = {key: table for key, table in known.items() if np.ptp(table, axis=0).any()}
    table = np.hstack(list((varying or known).values()))
    outcomes = run_probe(tree_probe(table, sample, _TREES if varying else 1), sample)
    advice = (
        "Match the classes on the named field, or test on data where it does not predict the class."
    )
    check = _judge(name, "Metadata alone", outcomes, sample, model_score, advice)
    if check.status != "warn" or not varying:
        return check
    return replace(check, detail=f"{check.detail} {_predictive_fields(varying, sample)}")


def _can_probe(sample: Sample) -> bool:
    tested = [sample.labels[test] for _, test in sample.usable_splits()]
    return bool(tested) and len(np.unique(np.concatenate(tested))) > 1


def _too_small(name: str) -> Check:
    detail = "A probe needs images of two classes or more, both to learn from and to test on."
    return Check(name, "not_checked", None, detail, _MORE_IMAGES)


def _judge(
    name: str, probe: str, outcomes: Outcomes, sample: Sample, model_score: float, advice: str
) -> Check:
    """Warn if the probe is clearly above chance and has half of the model's lead over it."""
    if not 0 <= model_score <= 1:
        raise CxrflowError(f"A model's balanced accuracy is from 0 to 1, not {model_score}.")
    summary = summarise(outcomes, sample.seed)
    score, (low, high) = summary["balanced_accuracy"], summary["intervals"]["balanced_accuracy"]
    chance = _chance(outcomes)
    bar = (chance + model_score) / 2
    detail = (
        f"{probe} gives {score:.1%} balanced accuracy (95% CI {low:.1%} to {high:.1%}); "
        f"the model has {model_score:.1%} and chance is {chance:.1%}."
    )
    if low > chance and score >= bar:
        return Check(name, "warn", score, detail, advice)
    if _fewest_groups(sample) < _FEWEST_GROUPS:
        detail += " A class has too few patients to rule a shortcut out."
    elif low <= chance and high >= bar:
        detail += " That interval is too wide, beside the model's lead over chance, to tell."
    else:
        return Check(name, "pass", score, detail, _NOTHING)
    return Check(name, "not_checked", score, detail, _MORE_IMAGES)


def _chance(outcomes: Outcomes) -> float:
    return 1 / int(outcomes.masks()[0].any(axis=0).sum())


def _fewest_groups(sample: Sample) -> int:
    """The fewest groups that a tested class has, among all test rows or in one training part."""
    splits = sample.usable_splits()
    tested = np.concatenate([test for _, test in splits])
    return min(
        len(np.unique(sample.groups[rows][sample.labels[rows] == label]))
        for rows in (tested, *(train for train, _ in splits))
        for label in np.unique(sample.labels[tested])
    )


def _predictive_fields(tables: Mapping[str, np.ndarray], sample: Sample) -> str:
    """A sentence that names the best field, and up to two that have most of its lead."""
    scores = {}
    for name, table in tables.items():
        alone = run_probe(tree_probe(table, sample, 1), sample)
        scores[name] = class_metrics(*alone.masks(), alone.classes)["balanced_accuracy"]
    best, *others = sorted(scores, key=lambda name: -scores[name])
    bar = (scores[best] + _chance(alone)) / 2
    named = [best, *(name for name in others[:2] if scores[name] >= bar)]
    listed = ", ".join(f"{name} ({scores[name]:.1%})" for name in named)
    return f"Most predictive on its own: {listed}."
