"""Train a recipe on a dataset under a protocol, and publish the first fit as a model."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow import __version__
from cxrflow.data.datasets import read_dataset
from cxrflow.data.images import ImageSet
from cxrflow.data.ingest import Scan
from cxrflow.data.splits.cohort import task_of
from cxrflow.data.splits.given import PARTS
from cxrflow.data.splits.planning import Fit
from cxrflow.data.splits.saved import Split, make_split, try_split
from cxrflow.graph.builtin import KEPT_SIZE, pixels
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.backbones import feature_shape
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model, at_points, find_training
from cxrflow.models.parts import Fitted
from cxrflow.models.publishing import publish
from cxrflow.models.steps import Binder
from cxrflow.models.training.finetune import FineTuningRun, Labelled, fine_tune
from cxrflow.models.training.fitting import FitOutcome, Fitting
from cxrflow.models.training.resolved import Request, ResolvedRecipe, bind_steps
from cxrflow.options import SplitConfig
from cxrflow.store.evaluations import save_test_predictions
from cxrflow.tasks.metrics import mean_metrics

_LIBRARIES = ("numpy", "pillow", "scikit-learn", "timm", "torch")


@dataclass(frozen=True)
class Trained:
    model: str
    dataset: str
    recipe: str
    classes: tuple[str, ...]
    fits: list[dict[str, Any]]
    protocol: SplitConfig
    calibrated: bool
    reused: bool
    """The store already held a model with these settings, images, labels and split."""
    left_out: dict[str, int]
    without_patient: dict[str, int]
    """Images of each class whose patient is unknown, so that leakage is unchecked."""
    findings_left_out: dict[str, str]
    """Why each finding or class that the model lacks could not be learned or tested."""
    operating_points: list[dict[str, Any]]
    """The name's targets as fitted for this version, with the fields that ``threshold`` gives."""
    operating_point: dict[str, Any] | None
    """The first of them."""
    threshold_error: str | None
    """Why the name's target could not be fitted, so that the name still means another version."""


def preview(job: Job, request: Request, resolved: ResolvedRecipe, scan: Scan) -> list[Step]:
    """Fail early if the dataset cannot be split; else, the sizes to cache from its decode."""
    resolved, protocol = _for_task(scan.images, resolved, request.protocol)
    share = resolved.recipe.validation_share
    cohort = try_split(job.store, scan.dataset, scan.images, protocol, share)
    # When only some images will be trained on, caching all could cost far more than it saves.
    capped = (
        protocol.max_per_class or protocol.where or len(cohort.left_out) > len(cohort.ids) // 10
    )
    whole = {resolved.sizes[n] for n, net in resolved.recipe.networks.items() if net.step is None}
    sizes = set() if capped else whole - {KEPT_SIZE}
    return [pixels(size) for size in sorted(sizes)]


def train(job: Job, dataset: str, request: Request, resolved: ResolvedRecipe) -> Trained:
    store, images = job.store, read_dataset(job.store, dataset)
    resolved, protocol = _for_task(images, resolved, request.protocol)
    share = resolved.recipe.validation_share
    split = make_split(store, dataset, images, protocol, share, resolved.inherited)
    if resolved.recipe.steps:
        binder = Binder(job, split.files_of(images.paths(), split.plan.fits))
        resolved = bind_steps(binder, resolved)
        compute_all(job, binder.files, binder.stored_steps([*resolved.steps.values()]), "Computing")
    key = fingerprint(
        dataset, resolved.settings(), split.name(), protocol.seed, PREPROCESSING_VERSION
    )
    if (found := find_training(store, key)) is None:
        manifest, trainings = _fit_model(job, resolved, split, images.paths(), protocol)
        made = Model(store, manifest, request.recipe_name, job.run_id, key, dataset, trainings)
    else:
        # What was found may have another name's target.
        made = replace(at_points(found, ()), recipe_name=request.recipe_name, run_id=job.run_id)

    name = request.name or re.sub(r"[^\w .+-]", "_", dataset).lstrip(" .+-")[:100] or "model"
    # A job beside this one may have published the same training first, and then its fit stands.
    model, threshold_error = publish(job, made, name)
    job.outcome.update(dataset=dataset, model=model.name)
    return Trained(
        model=model.name,
        dataset=dataset,
        recipe=request.recipe_name,
        classes=model.classes,
        fits=model.manifest.fits or made.manifest.fits,  # Format 1 kept none with a threshold.
        protocol=protocol,
        calibrated=model.manifest.temperature is not None,
        reused=found is not None,
        left_out=split.left_out(),
        without_patient=split.without_patient(),
        findings_left_out=split.plan.dropped,
        operating_points=(points := model.manifest.named_points()),
        operating_point=next(iter(points), None),
        threshold_error=threshold_error,
    )


def _for_task(
    images: ImageSet, resolved: ResolvedRecipe, protocol: SplitConfig
) -> tuple[ResolvedRecipe, SplitConfig]:
    """Settle the task, which a model keeps in its protocol."""
    changes: dict[str, Any] = {"task": None}
    if task_of(images, protocol, resolved.recipe.task) == "multilabel":
        protocol, changes["decision"] = replace(protocol, task="multilabel"), "balanced"
    return replace(resolved, recipe=resolved.recipe.model_copy(update=changes)), protocol


