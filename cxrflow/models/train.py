"""Train a recipe on a dataset under a protocol, and publish the first fit as a model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow import __version__
from cxrflow.data import datasets
from cxrflow.data.images import among
from cxrflow.data.ingest import IngestResult, Scan
from cxrflow.data.splits.given import PARTS
from cxrflow.data.splits.planning import Fit
from cxrflow.data.splits.saved import Split, make_split, try_split
from cxrflow.evaluation.audit.checks import Check
from cxrflow.evaluation.evaluate import evaluate
from cxrflow.graph import steps
from cxrflow.graph.compute import compute, compute_all
from cxrflow.graph.job import Job
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.backbones import feature_shape
from cxrflow.models.finetune import FineTuningRun, Labelled, fine_tune
from cxrflow.models.fitting import FitOutcome, Fitting, fit_metrics, mean_fit_metrics
from cxrflow.models.manifest import Fitted, Manifest
from cxrflow.models.publishing import Version, publish
from cxrflow.models.recipes.resolved import Request, ResolvedRecipe
from cxrflow.options import Reporting, SplitConfig
from cxrflow.store import schemas
from cxrflow.store.models import find_training

_LIBRARIES = ("numpy", "pillow", "scikit-learn", "timm", "torch")


@dataclass(frozen=True)
class TrainResult:
    model: str
    dataset: str
    recipe: str
    classes: tuple[str, ...]
    metrics: dict[str, Any]
    """On the test part, with 95% intervals; with several fits and no threshold, their means."""
    audit: list[Check]
    report: str
    fits: list[dict[str, Any]]
    protocol: SplitConfig
    calibrated: bool
    reused: bool
    """The store already held a model with these settings, images, labels and split."""
    left_out: dict[str, int]
    without_patient: dict[str, int]
    """Images of each class whose patient is unknown, so that leakage is unchecked."""
    operating_point: dict[str, Any] | None
    """The name's target as fitted for this version, with the fields that ``threshold`` gives."""
    threshold_error: str | None
    """Why the name's target could not be fitted, so that the name still means another version."""
    ingest: IngestResult | None = None


def preview(
    job: Job, resolved: ResolvedRecipe, protocol: SplitConfig
) -> Callable[[Scan], list[steps.Step]]:
    return partial(preview_scan, job, resolved, protocol)


def preview_scan(
    job: Job, resolved: ResolvedRecipe, protocol: SplitConfig, scan: Scan
) -> list[steps.Step]:
    """Fail early if the dataset cannot be split; else, the sizes to cache from its decode."""
    share = resolved.recipe.validation_share
    cohort = try_split(job.store, scan.dataset, scan.images, protocol, share)
    # When only some images will be trained on, caching all could cost far more than it saves.
    capped = protocol.max_per_class or len(cohort.left_out) > len(cohort.ids) // 10
    sizes = set() if capped else set(resolved.sizes.values()) - {steps.KEPT_SIZE}
    return [steps.pixels(size) for size in sorted(sizes)]


def train(
    job: Job,
    dataset: str,
    request: Request,
    resolved: ResolvedRecipe,
    protocol: SplitConfig,
    reporting: Reporting,
) -> TrainResult:
    store, recipe = job.store, resolved.recipe
    files = datasets.read_dataset(store, dataset)
    paths = files.paths()
    split = make_split(store, dataset, files, protocol, recipe.validation_share, resolved.inherited)
    key = fingerprint(
        dataset, resolved.settings(), split.name(), protocol.seed, PREPROCESSING_VERSION
    )
    found = find_training(store, key)
    if found is None:
        model, trainings = _fit_model(job, resolved, split, paths, protocol)
        columns = {"training_key": key, "trainings": trainings}
    else:
        model, columns = Manifest.load(store, found["manifest"]), found
    made = {"dataset": dataset, "recipe": request.recipe_name, "run_id": job.run_id}

    name = request.name or re.sub(r"[^\w .+-]", "_", dataset).lstrip(" .+-")[:100] or "model"
    published = publish(
        store,
        name,
        Version(model, columns | made).at(None),  # What was found may have another name's target.
        lambda final: compute(job, paths, final.stored_steps(), "Predicting"),
    )
    # A job beside this one may have published the same training first, and then its fit stands.
    row = published.row
    fits, model = model.fits, Manifest.load(store, row["manifest"])
    job.outcome.update(dataset=dataset, model=row["model"])
    [evaluation] = evaluate(job, [row], None, reporting)
    return TrainResult(
        model=row["model"],
        dataset=dataset,
        recipe=request.recipe_name,
        classes=model.classes,
        metrics=evaluation.metrics,
        audit=evaluation.audit,
        report=evaluation.report,
        fits=model.fits or fits,  # Format 1 kept none with an operating point.
        protocol=protocol,
        calibrated=row["calibrated"],
        reused=found is not None,
        left_out=split.left_out(),
        without_patient=split.without_patient(),
        operating_point=model.named_point(),
        threshold_error=published.threshold_error,
    )


