"""The images that a model is evaluated on: its own test part, or what it never saw of a dataset."""

from dataclasses import dataclass

import numpy as np

from cxrflow.data.images import counts
from cxrflow.data.splits.seen import SavedFit, Unseen
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.outcomes import Outcomes
from cxrflow.models.manifest import Manifest
from cxrflow.store import schemas
from cxrflow.store.arrays import to_array
from cxrflow.store.directory import Store
from cxrflow.store.splits import left_out_reasons, read_split
from cxrflow.store.tables.table import matching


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


def saved_fit(store: Store, model: Manifest) -> SavedFit:
    return SavedFit.read(store, model.split, model.task)


def own_test(store: Store, name: str, model: Manifest) -> Tested:
    """What each fit said of its test part. An operating point belongs to the saved fit alone."""
    point, keys = model.operating_point, ["repeat", "fold", "image_id"]
    first = {} if point is None else {"repeat": 0, "fold": 0}
    said = store[schemas.TESTED].read(matching(fitting=model.fitting, **first))
    truth = read_split(store, model.split, part="test", **first)
    said, truth = (rows.sort_by([(key, "ascending") for key in keys]) for rows in (said, truth))
    if not len(said) or said.select(keys) != truth.select(keys):
        raise CxrflowError(f"This store has no test images of {name}. Give --dataset.")

    shares = to_array(said["probabilities"], (len(model.classes),))
    outcomes = Outcomes(
        model.task,
        model.task.targets(truth["label"]),
        said["predicted"].to_numpy() if point is None else model.fusion().labels(shares),
        shares,
        truth["group_id"].to_numpy(),
        said["repeat"].to_numpy() + said["fold"].to_numpy(),  # One of the two is always 0.
    )
    fits, by = outcomes.fits.max() + 1, model.protocol.split_by
    scope = f"The held-out test part, split by {by}"
    if fits > 1:
        scope = f"Mean of {fits} {'folds' if model.protocol.folds else 'hold-outs'}, split by {by}"
    left_out = counts(left_out_reasons(store, model.split))
    return Tested(said["image_id"].to_pylist(), outcomes, scope, left_out)


def predicted_on(store: Store, model: Manifest, unseen: Unseen, dataset: str) -> Tested:
    step = model.predictions()
    said = store[step.table].find(unseen.ids, ["label", "probabilities"])
    predicted = model.task.targets(said["label"])
    outcomes = Outcomes(
        model.task, unseen.targets, predicted, step.column.of(said), unseen.groups, 0 * predicted
    )
    scope = f"The images of {dataset} that were not trained on"
    return Tested(unseen.ids.to_pylist(), outcomes, scope, unseen.left_out)
