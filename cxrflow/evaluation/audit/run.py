"""Gather what the audit's checks need, for the saved fit of a model."""

from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from cxrflow.data import datasets
from cxrflow.data.splits.planning import inner_folds
from cxrflow.data.splits.seen import SavedFit, copies_of, patients_of
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit import checks, shortcuts
from cxrflow.evaluation.audit.checks import LabelledImage
from cxrflow.evaluation.audit.probes import Sample, blank_centre
from cxrflow.evaluation.audit.shortcuts import ModelScore
from cxrflow.evaluation.records import Check, EvaluationInput
from cxrflow.evaluation.statistics.summary import summarise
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
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import Task

_PROBE_TRAIN, _PROBE_TEST, _PROBE_FOLDS = 600, 400, 3
_MANY_FINDINGS = 4  # above this, the sample is doubled
_BORDER_SIDE = 112


def audit(job: Job, inputs: EvaluationInput) -> list[Check]:
    """On outside data the probes learn from that data, since its shortcuts are the question."""
    model, metadata, outside = inputs.model.manifest, inputs.metadata, inputs.outside
    tested, seen = inputs.tested.of_saved_fit(), inputs.model.saved_fit.seen()
    ids, sample, rows = _sample(model, tested, None if outside else seen)
    score = _model_score(tested.outcomes, rows)
    overlaps = [
        _patient_overlap(job.store, inputs, seen, tested),
        _duplicate_overlap(job.store, seen.ids, pa.array(tested.ids)),
    ]
    return [
        *(_with_removed(check, tested.left_out) for check in overlaps),
        _border_only(job, model, metadata.paths(ids), sample, score),
        shortcuts.metadata_only(metadata.fields(ids), sample, score),
    ]


def fair_sample(task: Task, targets: np.ndarray, most: int) -> np.ndarray:
    """Up to ``most`` labelled rows, evenly over strata. Rows come in the order of their hashes."""
    labelled = np.flatnonzero(task.known(targets).any(axis=1))
    strata = task.strata(targets[labelled])
    order = np.argsort(strata, kind="stable")
    rank = np.empty(len(strata), int)
    rank[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
    return labelled[np.sort(np.argsort(rank, kind="stable")[:most])]


def _sample(
    model: Manifest, tested: Tested, seen: SavedFit | None
) -> tuple[list[str], Sample, np.ndarray]:
    """The probes' images, and the rows of ``tested`` among them. They learn from ``seen``."""
    task, seed, outcomes = model.task, model.protocol.seed, tested.outcomes
    scale = 1 if task.exclusive or len(task.classes) <= _MANY_FINDINGS else 2
    rows = fair_sample(task, outcomes.truth, scale * (_PROBE_TEST + _PROBE_TRAIN * (seen is None)))
    ids, labels, groups = [tested.ids[r] for r in rows], outcomes.truth[rows], outcomes.groups[rows]
    if seen is None:
        folds = inner_folds(task.strata(labels), groups, _PROBE_FOLDS, seed)
        splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in set(folds)]
        return ids, Sample(labels, groups, splits, seed), rows
    trained = seen.labelled("train", "validation")
    train = fair_sample(task, trained.targets, scale * _PROBE_TRAIN)
    sample = Sample(
        np.concatenate([trained.targets[train], labels]),
        np.concatenate([trained.groups[train], groups]),
        [(np.arange(len(train)), len(train) + np.arange(len(rows)))],
        seed,
    )
    return trained.ids.take(train).to_pylist() + ids, sample, rows


def _model_score(outcomes: Outcomes, sampled: np.ndarray) -> ModelScore:
    """A finding's ROC AUC depends on what else the images have, so it is that of the sample."""
    if outcomes.task.exclusive:
        return float(outcomes.counted()["balanced_accuracy"])
    per_class = summarise(outcomes.take(sampled) if len(sampled) else outcomes)["per_class"]
    return {name: row["roc_auc"] for name, row in per_class.items()}


def _patient_overlap(
    store: Store, inputs: EvaluationInput, seen: SavedFit, tested: Tested
) -> Check:
    patients = patients_of(
        store, (inputs.model.dataset, seen.ids), (inputs.dataset, pa.array(tested.ids))
    )

    def labelled(ids: list[str], targets: np.ndarray) -> list[LabelledImage]:
        return [
            LabelledImage(tuple(compress(seen.task.classes, has)), frozenset(patients.get(i, ())))
            for i, has in zip(ids, seen.task.positives(targets).tolist(), strict=True)
        ]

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


def _border_only(
    job: Job, model: Manifest, paths: pa.Table, sample: Sample, score: ModelScore
) -> Check:
    """The probe looks through the model's own first network, so it needs no other weights."""
    networks = {name: m.network for name, m in model.recipe.members.items() if m.network}
    if (first := next(iter(networks), None)) is None:
        detail, advice = "The model has no network to probe with.", "Audit a recipe that has one."
        return Check("border_only", "not_checked", None, detail, advice)
    weights, tap = model.fitted[first].weights, Tap("statistics")
    network = model.recipe.networks[networks[first]]
    side = _BORDER_SIDE * (2 if network.stem_kernel else 1)
    try:
        shape = feature_shape(job.store, weights, tap, side)
    except CxrflowError:  # Some backbones have no stages to tap, or take one size only.
        tap, side = Tap(), model.fitted[first].size
        shape = feature_shape(job.store, weights, tap, side)
    step = builtin.features(weights, tap, side, shape, border(side))
    compute_all(job, paths, [step], "Auditing")
    return shortcuts.border_only(step.rows(job.store, paths["image_id"]).load(), sample, score)


def border(size: int) -> Step:
    """The picture with its centre blanked."""
    kept, column = builtin.pixels(), builtin.pixels(size).column
    table = step_tables.pixels(fingerprint("border", kept.name, size), size)
    return Step(table, column, (kept,), partial(_load_border, size), stored=False)


def _load_border(size: int, worker: Worker) -> Compute:
    return lambda ids, kept: {"pixels": np.stack([resize(p, size) for p in blank_centre(kept[0])])}
