"""Gather what the audit's checks need, for the saved fit of a model."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from cxrflow.data import datasets
from cxrflow.data.splits.planning import inner_folds
from cxrflow.data.splits.seen import SavedFit, copies_of, patients_of
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit import checks
from cxrflow.evaluation.audit.checks import LabelledImage, Sample
from cxrflow.evaluation.audit.probes import blank_centre
from cxrflow.evaluation.records import Check, EvaluationInput
from cxrflow.graph import builtin
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.graph.step import Compute, Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.imaging.resizing import resize
from cxrflow.models.backbones import feature_shape
from cxrflow.models.manifest import Manifest
from cxrflow.models.tested import Tested
from cxrflow.nets.specs import Tap
from cxrflow.store import step_tables
from cxrflow.store.directory import Store

_PROBE_TRAIN, _PROBE_TEST, _PROBE_FOLDS = 600, 400, 3
_BORDER_SIDE = 112


def audit(job: Job, inputs: EvaluationInput) -> list[Check]:
    """On outside data the probes learn from that data, since its shortcuts are the question."""
    model, metadata, outside = inputs.model.manifest, inputs.metadata, inputs.outside
    tested, seen = inputs.tested.of_saved_fit(), inputs.model.saved_fit.seen()
    outcomes = tested.outcomes
    score = model.task.metrics(outcomes.truth, outcomes.predicted, outcomes.probabilities)[
        "balanced_accuracy"
    ]
    ids, sample = _outside_sample(model, tested) if outside else _own_sample(model, tested, seen)
    overlaps = [
        _patient_overlap(job.store, inputs, seen, tested),
        _duplicate_overlap(job.store, seen.ids, pa.array(tested.ids)),
    ]
    return [
        *(_with_removed(check, tested.left_out) for check in overlaps),
        _border_only(job, model, metadata.paths(ids), sample, score),
        checks.metadata_only(metadata.fields(ids), sample, score),
    ]


def fair_sample(labels: np.ndarray, most: int) -> np.ndarray:
    """Up to ``most`` rows, evenly over classes. Rows come in the order of their hashes."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(np.argsort(rank, kind="stable")[:most])


def _own_sample(model: Manifest, tested: Tested, seen: SavedFit) -> tuple[list[str], Sample]:
    trained = seen.labelled("train", "validation")
    labels, groups = trained.targets, trained.groups
    train, test = fair_sample(labels, _PROBE_TRAIN), fair_sample(tested.outcomes.truth, _PROBE_TEST)
    ids = trained.ids.take(train).to_pylist() + [tested.ids[row] for row in test]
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
    store: Store, inputs: EvaluationInput, seen: SavedFit, tested: Tested
) -> Check:
    patients = patients_of(
        store, (inputs.model.dataset, seen.ids), (inputs.dataset, pa.array(tested.ids))
    )

    def labelled(ids: list[str], targets: np.ndarray) -> list[LabelledImage]:
        pairs = zip(ids, seen.task.labels(targets).to_pylist(), strict=True)
        return [LabelledImage(label, frozenset(patients.get(image, ()))) for image, label in pairs]

    trained = seen.labelled("train", "validation")
    check = checks.patient_overlap(
        labelled(trained.ids.to_pylist(), trained.targets),
        labelled(tested.ids, tested.outcomes.truth),
    )
    if not inputs.outside or check.status != "fail":
        return check
    return replace(
        check,
        status="warn",
        detail=f"{check.figure:.1%} of the test images have a patient id "
        "that the training dataset also uses.",
        advice="If both datasets number the same people, evaluate again with --same-patients.",
    )


def _duplicate_overlap(store: Store, seen: pa.Array, tested: pa.Array) -> Check:
    if not datasets.decoded(store, seen).all():
        return checks.duplicate_overlap(len(tested), None)
    return checks.duplicate_overlap(len(tested), int(copies_of(store, seen, tested).sum()))


def _with_removed(check: Check, left_out: dict[str, int]) -> Check:
    """Mention the leaks that were caught, and removed, before the test."""
    word = "patient" if check.check == "patient_overlap" else "copy"
    caught = "; ".join(
        f"{count:,} {reason}" for reason, count in left_out.items() if word in reason
    )
    return (
        replace(check, detail=f"{check.detail} Left out beforehand: {caught}.") if caught else check
    )


def _border_only(job: Job, model: Manifest, paths: pa.Table, sample: Sample, score: float) -> Check:
    """The probe looks through the model's own first network, so it needs no other weights."""
    weights, tap = model.fitted[model.lead].weights, Tap("statistics")
    network = model.recipe.networks[model.recipe.members[model.lead].network]
    side = _BORDER_SIDE * (2 if network.stem_kernel else 1)
    try:
        shape = feature_shape(job.store, weights, tap, side)
    except CxrflowError:  # Some backbones have no stages to tap, or take one size only.
        tap, side = Tap(), model.fitted[model.lead].size
        shape = feature_shape(job.store, weights, tap, side)
    step = builtin.features(weights, tap, side, shape, border(side))
    compute_all(job, paths, [step], "Auditing")
    return checks.border_only(step.rows(job.store, paths["image_id"]).load(), sample, score)


def border(size: int) -> Step:
    """The picture with its centre blanked."""
    kept, column = builtin.pixels(), builtin.pixels(size).column
    table = step_tables.pixels(fingerprint("border", kept.name, size), size)
    return Step(table, column, (kept,), partial(_load_border, size), stored=False)


def _load_border(size: int, worker: Worker) -> Compute:
    return lambda ids, kept: {"pixels": np.stack([resize(p, size) for p in blank_centre(kept[0])])}
