"""Fit a recipe's encoders and heads on one fit's training part, and score its held-out parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.data.splits.planning import Fit, inner_folds
from cxrflow.data.splits.saved import Split
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step, Worker
from cxrflow.models.fusion import Fusion
from cxrflow.models.heads.head import Head, TrainingSet
from cxrflow.models.parts import Fitted
from cxrflow.models.recipes.spec import Recipe

_ROWS_AT_ONCE = 2_000
_FAMILIAR_ROWS, _FEWEST_FAMILIAR = 4_000, 10


@dataclass(frozen=True)
class FitOutcome:
    """Fused scores (images, classes) of the held-out parts; artifacts only for the saved fit."""

    fitted: dict[str, Fitted]
    validation: np.ndarray
    test: np.ndarray
    fusion: Fusion
    held_out: str | None = None
    familiarity: str | None = None


@dataclass(frozen=True)
class Fitting:
    job: Job
    recipe: Recipe
    split: Split
    fit: Fit
    files: pa.Table
    seed: int
    saved: bool
    """Whether this fit becomes the model."""

    def run(self, networks: Mapping[str, Fitted]) -> FitOutcome:
        """``networks`` gives each member its weights."""
        members, store, task = self.recipe.members, self.job.store, self.split.cohort.task
        files, ids = self.split.files_of(self.files, [self.fit]), self.split.ids(self.fit.train)
        features = {
            name: member.network_features(networks[name]) for name, member in members.items()
        }
        compute_all(self.job, files, list(features.values()), "Extracting")
        fitted = dict(networks)
        for name, member in members.items():
            if member.encoding.takes_map:
                self.job.progress.note(f"Clustering the words of {name}")
                rows = features[name].rows(store, ids)
                fitted[name] = member.encoding.fit(self._worker(), fitted[name], rows, self.seed)
        vectors = {name: member.vectors(fitted[name], task) for name, member in members.items()}
        compute_all(self.job, files, list(vectors.values()), "Encoding")

        targets, groups = self.split.cohort.targets[self.fit.train], self.split.plan.groups
        strata, count = task.strata(targets), self.recipe.inner_folds
        folds = inner_folds(strata, groups[self.fit.train], count, self.seed)
        how = folds, self.seed, self.recipe.balanced, self._calibrates_out_of_fold()
        validation, test, held_out = [], [], []
        for name, member in members.items():
            self.job.progress.note(f"Fitting {name} on {len(ids):,} images")
            head, step = member.head, vectors[name]
            data = TrainingSet(ids, step.rows(store, ids), task, targets, *how)
            estimator = head.fit(self._worker(head.uses_torch), fitted[name], data)
            if self.saved:
                fitted[name] = head.save(store.artifacts, fitted[name], estimator)
            validation.append(self._score(head, estimator, step, self.fit.validation))
            test.append(self._score(head, estimator, step, self.fit.test))
            held_out.append(estimator.held_out_)

        prevalence = task.prevalence(targets).tolist() if self.recipe.balanced else None
        fusion = Fusion.of(self.recipe, task, prevalence)
        if (unseen := self._unseen(fusion, validation, held_out)) is not None:
            fusion = fusion.calibrated(unseen["scores"], unseen["labels"])
        outcome = FitOutcome(fitted, fusion.logits(validation), fusion.logits(test), fusion)
        if not self.saved:
            return outcome
        return replace(
            outcome,
            held_out=None if unseen is None else store.artifacts.put_arrays(unseen),
            familiarity=self._familiarity(next(iter(vectors.values()))),
        )

    def _worker(self, wants_gpu: bool = True) -> Worker:
        device = self.job.execution.here().on(gpu=True)[0] if wants_gpu else "cpu"
        return Worker(self.job.store, device)

    def _score(self, head: Head, estimator: Any, vectors: Step, rows: np.ndarray) -> np.ndarray:
        parts = [np.empty((0, len(self.split.cohort.task.classes)), np.float32)]
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            ids = self.split.ids(rows[start : start + _ROWS_AT_ONCE])
            values = vectors.rows(self.job.store, ids).load()
            parts.append(head.score(estimator, ids, values)["scores"])
        return np.concatenate(parts)

    def _familiarity(self, vectors: Step) -> str | None:
        from cxrflow.heads.familiarity import Familiarity

        def load(rows: np.ndarray) -> np.ndarray:
            return vectors.rows(self.job.store, self.split.ids(rows)).load()

        # Ids are hashes, so the first rows are a fair sample.
        train, validation = self.fit.train[:_FAMILIAR_ROWS], self.fit.validation[:_FAMILIAR_ROWS]
        groups = self.split.plan.groups[train]
        if len(np.unique(groups)) < _FEWEST_FAMILIAR:
            return None
        seen_by_network = self.recipe.fine_tuned and len(validation) >= _FEWEST_FAMILIAR
        known = Familiarity().fit(
            load(train), groups, load(validation) if seen_by_network else None
        )
        return self.job.store.artifacts.put_arrays(known.to_arrays())

    def _calibrates_out_of_fold(self) -> bool:
        # A fine-tuned network has seen every inner fold, so none of them is held out from it.
        return not len(self.fit.validation) and not self.recipe.fine_tuned

    def _unseen(
        self, fusion: Fusion, validation: list[np.ndarray], held_out: list[Any]
    ) -> dict[str, np.ndarray] | None:
        """Scores and targets of training-side images that no member was fitted on."""
        images, scores = self.fit.validation, validation
        if not len(images):
            if not self._calibrates_out_of_fold() or any(member is None for member in held_out):
                return None
            rows = reduce(np.intersect1d, [np.sort(member.rows) for member in held_out])
            images = self.fit.train[rows]
            scores = [
                member.scores[np.intersect1d(member.rows, rows, return_indices=True)[1]]
                for member in held_out
            ]
        unseen = {"scores": fusion.logits(scores), "labels": self.split.cohort.targets[images]}
        if self.recipe.balanced:
            unseen["members"] = np.stack(scores)
        return unseen if len(images) else None
