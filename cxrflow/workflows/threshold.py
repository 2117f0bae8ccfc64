"""A new version of a model that calls one class at a target sensitivity."""

from dataclasses import dataclass, replace
from typing import Any

from cxrflow.datasets.spelling import fold
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.metrics import classification_metrics
from cxrflow.evaluation.operating_point import choose
from cxrflow.hashing import fingerprint
from cxrflow.store.models import publish_model
from cxrflow.workflows import datasets
from cxrflow.workflows.compute import compute
from cxrflow.workflows.held_out import own_test
from cxrflow.workflows.job import Job
from cxrflow.workflows.manifest import Manifest


@dataclass(frozen=True)
class ThresholdResult:
    """``sensitivity`` and ``specificity`` are of the held-out training images that chose it."""

    model: str
    label: str
    target: float
    threshold: float
    sensitivity: float
    specificity: float


def set_threshold(job: Job, row: dict[str, Any], label: str, sensitivity: float) -> ThresholdResult:
    store = job.store
    model = Manifest.load(store, row["manifest"])
    numbers = {fold(name): index for index, name in enumerate(model.classes)}
    if fold(label) not in numbers:
        raise CxrflowError(
            f"{row['model']} has no class {label!r}. Use one of {', '.join(model.classes)}."
        )
    if model.held_out is None:
        raise CxrflowError(
            f"{row['model']} held out no training images to choose a threshold on. "
            "Train it again with --set validation_size=0.2."
        )
    unseen = store.artifacts.arrays(model.held_out)
    _, shares = replace(model.fusion(), operating_point=None).decide(unseen["scores"])
    point = choose(unseen["labels"], shares, numbers[fold(label)], sensitivity)
    model = model.model_copy(update={"operating_point": point})

    metrics = {"accuracy": None, "macro_f1": None}
    if row["dataset"] is not None:  # An imported model has no images here.
        outcomes = own_test(store, row["model"], model).outcomes
        metrics = classification_metrics(outcomes.truth, outcomes.predicted, model.classes)
        paths = datasets.paths_by_id(datasets.read_entries(store, row["dataset"]))
        compute(job, paths, model.stored_steps(), "Predicting")
    made = model.model_copy(update={"metrics": metrics, "fits": []}).row(store)
    made |= {"trainings": row["trainings"], "training_key": fingerprint(made["manifest"])}
    published = publish_model(store, row["name"], row | made)
    job.outcome.update(model=published["model"])
    facts: dict[str, Any] = vars(point) | {"label": model.classes[point.label]}
    return ThresholdResult(published["model"], **facts)
