"""Fit a recipe's encoders and heads on one fit's training part, and score its held-out parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import fmean
from typing import Any

import numpy as np

from cxrflow.data.splits.planning import Fit, inner_folds
from cxrflow.data.splits.saved import Split
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job
from cxrflow.graph.steps import Step
from cxrflow.heads import fusion
from cxrflow.models import manifest
from cxrflow.models.decision import Fusion
from cxrflow.models.manifest import Fitted, settings_of
from cxrflow.models.recipes.spec import SVM, Codebook, Dictionary, Member, Recipe
from cxrflow.rows import Rows
from cxrflow.tasks.metrics import Metrics, classification_metrics, mean_metrics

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
    paths: Mapping[str, str]
    seed: int
    saved: bool
    """Whether this fit becomes the model."""

    def run(self, networks: Mapping[str, Fitted]) -> FitOutcome:
        """``networks`` gives each member its weights."""
        members, classes = self.recipe.members, self.split.cohort.classes
        paths = {image: self.paths[image] for image in self.split.ids_in(self.fit)}
        features = [manifest.features_step(members[n], networks[n]) for n in members]
        compute_all(self.job, paths, features, "Extracting")
        fitted = {name: self._with_codebook(members[name], networks[name]) for name in members}
        vectors = {n: manifest.vectors_step(members[n], fitted[n], len(classes)) for n in members}
        compute_all(self.job, paths, list(vectors.values()), "Encoding")

        validation, test, held_out = [], [], []
        for name, member in members.items():
            train, *others = (
                vectors[name].rows(self.job.store, self.split.ids(rows))
                for rows in (self.fit.train, self.fit.validation, self.fit.test)
            )
            fitted[name], score, out_of_fold = self._head(name, member, fitted[name], train)
            validation.append(_score(score, others[0], len(classes)))
            test.append(_score(score, others[1], len(classes)))
            held_out.append(out_of_fold)
        fused = manifest.fusion_of(self.recipe, classes, self._prevalence())
        if (unseen := self._unseen(fused, validation, held_out)) is not None:
            fused = fused.calibrated(unseen["scores"], unseen["labels"])
        outcome = FitOutcome(fitted, fused.logits(validation), fused.logits(test), fused)
        if not self.saved:
            return outcome
        return replace(
            outcome,
            held_out=None if unseen is None else self.job.store.artifacts.put_arrays(unseen),
            familiarity=self._familiarity(next(iter(vectors.values()))),
        )

    def _prevalence(self) -> list[float] | None:
        if not self.recipe.balanced:
            return None
        cohort = self.split.cohort
        counts = np.bincount(cohort.targets[self.fit.train], minlength=len(cohort.classes)).clip(1)
        return list(map(float, counts / counts.sum()))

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

    def _with_codebook(self, member: Member, fitted: Fitted) -> Fitted:
        if not isinstance(member.encoder, Codebook):
            return fitted
        from cxrflow.heads import BagOfWords

        self.job.progress.note(f"Clustering {member.encoder.words} words for each scale")
        train = self.split.ids(self.fit.train)
        words = BagOfWords(**settings_of(member.encoder), seed=self.seed, device=self._device())
        words.fit(manifest.features_step(member, fitted).rows(self.job.store, train))
        return replace(fitted, codebook=self.job.store.artifacts.put_arrays(words.to_arrays()))

    def _head(
        self, name: str, member: Member, fitted: Fitted, train: Rows
    ) -> tuple[Fitted, Callable[[np.ndarray], np.ndarray], Any]:
        """The member's artifacts, its scoring function, and its out-of-fold scores if any."""
        from cxrflow import heads

        artifacts, labels = self.job.store.artifacts, self.split.cohort.targets[self.fit.train]
        groups = self.split.plan.groups[self.fit.train]
        folds = inner_folds(labels, groups, self.recipe.inner_folds, self.seed)
        head: heads.KernelSVM | heads.DictionaryClassifier
        if isinstance(member.head, SVM):
            self.job.progress.note(f"Fitting {name} on {len(labels):,} images")
            head = heads.KernelSVM(
                **settings_of(member.head), seed=self.seed, balanced=self.recipe.balanced
            )
            head.fit(train, labels, folds)
        elif isinstance(member.head, Dictionary):
            head = heads.DictionaryClassifier(**settings_of(member.head), device=self._device())
            head.fit(train, labels, folds if self._calibrates_out_of_fold() else None)
            if self.saved:
                fitted = replace(fitted, atoms=artifacts.put_json(self.split.ids(self.fit.train)))
        else:
            from cxrflow.nets.weights import output_layer

            layer = output_layer(artifacts.path(fitted.weights))
            return fitted, lambda x: fusion.softmax(fusion.linear_scores(x, *layer)), None
        if self.saved:
            fitted = replace(fitted, head=artifacts.put_arrays(head.to_arrays()))
        return fitted, head.class_scores, head.held_out_

    def _calibrates_out_of_fold(self) -> bool:
        # A fine-tuned network has seen every inner fold, so none of them is held out from it.
        return not len(self.fit.validation) and not self.recipe.fine_tuned

    def _unseen(
        self, fusion: Fusion, validation: list[np.ndarray], held_out: list[Any]
    ) -> dict[str, np.ndarray] | None:
        """Scores and labels of training-side images that no member was fitted on."""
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

    def _device(self) -> str:
        return self.job.execution.here().on(gpu=True)[0]


def fit_metrics(
    truth: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]
) -> Metrics:
    """The counted metrics of one fit, and the mean ROC AUC of each class against the rest."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(truth)
    areas = [roc_auc_score(truth == c, probabilities[:, c]) for c in present if len(present) > 1]
    roc_auc = fmean(areas) if areas else None
    return classification_metrics(truth, predicted, classes) | {"roc_auc": roc_auc}


def mean_fit_metrics(fits: Sequence[Metrics]) -> Metrics:
    areas = [fit["roc_auc"] for fit in fits if fit["roc_auc"] is not None]
    return mean_metrics(fits) | {"roc_auc": fmean(areas) if areas else None}


def _score(score: Callable[[np.ndarray], np.ndarray], vectors: Rows, classes: int) -> np.ndarray:
    count = vectors.shape[0]
    starts = range(0, count, _ROWS_AT_ONCE)
    parts = [score(vectors[np.arange(at, min(at + _ROWS_AT_ONCE, count))]) for at in starts]
    return np.concatenate([np.empty((0, classes), np.float32), *parts])
