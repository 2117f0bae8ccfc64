"""A model: its manifest, and what the store records of where it came from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import ImageSet
from cxrflow.data.sources.files import identify_paths
from cxrflow.data.splits.seen import SavedFit
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import Interactive
from cxrflow.graph.step import Worker, in_order
from cxrflow.hashing import fingerprint
from cxrflow.locations import Location
from cxrflow.models.manifest import Manifest
from cxrflow.options import Execution
from cxrflow.store import models
from cxrflow.store.directory import Store
from cxrflow.tasks.operating_point import OperatingPoint

_HEADLINE_METRICS = ("balanced_accuracy", "roc_auc", "accuracy", "macro_f1")


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """One version of a model. It loads its networks on first use and keeps them."""

    store: Store
    manifest: Manifest
    recipe_name: str
    run_id: str
    training_key: str
    """Equal for models that have the same training and the same target sensitivity."""
    dataset: str | None = None
    """None for an imported model, which has no images here."""
    trainings: Sequence[Mapping[str, Any]] = ()
    """The network, repeat, fold and key of each fine-tuning."""
    name: str = ""
    """``NAME@N``, once it is published."""
    execution: Execution = field(default_factory=lambda: Execution("inline"))

    def __repr__(self) -> str:
        return f"<Model {self.name}: {', '.join(self.classes)}>"

    @property
    def classes(self) -> tuple[str, ...]:
        """The order of ``probabilities`` and ``scores``."""
        return self.manifest.classes

    @property
    def base_name(self) -> str:
        """``NAME``, which all its versions share."""
        return self.name.rpartition("@")[0]

    @cached_property
    def saved_fit(self) -> SavedFit:
        return SavedFit.read(self.store, self.manifest.split, self.manifest.task)

    def predict(self, paths: Location | Sequence[Location]) -> pa.Table:
        """The columns that ``score`` writes, a row for each path in order. Nothing is stored."""
        images = identify_paths([paths] if isinstance(paths, str | os.PathLike) else paths)
        rows, errors = self._interactive(images.paths())
        [predicted] = rows.values()
        order = pc.index_in(images["image_id"], predicted["image_id"].combine_chunks())
        return scores_file(self, images.refusing(errors), predicted.take(order))

    def dense_codes(self, member: str, ids: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """The image behind each atom, and the ridge codes (len(ids), atoms) of scored images."""
        manifest = self.manifest
        if member not in (names := manifest.dictionaries):
            fix = f"Use one of {', '.join(names)}" if names else "Its recipe has none"
            raise CxrflowError(f"{self.name} has no dictionary named {member!r}. {fix}.")
        worker = Worker(self.store, *self.execution.on(gpu=True))
        head = manifest.recipe.members[member].head
        atoms = head.load(worker, manifest.fitted[member], manifest.task)
        vectors = manifest.vectors(member).rows(self.store, ids).load()
        return atoms.ids.to_pylist(), atoms.classifier.dense_code(vectors, atoms.own(ids))

    @cached_property
    def _interactive(self) -> Interactive:
        steps = tuple(in_order([self.manifest.predictions()]))
        return Interactive(self.store, self.execution, steps, steps[-1:])


def find_model(store: Store, reference: str) -> Model:
    """``NAME@N``, or the version that ``NAME`` means."""
    return _from_row(store, models.find_row(store, reference))


def find_training(store: Store, training_key: str) -> Model | None:
    """A model with this training, whatever its name and operating point."""
    rows = [row for row in models.rows(store) if _training(row["training_key"]) == training_key]
    return _from_row(store, min(rows, key=lambda row: row["training_key"])) if rows else None


def stored_models(store: Store, name: str | None = None) -> list[Model]:
    """All, or the versions of one name, oldest first. One whose manifest is lost is left out."""
    rows = [row for row in models.rows(store) if name in (None, row["name"])]
    rows.sort(key=lambda row: row["created"])
    return [_from_row(store, row) for row in rows if not store.artifacts.fault(row["manifest"])]


def at_points(model: Model, points: Sequence[OperatingPoint]) -> Model:
    """The same training with other operating points, or with none, and not yet published."""
    points = tuple(sorted(points, key=lambda point: point.label))
    if points == model.manifest.points:
        return model
    held = points if points[1:] else next(iter(points), None)
    manifest = model.manifest.model_copy(update={"operating_point": held, "metrics": {}})
    targets: list[object] = [(point.label, point.target) for point in points]
    key = f"{_training(model.training_key)}/{fingerprint(*targets or [None])}"
    return replace(model, manifest=manifest, training_key=key, name="")


def save_model(model: Model, name: str, *, move_name: bool = True) -> Model:
    """Give a model the next version of ``name``, unless that name already has it."""
    store, manifest = model.store, model.manifest
    digest = manifest.save(store)
    members = [
        {"member": m, "features_table": manifest.vectors(m).name}
        | {"scores_table": manifest.scores(m).name}
        for m in manifest.recipe.members
    ]
    row = {
        **{key: getattr(model, key) for key in ("dataset", "run_id", "training_key", "trainings")},
        **{key: getattr(manifest, key) for key in ("classes", "preprocessing", "split")},
        **{key: manifest.metrics.get(key) for key in _HEADLINE_METRICS},
        "recipe": model.recipe_name,
        "calibrated": manifest.temperature is not None,
        "manifest": digest,
        "predictions_table": manifest.predictions().name,
        "members": members,
        "tables": [step.name for step in manifest.stored_steps()],
        "artifacts": [digest, *manifest.artifacts()],
    }
    return _from_row(store, models.publish_row(store, name, row, move_name=move_name))


def scores_file(model: Model, images: ImageSet, predicted: pa.Table) -> pa.Table:
    """A row for every file; ``predicted`` runs parallel to ``images``, null where refused."""
    ids, probabilities = images["image_id"], predicted["probabilities"]
    parts = model.saved_fit.find(ids)["part"].fill_null("new")
    return pa.table(
        {
            "path": images["path"],
            "image_id": ids,
            "model": pa.repeat(model.name, len(ids)),
            "label": predicted["label"],
            "confidence": predicted["confidence"],
            **{f"p_{c}": pc.list_element(probabilities, i) for i, c in enumerate(model.classes)},
            "part": pc.if_else(predicted["label"].is_valid(), parts, None),
            "error": images["error"],
            "unfamiliar": predicted["unfamiliar"],
        }
    )


def _training(training_key: str) -> str:
    return training_key.partition("/")[0]


def _from_row(store: Store, row: Mapping[str, Any]) -> Model:
    manifest = Manifest.model_validate_json(store.artifacts.read(row["manifest"]))
    fields = ("recipe", "run_id", "training_key", "dataset", "trainings", "model")
    return Model(store, manifest, *(row[name] for name in fields))
