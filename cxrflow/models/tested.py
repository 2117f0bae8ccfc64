"""The images that a model is evaluated on: its own test part, or what it never saw of a dataset."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import counts
from cxrflow.data.splits.seen import Unseen
from cxrflow.errors import CxrflowError
from cxrflow.models.model import Model
from cxrflow.store.evaluations import test_predictions
from cxrflow.store.splits import left_out_reasons
from cxrflow.store.tables.arrays import to_array
from cxrflow.tasks.outcomes import Outcomes


@dataclass(frozen=True)
class Tested:
    """``ids`` runs parallel to the rows of ``outcomes``."""

    ids: list[str]
    outcomes: Outcomes
    scope: str
    left_out: dict[str, int]

    def of_saved_fit(self) -> "Tested":
        rows = np.flatnonzero(self.outcomes.fits == 0)
        return Tested(
            [self.ids[r] for r in rows], self.outcomes.take(rows), self.scope, self.left_out
        )


def own_test(model: Model) -> Tested:
    """Each fit's test predictions. An operating point belongs to the saved fit alone."""
    manifest, task, points = model.manifest, model.manifest.task, model.manifest.points
    first = {"repeat": 0, "fold": 0} if points else {}
    rows = test_predictions(model.store, manifest.fitting, manifest.split, **first)
    if rows is None:
        raise CxrflowError(f"This store has no test images of {model.name}. Give --dataset.")

    probabilities = to_array(rows["probabilities"], (len(model.classes),))
    labels = pc.coalesce(rows["label"], pa.array(model.classes).take(rows["predicted"]))
    outcomes = Outcomes(
        task,
        task.targets(rows["truth"]),
        manifest.fusion().predicted(probabilities) if points else task.targets(labels),
        probabilities,
        rows["group_id"].to_numpy(),
        rows["repeat"].to_numpy() + rows["fold"].to_numpy(),  # One of the two is always 0.
    )
    fits, by = outcomes.fits.max() + 1, manifest.protocol.split_by
    scope = f"The held-out test part, split by {by}"
    if fits > 1:
        scope = (
            f"Mean of {fits} {'folds' if manifest.protocol.folds else 'hold-outs'}, split by {by}"
        )
    left_out = counts(left_out_reasons(model.store, manifest.split))
    return Tested(rows["image_id"].to_pylist(), outcomes, scope, left_out)


def predicted_on(model: Model, unseen: Unseen, dataset: str) -> Tested:
    step, task = model.manifest.predictions(), model.manifest.task
    rows = model.store[step.table].find(unseen.ids, ["label", "probabilities"])
    predicted, fits = task.targets(rows["label"]), np.zeros(len(rows), int)
    outcomes = Outcomes(task, unseen.targets, predicted, step.values(rows), unseen.groups, fits)
    scope = f"The images of {dataset} that were not trained on"
    return Tested(unseen.ids.to_pylist(), outcomes, scope, unseen.left_out)
