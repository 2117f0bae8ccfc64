"""The images that a model is evaluated on: its own test part, or what it never saw of a dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from cxrflow.data import datasets
from cxrflow.data.members import Member, as_seen_from
from cxrflow.data.patients import well_known_patient
from cxrflow.data.spelling import fold
from cxrflow.data.splits.cohort import single_labels
from cxrflow.data.splits.saved import saved_fit
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.outcomes import Outcomes
from cxrflow.models.manifest import Manifest
from cxrflow.store import schemas
from cxrflow.store.arrays import to_array
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching

SEEN, SEEN_COPY, SEEN_PATIENT = "trained on", "copy trained on", "patient trained on"
IGNORED = "class mapped to nothing"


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


@dataclass(frozen=True)
class Unseen:
    """The usable images of a dataset, with labels in the model's own classes."""

    ids: list[str]
    labels: np.ndarray
    groups: np.ndarray
    left_out: dict[str, int]


def seen_images(store: Store, model: Manifest) -> list[dict[str, Any]]:
    return [row for row in saved_fit(store, model.split) if row["part"] != "test"]


def own_test(store: Store, name: str, model: Manifest) -> Tested:
    """What each fit said of its test part. An operating point belongs to the saved fit alone."""
    point, keys = model.operating_point, ["repeat", "fold", "image_id"]
    first = {} if point is None else {"repeat": 0, "fold": 0}
    said = store[schemas.TESTED].read(matching(fitting=model.fitting, **first))
    truth = store[schemas.SPLITS].read(matching(split=model.split, part="test", **first))
    said, truth = (rows.sort_by([(key, "ascending") for key in keys]) for rows in (said, truth))
    if not len(said) or said.select(keys) != truth.select(keys):
        raise CxrflowError(f"This store has no test images of {name}. Give --dataset.")

    shares = to_array(said["probabilities"], (len(model.classes),))
    number = {label: index for index, label in enumerate(model.classes)}
    outcomes = Outcomes(
        model.task,
        np.array([number[label] for label in truth["label"].to_pylist()]),
        said["predicted"].to_numpy() if point is None else model.fusion().labels(shares),
        shares,
        truth["group_id"].to_numpy(),
        said["repeat"].to_numpy() + said["fold"].to_numpy(),  # One of the two is always 0.
    )
    fits, by = outcomes.fits.max() + 1, model.protocol.split_by
    scope = f"The held-out test part, split by {by}"
    if fits > 1:
        scope = f"Mean of {fits} {'folds' if model.protocol.folds else 'hold-outs'}, split by {by}"
    reasons = store[schemas.LEFT_OUT].read(matching(split=model.split))["reason"].to_pylist()
    return Tested(said["image_id"].to_pylist(), outcomes, scope, dict(Counter(reasons)))


def unseen_images(
    store: Store,
    dataset: str,
    models: Sequence[tuple[dict[str, Any], Manifest]],
    mapping: Mapping[str, str],
    same_patients: bool,
) -> Unseen:
    """Leave out all that any of the models saw: images, their copies, patients and studies."""
    entries = datasets.read_entries(store, dataset)
    members, classes = (
        datasets.identified(store, datasets.as_members(entries)),
        models[0][1].classes,
    )
    label_of = _class_numbers(
        {m.findings[0] for m in members if len(set(m.findings)) == 1}, classes, mapping
    )
    seen: list[Member] = []
    for row, model in models:
        images = {image["image_id"] for image in seen_images(store, model)}
        theirs = datasets.read_entries(store, row["dataset"])
        trained = datasets.members_among(store, images, theirs)
        if not same_patients and row["dataset"] != dataset:
            # A public dataset's file name is one person everywhere.
            named = _named_patients([e for e in theirs if e["image_id"] in images])
            trained = as_seen_from(members, trained, named & _named_patients(entries))
        seen += trained

    links = datasets.link_members(store, [*members, *seen])
    label, unusable = single_labels(members, links)
    verdicts = {image: IGNORED for image, name in label.items() if label_of[name] is None}
    verdicts |= unusable
    ties = zip(
        (SEEN, SEEN_COPY, SEEN_PATIENT), links.ties_to({m.image_id for m in seen}), strict=True
    )
    for reason, tied in reversed(list(ties)):  # The closest tie is the one that is told.
        verdicts |= dict.fromkeys(compress(links.ids, tied), reason)
    here = sorted({member.image_id for member in members})
    ids = [image for image in here if image not in verdicts]
    left_out = dict(Counter(verdicts[image] for image in here if image in verdicts))
    if not ids:
        counts = "; ".join(f"{count:,} {text}" for text, count in left_out.items())
        raise CxrflowError(
            f"No image of {dataset} is left to test on ({counts}). Use new, labelled data."
        )
    labels = np.array([label_of[label[image]] for image in ids])
    group = dict(zip(links.ids, links.groups().tolist(), strict=True))
    return Unseen(ids, labels, np.array([group[image] for image in ids]), left_out)


def predicted_on(store: Store, model: Manifest, unseen: Unseen, dataset: str) -> Tested:
    step = model.predictions()
    said = store[step.table].find(unseen.ids, ["label", "probabilities"])
    predicted = np.array([model.classes.index(label) for label in said["label"].to_pylist()])
    outcomes = Outcomes(
        model.task, unseen.labels, predicted, step.column.of(said), unseen.groups, 0 * predicted
    )
    scope = f"The images of {dataset} that were not trained on"
    return Tested(unseen.ids, outcomes, scope, unseen.left_out)


def _named_patients(entries: list[dict[str, Any]]) -> set[str]:
    return {e["patient_id"] for e in entries if e["patient_id"] == well_known_patient(e["path"])}


def _class_numbers(
    theirs: set[str], ours: tuple[str, ...], mapping: Mapping[str, str]
) -> dict[str, int | None]:
    """The model's class for each of the dataset's; None for one that is mapped to nothing."""
    number: dict[str, int | None] = {fold(name): index for index, name in enumerate(ours)} | {
        "": None
    }
    renamed = {fold(old): fold(new) for old, new in mapping.items()}
    for old, new in mapping.items():
        if fold(old) not in map(fold, theirs) or fold(new) not in number:
            raise CxrflowError(
                f"--map {old}={new} does not fit. The dataset has {', '.join(sorted(theirs))}; "
                f"the model has {', '.join(ours)}."
            )
    targets = {name: renamed.get(fold(name), fold(name)) for name in sorted(theirs)}
    if strangers := [name for name, target in targets.items() if target not in number]:
        raise CxrflowError(
            f"The model has no class for {', '.join(strangers)}; it has {', '.join(ours)}. "
            "Give --map THEIRS=OURS for each, or --map THEIRS= to leave one out."
        )
    return {name: number[target] for name, target in targets.items()}