def _fit_model(
    job: Job, resolved: ResolvedRecipe, split: Split, files: pa.Table, protocol: SplitConfig
) -> tuple[Manifest, list[dict[str, Any]]]:
    """Run every fit and store what the first one made. Gives the model and its ``trainings``."""
    recipe, fits = resolved.recipe, split.plan.fits
    trainings = [_trainings(job, resolved, split, fit, protocol.seed) for fit in fits]
    if recipe.fine_tuned:
        pictures = [resolved.pictures(network) for network in recipe.networks]
        compute_all(job, split.files_of(files, fits), pictures, "Decoding")
        fine_tune(job, [training for of_fit in trainings for training in of_fit.values()])

    outcomes, records = [], []
    for number, (fit, tuned) in enumerate(zip(fits, trainings, strict=True), 1):
        fitting = Fitting(job, recipe, split, fit, files, protocol.seed, saved=number == 1)
        outcomes.append(fitting.run(_networks(job, resolved, tuned)))
        records.append(_record(split, fit, outcomes[-1]))
        if len(fits) > 1:
            metrics = records[-1]["metrics"]
            area = "" if metrics["roc_auc"] is None else f", ROC AUC {metrics['roc_auc']:.3f}"
            job.progress.note(
                f"Fit {number} of {len(fits)}: "
                f"test balanced accuracy {metrics['balanced_accuracy']:.1%}{area}"
            )

    fusion = outcomes[0].fusion
    model = Manifest(
        recipe=recipe,
        classes=split.cohort.classes,
        fitted=outcomes[0].fitted,
        temperature=fusion.temperature,
        balance=fusion.balance,
        held_out=outcomes[0].held_out,
        familiarity=outcomes[0].familiarity,
        fitting=fingerprint(
            split.name(),
            [content_hash(o.test.tobytes()) for o in outcomes],
            fusion.temperature,
            *([asdict(fusion.balance)] if fusion.balance else []),
        ),
        split=split.name(),
        protocol=protocol,
        metrics=mean_metrics([record["metrics"] for record in records]),
        fits=records,
        preprocessing=PREPROCESSING_VERSION,
        versions={library: version(library) for library in _LIBRARIES} | {"cxrflow": __version__},
    )
    split.save(job.store, model.split)
    for fit, outcome in zip(fits, outcomes, strict=True):
        key = {"fitting": model.fitting, "repeat": fit.repeat, "fold": fit.fold}
        predicted, probabilities = outcome.fusion.decide(outcome.test)
        labels = model.task.labels(predicted)
        save_test_predictions(job.store, key, split.ids(fit.test), labels, probabilities)
    return model, [
        {"network": network, "repeat": fit.repeat, "fold": fit.fold, "training": training.key}
        for fit, of_fit in zip(fits, trainings, strict=True)
        for network, training in of_fit.items()
    ]


def _trainings(
    job: Job, resolved: ResolvedRecipe, split: Split, fit: Fit, seed: int
) -> dict[str, FineTuningRun]:
    def labelled(rows: np.ndarray) -> Labelled:
        return split.ids(rows), split.cohort.targets[rows].tolist()

    which = f" (fit {fit.repeat + fit.fold + 1})" if len(split.plan.fits) > 1 else ""
    return {
        name: FineTuningRun(
            network=name,
            title=name + which,
            store=job.store,
            execution=job.execution,
            base=resolved.bases[name],
            schedule=schedule,
            size=resolved.sizes[name],
            step=resolved.steps.get(("networks", name)),
            stem_kernel=resolved.recipe.networks[name].stem_kernel,
            task=split.cohort.task,
            seed=seed,
            train=labelled(fit.train),
            validation=labelled(fit.validation),
        )
        for name, schedule in resolved.recipe.fine_tuned.items()
    }


def _networks(
    job: Job, resolved: ResolvedRecipe, tuned: Mapping[str, FineTuningRun]
) -> dict[str, Fitted]:
    """Each member's network, fine-tuned or frozen."""
    networks = {}
    for name, member in resolved.recipe.members.items():
        if member.network is None:
            record = resolved.steps["members", name]
            networks[name] = Fitted("", KEPT_SIZE, (record.row()["length"],), step=record)
            continue
        network, size = member.network, resolved.sizes[member.network]
        weights = tuned[network].weights() if network in tuned else resolved.bases[network]
        assert weights is not None
        shape = feature_shape(job.store, weights, member.features, size)
        networks[name] = Fitted(
            weights, size, shape, step=resolved.steps.get(("networks", network))
        )
    return networks


def _record(split: Split, fit: Fit, outcome: FitOutcome) -> dict[str, Any]:
    def measure(rows: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        return split.cohort.task.metrics(split.cohort.targets[rows], *outcome.fusion.decide(scores))

    return {
        "repeat": fit.repeat,
        "fold": fit.fold,
        "images": {part: len(getattr(fit, part)) for part in PARTS},
        "metrics": measure(fit.test, outcome.test),
        "validation_accuracy": measure(fit.validation, outcome.validation)["accuracy"],
    }
