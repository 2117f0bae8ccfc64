"""A dataset's split: saved sides, a parent model's images, and the snapshot that a model keeps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets
from cxrflow.data.conditions import meeting, meeting_among
from cxrflow.data.images import ImageSet, among, counts, last_of_each
from cxrflow.data.splits.cohort import Cohort, first_reasons, select_cohort
from cxrflow.data.splits.given import PARTS
from cxrflow.data.splits.planning import OUTSIDE, Fit, SplitPlan, plan_splits
from cxrflow.data.splits.seen import tied_to
from cxrflow.errors import CxrflowError
from cxrflow.hashing import fingerprint
from cxrflow.options import SplitConfig
from cxrflow.store import splits as stored
from cxrflow.store.directory import Store

SEEN_BY_PARENT = "copy or patient seen by the starting model"


@dataclass(frozen=True)
class Split:
    cohort: Cohort
    plan: SplitPlan
    inherited: pa.Array
    """The sorted ids of the images that the starting model saw."""

    def ids(self, rows: np.ndarray) -> list[str]:
        return self.cohort.ids.take(rows).to_pylist()

    def files_of(self, files: pa.Table, fits: Sequence[Fit]) -> pa.Table:
        """Those of ``files`` whose images these fits use."""
        rows = np.concatenate([getattr(fit, part) for fit in fits for part in PARTS])
        return files.filter(among(files["image_id"], self.cohort.ids.take(rows)))

    def name(self) -> str:
        fits = [[getattr(fit, part).tolist() for part in PARTS] for fit in self.plan.fits]
        cohort = self.cohort.ids.to_pylist(), self.cohort.targets.tolist(), self.cohort.classes
        groups = self.plan.groups.tolist()
        left_out = dict(zip(*self.plan.left_out.to_pydict().values(), strict=True))
        return fingerprint(cohort, fits, groups, left_out, self.inherited.to_pylist())

    def left_out(self) -> dict[str, int]:
        return dict(Counter(counts(self.plan.left_out["reason"])).most_common())

    def without_patient(self) -> dict[str, int]:
        cohort = self.cohort
        known = cohort.files.any_file(cohort.files["patient_id"].is_valid())[cohort.rows]
        outside = self.plan.left_out.filter(pc.field("reason") == OUTSIDE)["image_id"]
        known |= among(cohort.ids, outside)
        sizes = cohort.task.positives(cohort.targets[~known]).sum(axis=0).tolist()
        return {name: size for name, size in zip(cohort.classes, sizes, strict=True) if size}

    def save(self, store: Store, name: str) -> None:
        fits = {(fit.repeat, fit.fold): self._rows(fit) for fit in self.plan.fits}
        stored.add_split(store, name, fits, self.plan.left_out)

    def _rows(self, fit: Fit) -> pa.Table:
        parts = [getattr(fit, part) for part in PARTS]
        rows, cohort = np.concatenate(parts), self.cohort
        own = {
            "image_id": cohort.ids.take(rows),
            "part": pa.array(PARTS).take(np.repeat(range(len(PARTS)), list(map(len, parts)))),
            "label": cohort.task.labels(cohort.targets[rows]),
            "group_id": self.plan.groups[rows],
        }
        parent = {"image_id": self.inherited, "part": pa.repeat("train", len(self.inherited))}
        both = pa.concat_tables([pa.table(parent), pa.table(own)], promote_options="default")
        return last_of_each(both)


def try_split(
    store: Store, dataset: str, files: ImageSet, protocol: SplitConfig, validation: float | None
) -> Cohort:
    """Raise now, before any image is decoded, if these files could not be split."""
    cohort = select_cohort(files, pa.table({}), protocol)
    saved = stored.read_sides(store, dataset, protocol.key())
    plan_splits(cohort, protocol, saved, validation)
    if protocol.where is not None:
        meeting_among(store, files, protocol.where)
    return cohort


def make_split(
    store: Store,
    dataset: str,
    files: ImageSet,
    protocol: SplitConfig,
    validation: float | None,
    inherited: pa.Array,
) -> Split:
    copies = datasets.dataset_copies(store, dataset, files)
    cohort = select_cohort(datasets.identified(store, files), copies, protocol)
    within = None
    if protocol.where is not None:
        within = among(cohort.ids, meeting(store, dataset, protocol.where))
    while True:
        saved = stored.read_sides(store, dataset, protocol.key())
        plan = plan_splits(cohort, protocol, saved, validation, within)
        if not len(plan.sides):
            break
        # Another job may place some of these images first, so plan again from what is stored.
        stored.add_sides(store, dataset, protocol.key(), plan.sides)
    if len(inherited):
        plan = _without_seen(plan, cohort, tied_to(store, cohort, protocol, inherited))
    return Split(cohort.without(plan.dropped), plan, inherited)


def _without_seen(plan: SplitPlan, cohort: Cohort, seen: np.ndarray) -> SplitPlan:
    fits, held_out = [], np.zeros(len(seen), bool)
    for fit in plan.fits:
        held_out[fit.validation] = held_out[fit.test] = True
        fit = replace(
            fit, validation=fit.validation[~seen[fit.validation]], test=fit.test[~seen[fit.test]]
        )
        if not len(fit.test):
            raise CxrflowError(
                "The starting model has seen every test image, or its copy or patient. "
                "Use that model's own --seed and split options, or new data."
            )
        fits.append(fit)
    dropped = first_reasons(cohort.ids, {SEEN_BY_PARENT: held_out & seen})
    return replace(
        plan, fits=fits, left_out=last_of_each(pa.concat_tables([plan.left_out, dropped]))
    )
