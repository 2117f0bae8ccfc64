"""Gather what the audit's checks need, for the saved fit of a model."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from cxrflow.data import datasets
from cxrflow.data.members import owners_of
from cxrflow.data.splits.planning import inner_folds
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit import checks as checks
from cxrflow.evaluation.audit.checks import Check, LabelledImage, Sample
from cxrflow.evaluation.inputs import EvaluationInput
from cxrflow.graph import steps
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.models.backbones import feature_shape
from cxrflow.models.held_out import Tested, seen_images
from cxrflow.models.manifest import Manifest
from cxrflow.nets.specs import Tap
from cxrflow.store.directory import Store
from cxrflow.tasks.metrics import classification_metrics

_PROBE_TRAIN, _PROBE_TEST, _PROBE_FOLDS = 600, 400, 3
_BORDER_SIDE = 112


def audit(job: Job, inputs: EvaluationInput) -> list[Check]:
    """On outside data the probes learn from that data, since its shortcuts are the question."""
    model, facts, outside = inputs.model, inputs.facts, inputs.outside
    tested, seen = inputs.tested.of_saved_fit(), seen_images(job.store, model)
    outcomes = tested.outcomes
    score = classification_metrics(outcomes.truth, outcomes.predicted, model.classes)[
        "balanced_accuracy"
    ]
    ids, sample = _outside_sample(model, tested) if outside else _own_sample(model, tested, seen)
    overlaps = [
        _patient_overlap(job.store, inputs, seen, tested),
        _duplicate_overlap(job.store, [image["image_id"] for image in seen], tested.ids),
    ]
    return [
        *(_with_removed(check, tested.left_out) for check in overlaps),
        _border_only(job, model, facts.paths(ids), sample, score),
        checks.metadata_only(facts.fields(ids), sample, score),
    ]


def fair_sample(labels: np.ndarray, most: int) -> np.ndarray:
    """Up to ``most`` rows, evenly over classes. Rows come in the order of their hashes."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(np.argsort(rank, kind="stable")[:most])


def _own_sample(
    model: Manifest, tested: Tested, seen: list[dict[str, Any]]
) -> tuple[list[str], Sample]:
    trained = [row for row in seen if row["label"] is not None]
    labels = np.array([model.classes.index(row["label"]) for row in trained], int)
    groups = np.array([row["group_id"] for row in trained], int)
    train, test = fair_sample(labels, _PROBE_TRAIN), fair_sample(tested.outcomes.truth, _PROBE_TEST)
    ids = [trained[row]["image_id"] for row in train] + [tested.ids[row] for row in test]
    return ids, Sample(
        np.concatenate([labels[train], tested.outcomes.truth[test]]),
        np.concatenate([groups[train], tested.outcomes.groups[test]]),
        [(np.arange(len(train)), np.arange(len(train), len(ids)))],
        model.protocol.seed,
    )


def _outside_sample(model: Manifest, tested: Tested) -> tuple[list[str], Sample]:
    rows, seed = fair_sample(tested.outcomes.truth, _PROBE_TRAIN + _PROBE_TEST), model.protocol.seed
    labels, groups = tested.outcomes.truth[rows], tested.outcomes.groups[rows]
    folds = inner_folds(labels, groups, _PROBE_FOLDS, seed)
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
    return [tested.ids[row] for row in rows], Sample(labels, groups, splits, seed)


def _patient_overlap(
    store: Store, inputs: EvaluationInput, seen: list[dict[str, Any]], tested: Tested
) -> Check:
    images, outside = {row["image_id"] for row in seen}, inputs.outside
    trained, test = (
        datasets.members_among(store, ids, datasets.read_entries(store, dataset))
        for ids, dataset in ((images, inputs.row["dataset"]), (set(tested.ids), inputs.dataset))
    )
    owners = defaultdict(set)
    for image, owner in owners_of([*trained, *test]):
        owners[image].add(owner)
    shared = {o for i in images for o in owners[i]} & {o for i in tested.ids for o in owners[i]}

    def subject(image: str, label: str) -> LabelledImage:
        # A study on both sides shows a leak, but one on a single side rules none out.
        known = (owner for owner in owners[image] if not owner.is_study or owner in shared)
        return LabelledImage(label, frozenset(map(str, known)))

    labels = [tested.outcomes.classes[label] for label in tested.outcomes.truth]
    check = checks.patient_overlap(
        [subject(row["image_id"], row["label"]) for row in seen if row["label"]],
        list(map(subject, tested.ids, labels)),
    )
    if not outside or check.status != "fail":
        return check
    return replace(
        check,
        status="warn",
        detail=f"{check.figure:.1%} of the test images have a patient id "
        "that the training dataset also uses.",
        advice="If both datasets number the same people, evaluate again with --same-patients.",
    )


def _duplicate_overlap(store: Store, seen: list[str], tested: list[str]) -> Check:
    if len(datasets.decoded(store, seen)) < len(seen):
        return checks.duplicate_overlap(len(tested), None)
    picture = datasets.pictures_among(store, {*seen, *tested})
    trained = {picture[image] for image in seen}
    return checks.duplicate_overlap(len(tested), sum(picture[image] in trained for image in tested))


def _with_removed(check: Check, left_out: dict[str, int]) -> Check:
    """Mention the leaks that were caught, and removed, before the test."""
    word = "patient" if check.check == "patient_overlap" else "copy"
    caught = "; ".join(
        f"{count:,} {reason}" for reason, count in left_out.items() if word in reason
    )
    return (
        replace(check, detail=f"{check.detail} Left out beforehand: {caught}.") if caught else check
    )


def _border_only(
    job: Job, model: Manifest, paths: dict[str, str], sample: Sample, score: float
) -> Check:
    """The probe looks through the model's own first network, so it needs no other weights."""
    weights, tap = model.fitted[model.lead].weights, Tap("statistics")
    network = model.recipe.networks[model.recipe.members[model.lead].network]
    side = _BORDER_SIDE * (2 if network.stem_kernel else 1)
    try:
        shape = feature_shape(job.store, weights, tap, side)
    except CxrflowError:  # Some backbones have no stages to tap, or take one size only.
        tap, side = Tap(), model.fitted[model.lead].size
        shape = feature_shape(job.store, weights, tap, side)
    step = steps.features(weights, tap, side, shape, steps.border(side))
    compute_all(job, paths, [step], "Auditing")
    return checks.border_only(step.rows(job.store, list(paths)).load(), sample, score)
