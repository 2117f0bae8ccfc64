"""A dataset's split: saved sides, a parent model's images, and the snapshot that a model keeps."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cxrflow.data import datasets
from cxrflow.data.members import Member, as_seen_from
from cxrflow.data.splits.cohort import Cohort, select_cohort
from cxrflow.data.splits.planning import Fit, SplitPlan, plan_splits
from cxrflow.errors import CxrflowError
from cxrflow.hashing import fingerprint
from cxrflow.options import SplitConfig
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import in_saved_fit
from cxrflow.store.tables.table import matching

PARTS = ("train", "validation", "test")
SEEN_BY_PARENT = "copy or patient seen by the starting model"


@dataclass(frozen=True)
class Split:
    cohort: Cohort
    plan: SplitPlan
    inherited: frozenset[str]
    """Images that the starting model saw."""

    def ids(self, rows: np.ndarray) -> list[str]:
        return [self.cohort.ids[row] for row in rows]

    def ids_in(self, fit: Fit) -> list[str]:
        return self.ids(np.concatenate([fit.train, fit.validation, fit.test]))

    def name(self) -> str:
        fits = [[getattr(fit, part).tolist() for part in PARTS] for fit in self.plan.fits]
        cohort = self.cohort.ids, self.cohort.targets.tolist(), self.cohort.classes
        groups = self.plan.groups.tolist()
        return fingerprint(cohort, fits, groups, self.plan.left_out, sorted(self.inherited))

    def left_out(self) -> dict[str, int]:
        return dict(Counter(self.plan.left_out.values()).most_common())

    def without_patient(self) -> dict[str, int]:
        known = {member.image_id for member in self.cohort.members if member.patient_id}
        labels = zip(self.cohort.ids, self.cohort.targets, strict=True)
        counts = Counter(self.cohort.classes[label] for i, label in labels if i not in known)
        return dict(sorted(counts.items()))

    def save(self, store: Store, name: str) -> None:
        for fit in self.plan.fits:
            key = {"split": name, "repeat": fit.repeat, "fold": fit.fold}
            rows = {image: {"part": "train"} for image in self.inherited}
            for part in PARTS:
                rows |= {self.cohort.ids[row]: self._row(row, part) for row in getattr(fit, part)}
            store[schemas.SPLITS].insert([key | {"image_id": i} | row for i, row in rows.items()])
        reasons = self.plan.left_out.items()
        store[schemas.LEFT_OUT].insert(
            [{"split": name, "image_id": i, "reason": r} for i, r in reasons]
        )
        store[schemas.SPLITS].tidy()
        store[schemas.LEFT_OUT].tidy()

    def _row(self, row: int, part: str) -> dict[str, Any]:
        label = self.cohort.classes[self.cohort.targets[row]]
        return {"part": part, "label": label, "group_id": int(self.plan.groups[row])}


def saved_fit(store: Store, split: str) -> list[dict[str, Any]]:
    """The rows of the fit that became the model, by image id."""
    rows = store[schemas.SPLITS].read(in_saved_fit(split))
    return list(rows.sort_by("image_id").to_pylist())


def try_split(
    store: Store,
    dataset: str,
    members: list[Member],
    protocol: SplitConfig,
    validation: float | None,
) -> Cohort:
    """Raise now, before any image is decoded, if these files could not be split."""
    cohort = select_cohort(members, [], protocol.classes)
    plan_splits(cohort, protocol, _saved_sides(store, dataset, protocol), validation)
    return cohort


def make_split(
    store: Store,
    dataset: str,
    members: list[Member],
    protocol: SplitConfig,
    validation: float | None,
    inherited: frozenset[str],
) -> Split:
    copies = datasets.dataset_copies(store, dataset, members)
    cohort = select_cohort(datasets.identified(store, members), copies, protocol.classes)
    key = {"dataset": dataset, "protocol": protocol.key()}
    while True:
        plan = plan_splits(cohort, protocol, _saved_sides(store, dataset, protocol), validation)
        if not plan.sides:
            break
        # Another job may place some of these images first, so plan again from what is stored.
        sides = plan.sides.items()
        store[schemas.SIDES].insert(
            [key | {"repeat": repeat, "image_id": i, "side": side} for (repeat, i), side in sides]
        )
        store[schemas.SIDES].tidy()
    if inherited:
        plan = _without_seen(plan, cohort, _seen(store, cohort, protocol, inherited))
    return Split(cohort, plan, inherited)


def _saved_sides(store: Store, dataset: str, protocol: SplitConfig) -> dict[tuple[int, str], int]:
    saved = store[schemas.SIDES].read(matching(dataset=dataset, protocol=protocol.key()))
    repeats, images, sides = (saved[name].to_pylist() for name in ("repeat", "image_id", "side"))
    return dict(zip(zip(repeats, images, strict=True), sides, strict=True))


def _seen(
    store: Store, cohort: Cohort, protocol: SplitConfig, inherited: frozenset[str]
) -> np.ndarray:
    """A mask over the cohort: images whose copy, patient or study the starting model saw."""
    seen = as_seen_from(cohort.members, datasets.members_among(store, set(inherited), []))
    links = datasets.link_members(store, [*cohort.members, *seen])
    *_, tied = links.under(protocol).ties_to(inherited)
    row = {image: number for number, image in enumerate(links.ids)}
    return tied[[row[image] for image in cohort.ids]]


def _without_seen(plan: SplitPlan, cohort: Cohort, seen: np.ndarray) -> SplitPlan:
    fits, left_out = [], dict(plan.left_out)
    for fit in plan.fits:
        held_out = np.concatenate([fit.validation, fit.test])
        left_out |= {cohort.ids[row]: SEEN_BY_PARENT for row in held_out[seen[held_out]]}
        fit = replace(
            fit, validation=fit.validation[~seen[fit.validation]], test=fit.test[~seen[fit.test]]
        )
        if not len(fit.test):
            raise CxrflowError(
                "The starting model has seen every test image, or its copy or patient. "
                "Use that model's own --seed and split options, or new data."
            )
        fits.append(fit)
    return replace(plan, fits=fits, left_out=left_out)
