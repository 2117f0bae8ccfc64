"""Giving a name an operating point that calls one class at a target sensitivity, or dropping it."""

from dataclasses import dataclass
from typing import Any

from cxrflow.data import datasets
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.models.manifest import Manifest
from cxrflow.models.publishing import Version, fit_point, save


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
    job: Job, row: dict[str, Any], label: str | None, sensitivity: float | None
) -> ThresholdResult:
    """Point the row's name at its model with this target; with None for both, with no target."""
    store = job.store
    model, point = Manifest.load(store, row["manifest"]), None
    if label is not None and sensitivity is not None:
        point = fit_point(store, model, label, sensitivity)

    def predict(final: Manifest) -> None:
        if row["dataset"] is not None:  # An imported model has no images here.
            paths = datasets.read_dataset(store, row["dataset"]).paths()
            compute(job, paths, final.stored_steps(), "Predicting")

    version = Version(model, row).at(point)
    published = save(store, row["name"], version, predict)["model"]
    job.outcome.update(model=published)
    return ThresholdResult(published, **version.model.named_point() or {})
