"""Publishing a version under a name, with the operating point that belongs to that name.

A name's target is read from the version that it points at, so the two cannot disagree.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrflow.data.spelling import fold
from cxrflow.errors import CxrflowError
from cxrflow.models.fitting import fit_metrics, mean_fit_metrics
from cxrflow.models.held_out import own_test
from cxrflow.models.manifest import Manifest
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import current_model, derived_key, publish_model
from cxrflow.store.tables.table import matching
from cxrflow.tasks.operating_point import OperatingPoint, choose


@dataclass(frozen=True)
class Version:
    """A model that is about to be published."""

    model: Manifest
    columns: Mapping[str, Any]
    """The rest of its row: training_key, recipe, run_id, and dataset and trainings if any."""

    def at(self, point: OperatingPoint | None) -> "Version":
        """The same training with another operating point, or with none."""
        if point == self.model.operating_point:
            return self
        model = self.model.model_copy(update={"operating_point": point, "metrics": {}})
        key = derived_key(self.columns["training_key"], point and (point.label, point.target))
        return Version(model, {**self.columns, "training_key": key})


@dataclass(frozen=True)
class Published:
    row: dict[str, Any]
    threshold_error: str | None = None
    """Why the name's operating point does not fit this version, so that the name stayed."""


def fit_point(store: Store, model: Manifest, label: str, sensitivity: float) -> OperatingPoint:
    numbers = {fold(name): index for index, name in enumerate(model.classes)}
    if fold(label) not in numbers:
        raise CxrflowError(f"The model has no class {label!r}, only {', '.join(model.classes)}.")
    if model.held_out is None:
        raise CxrflowError(
            "The model held out no training images to choose a threshold on. "
            "Train it again with --set validation_size=0.2."
        )
    unseen = store.artifacts.arrays(model.held_out)
    shares = model.fusion().probabilities(unseen["scores"])
    return choose(unseen["labels"], shares, numbers[fold(label)], sensitivity)


def publish(
    store: Store, name: str, version: Version, predict: Callable[[Manifest], object] | None = None
) -> Published:
    """Publish a trained or imported model, at the operating point of ``name`` if that has one."""
    current = current_model(store, name)
    held = current and Manifest.load(store, current["manifest"]).named_point()
    if not current or not held:
        return Published(save(store, name, version, predict))
    try:
        point = fit_point(store, version.model, held["label"], held["target"])
    except CxrflowError as error:
        row = save(store, name, version, predict, move_name=False)
        return Published(
            row,
            f"{name} still means {current['model']}: its operating point ({held['label']} at a "
            f"sensitivity of {held['target']:g}) cannot be fitted for {row['model']}. {error}",
        )
    return Published(save(store, name, version.at(point), predict))


def save(
    store: Store,
    name: str,
    version: Version,
    predict: Callable[[Manifest], object] | None,
    *,
    move_name: bool = True,
) -> dict[str, Any]:
    """Store the predictions, then the row unless the name has it already, then move the name."""
    if predict is not None:
        predict(version.model)
    row = _existing(store, name, version.model) or _row(store, name, version)
    return publish_model(store, name, row, move_name=move_name)


def stored_point(store: Store, manifest: str) -> dict[str, Any] | None:
    try:
        return Manifest.load(store, manifest).named_point()
    except CxrflowError:
        return None  # A damaged model can still be listed and removed.


def successor(
    store: Store, removed: dict[str, Any], others: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The row, if any, that a name falls back to: the last with the same target, or the last."""

    def target(row: dict[str, Any]) -> object:
        point = stored_point(store, row["manifest"])
        return point and (point["label"], point["target"])

    wanted = target(removed)
    return ([row for row in others if target(row) == wanted] or others)[-1:]


def _existing(store: Store, name: str, model: Manifest) -> dict[str, Any] | None:
    """The same model among the name's versions, whichever job made it."""
    same = matching(name=name, split=model.split, predictions_table=model.predictions().name)
    for row in store[schemas.MODELS].read(same).sort_by("version").to_pylist():
        other = Manifest.load(store, row["manifest"])
        if all(getattr(other, f) == getattr(model, f) for f in ("recipe", "protocol", "fitting")):
            return dict(row)
    return None


def _row(store: Store, name: str, version: Version) -> dict[str, Any]:
    model, columns = version.model, version.columns
    if not model.metrics and columns.get("dataset"):  # An imported model has no images here.
        tested = own_test(store, name, model).outcomes
        fits = [tested.take(tested.fits == fit) for fit in np.unique(tested.fits)]
        metrics = [fit_metrics(f.truth, f.predicted, f.probabilities, f.classes) for f in fits]
        model = model.model_copy(update={"metrics": mean_fit_metrics(metrics)})
    return {**columns, **model.row(store), "trainings": columns.get("trainings", [])}