def _fit_model(
    job: Job,
    resolved: ResolvedRecipe,
    split: Split,
    paths: pa.Table,
    protocol: SplitConfig,
) -> tuple[Manifest, list[dict[str, Any]]]:
    """Run every fit and store what the first one made. Gives the model and its ``trainings``."""
    recipe, fits = resolved.recipe, split.plan.fits
    trainings = [_trainings(job, resolved, split, fit, protocol.seed) for fit in fits]
    if recipe.fine_tuned:
        rows = np.concatenate([getattr(fit, part) for fit in fits for part in PARTS])
        used = paths.filter(among(paths["image_id"], split.cohort.ids.take(np.unique(rows))))
        sizes = [steps.pixels(size) for size in resolved.sizes.values()]
        compute_all(job, used, sizes, "Decoding")
        fine_tune(job, [training for of_fit in trainings for training in of_fit.values()])

    outcomes, records = [], []
    by_id = dict(zip(*paths.to_pydict().values(), strict=True))
    for number, (fit, tuned) in enumerate(zip(fits, trainings, strict=True), 1):
        fitting = Fitting(job, recipe, split, fit, by_id, protocol.seed, saved=number == 1)
        outcomes.append(fitting.run(_networks(job, resolved, tuned)))
        records.append(_record(split, fit, outcomes[-1]))
        if len(fits) > 1:
            metrics = records[-1]["metrics"]
            area = "" if metrics["roc_auc"] is None else f", ROC AUC {metrics['roc_auc']:.1%}"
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
        metrics=mean_fit_metrics([record["metrics"] for record in records]),
        fits=records,
        preprocessing=PREPROCESSING_VERSION,
        versions={library: version(library) for library in _LIBRARIES} | {"cxrflow": __version__},
    )
    split.save(job.store, model.split)
    for fit, outcome in zip(fits, outcomes, strict=True):
        key = {"fitting": model.fitting, "repeat": fit.repeat, "fold": fit.fold}
        decisions = zip(
            split.ids(fit.test),
            *(a.tolist() for a in outcome.fusion.decide(outcome.test)),
            strict=True,
        )
        job.store[schemas.TESTED].insert(
            [
                key | {"image_id": i, "predicted": label, "probabilities": p}
                for i, label, p in decisions
            ]
        )
    job.store[schemas.TESTED].tidy()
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
        network, size = member.network, resolved.sizes[member.network]
        weights = tuned[network].weights() if network in tuned else resolved.bases[network]
        assert weights is not None
        shape = feature_shape(job.store, weights, member.features, size)
        networks[name] = Fitted(weights, size, shape)
    return networks


def _record(split: Split, fit: Fit, outcome: FitOutcome) -> dict[str, Any]:
    def measure(rows: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
        truth = split.cohort.targets[rows]
        return fit_metrics(truth, *outcome.fusion.decide(scores), split.cohort.classes)

    return {
        "repeat": fit.repeat,
        "fold": fit.fold,
        "images": {part: len(getattr(fit, part)) for part in PARTS},
        "metrics": measure(fit.test, outcome.test),
        "validation_accuracy": measure(fit.validation, outcome.validation)["accuracy"],
    }
