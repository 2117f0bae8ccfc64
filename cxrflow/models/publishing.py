"""Publishing a version under a name, with the operating point that belongs to that name.

A name's target is read from the version that it points at, so the two cannot disagree.
"""

from dataclasses import dataclass, replace

import numpy as np

from cxrflow.data.datasets import read_dataset
from cxrflow.data.spelling import fold
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.models.model import Model, at_points, find_model, save_model, stored_models
from cxrflow.models.tested import own_test
from cxrflow.store import models
from cxrflow.store.directory import Store
from cxrflow.tasks.metrics import mean_metrics
from cxrflow.tasks.operating_point import OperatingPoint, choose


@dataclass(frozen=True)
class ThresholdResult:
    """``sensitivity`` and ``specificity`` are of the held-out training images that chose it.

    All but ``model`` are None when the operating point was cleared.
    """

    model: str
    label: str | None = None
    target: float | None = None
    threshold: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None


def set_threshold(
    job: Job, model: Model, label: str | None, sensitivity: float | None
) -> ThresholdResult:
    """Point the model's name at it with this target; with None for both, with no target.

    A multi-label model keeps the targets of its other findings.
    """
    points = []
    if label is not None and sensitivity is not None:
        points = [_fit_point(model, label, sensitivity)]
        if not model.manifest.task.exclusive:
            points += [other for other in model.manifest.points if other.label != points[0].label]
    saved = _save(job, at_points(model, points), model.base_name)
    job.outcome.update(model=saved.name)
    chosen = (p for p in saved.manifest.named_points() if fold(p["label"]) == fold(label or ""))
    return ThresholdResult(saved.name, **next(chosen, {}))


def publish(job: Job, model: Model, name: str) -> tuple[Model, str | None]:
    """Publish a trained or imported model, at the operating points of ``name`` if that has any.

    If one does not fit the model, the name stays where it was, and the text says why.
    """
    current = find_model(job.store, name) if name in models.names(job.store) else None
    if current is None or not (targets := _targets(current)):
        return _save(job, model, name), None
    try:
        if len(targets) > 1 and model.manifest.task.exclusive:
            raise CxrflowError("A multi-class model has one operating point.")
        points = [_fit_point(model, *target) for target in targets]
    except CxrflowError as error:
        saved = _save(job, model, name, move_name=False)
        listing = ", ".join(f"{label} at a sensitivity of {target:g}" for label, target in targets)
        return saved, (
            f"{name} still means {current.name}: its operating point ({listing}) "
            f"cannot be fitted for {saved.name}. {error}"
        )
    return _save(job, at_points(model, points), name), None


def successor(store: Store, removed: str) -> str | None:
    """The version that a name falls back to: the last with the same targets, or the last."""
    targets = {m.name: _targets(m) for m in stored_models(store, removed.rpartition("@")[0])}
    wanted = targets.pop(removed, [])
    return [None, *targets, *(name for name in targets if targets[name] == wanted)][-1]


def _targets(model: Model) -> list[tuple[str, float]]:
    return [(model.classes[point.label], point.target) for point in model.manifest.points]


def _fit_point(model: Model, label: str, sensitivity: float) -> OperatingPoint:
    manifest, numbers = model.manifest, {fold(name): i for i, name in enumerate(model.classes)}
    if (number := numbers.get(fold(label))) is None:
        raise CxrflowError(f"The model has no class {label!r}, only {', '.join(model.classes)}.")
    if manifest.held_out is None:
        raise CxrflowError(
            "The model held out no training images to choose a threshold on. "
            "Train it again with --set validation_size=0.2."
        )
    unseen, task = model.store.artifacts.arrays(manifest.held_out), manifest.task
    known = task.known(unseen["labels"])[:, number]
    own = manifest.fusion().probabilities(unseen["scores"])[known, number]
    positive = task.positives(unseen["labels"])[known, number]
    point = choose(positive.astype(int), np.column_stack([1 - own, own]), 1, sensitivity)
    return replace(point, label=number)


def _save(job: Job, model: Model, name: str, *, move_name: bool = True) -> Model:
    """Store the predictions, then the row unless the name has it already, then move the name."""
    manifest = model.manifest
    if model.dataset is not None:
        files = read_dataset(job.store, model.dataset).paths()
        compute(job, files, manifest.stored_steps(), "Predicting")

    def is_same(other: Model) -> bool:
        fields = ("split", "recipe", "protocol", "fitting", "preprocessing")
        return (
            all(getattr(other.manifest, f) == getattr(manifest, f) for f in fields)
            and other.manifest.predictions() == manifest.predictions()
        )

    if same := next(filter(is_same, stored_models(job.store, name)), None):
        models.publish_row(job.store, name, {"training_key": same.training_key}, move_name)
        return same
    if not manifest.metrics and model.dataset is not None:
        tested, task = own_test(replace(model, name=name)).outcomes, manifest.task
        fits = [tested.take(tested.fits == fit) for fit in np.unique(tested.fits)]
        metrics = mean_metrics([task.metrics(f.truth, f.predicted, f.probabilities) for f in fits])
        model = replace(model, manifest=manifest.model_copy(update={"metrics": metrics}))
    return save_model(model, name, move_name=move_name)
