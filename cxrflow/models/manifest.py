"""A model's manifest: all that defines it, and the steps that it scores with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, field_validator

from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.graph.steps import Step
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.decision import Balance, Fusion, predictions
from cxrflow.models.recipes.spec import SVM, Codebook, Dictionary, Logits, Member, Recipe, Softmax
from cxrflow.options import SplitConfig
from cxrflow.store.directory import Store
from cxrflow.tasks.operating_point import OperatingPoint
from cxrflow.tasks.task import MultiClass, Task

HEADLINE_METRICS = ("balanced_accuracy", "roc_auc", "accuracy", "macro_f1")


@dataclass(frozen=True)
class Fitted:
    """The artifacts, by hash, that training gave one member."""

    weights: str
    size: int
    shape: tuple[int, ...]
    codebook: str | None = None
    head: str | None = None
    atoms: str | None = None


def settings_of(part: Codebook | SVM | Dictionary | Softmax) -> dict[str, Any]:
    """A recipe part as keyword arguments for its estimator."""
    return part.model_dump(exclude={"kind"})


def features_step(member: Member, fitted: Fitted) -> Step:
    return steps.features(fitted.weights, member.features, fitted.size, fitted.shape)


def vectors_step(member: Member, fitted: Fitted, classes: int) -> Step:
    """What the member's head sees."""
    features = features_step(member, fitted)
    if isinstance(member.encoder, Codebook):
        assert fitted.codebook is not None
        return steps.histograms(features, settings_of(member.encoder), fitted.codebook)
    if isinstance(member.encoder, Logits):
        return steps.logits(features, fitted.weights, classes)
    return features


def scores_step(member: Member, fitted: Fitted, classes: int) -> Step:
    vectors, settings = vectors_step(member, fitted, classes), settings_of(member.head)
    if isinstance(member.head, Softmax):
        return steps.softmax_scores(vectors, fitted.weights, classes)
    assert fitted.head is not None
    if isinstance(member.head, SVM):
        return steps.svm_scores(vectors, settings, fitted.head, classes)
    assert fitted.atoms is not None
    return steps.codes(vectors, settings, fitted.head, fitted.atoms, classes)


def fusion_of(
    recipe: Recipe,
    classes: tuple[str, ...],
    prevalence: Sequence[float] | None = None,
    among: Sequence[str] | None = None,
) -> Fusion:
    """The uncalibrated fusion of all members, or of some; balanced if given a ``prevalence``."""
    members = [recipe.members[name] for name in among or recipe.members]
    weights = tuple(member.weight for member in members)
    of_probabilities = all(isinstance(member.head, Softmax) for member in members)
    if prevalence is None:
        return Fusion(classes, weights, of_probabilities)
    # A softmax that was trained without class weights has learned the prevalence already.
    learned = [of_probabilities and not recipe.fine_tuned[m.network].class_weights for m in members]
    intercepts = (1 - np.average(learned, weights=weights)) * np.log(prevalence)
    balance = Balance(tuple(prevalence), tuple(intercepts.tolist()))
    return Fusion(classes, weights, of_probabilities, balance=balance)


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    recipe: Recipe
    classes: tuple[str, ...]
    fitted: dict[str, Fitted]
    temperature: float | None
    """None for a model that had no held-out scores to be calibrated on."""
    balance: Balance | None = None
    held_out: str | None
    """The labels and fused scores that it was calibrated on, from the training side alone.

    A balanced model also keeps each member's scores, to calibrate its ablations.
    """
    familiarity: str | None
    operating_point: OperatingPoint | None = None
    fitting: str
    """Its key in the table of test outcomes."""
    split: str
    protocol: SplitConfig
    metrics: dict[str, Any]
    """Of this version's decisions on the test part; empty where that is not known."""
    fits: list[dict[str, Any]]
    """What each fit scored in training, with no operating point."""
    preprocessing: int
    versions: dict[str, str]

    @field_validator("recipe", mode="before")
    @classmethod
    def _format_1_rule(cls, recipe: Any) -> Any:
        """Format 1 stored no rule, and decided by the largest score."""
        return {"decision": "argmax"} | recipe if isinstance(recipe, dict) else recipe

    @classmethod
    def load(cls, store: Store, digest: str) -> "Manifest":
        return cls.model_validate_json(store.artifacts.read(digest))

    def save(self, store: Store) -> str:
        return store.artifacts.put(self.model_dump_json(indent=1).encode())

    def vectors(self, member: str) -> Step:
        return vectors_step(self.recipe.members[member], self.fitted[member], len(self.classes))

    def scores(self, member: str) -> Step:
        return scores_step(self.recipe.members[member], self.fitted[member], len(self.classes))

    def predictions(self) -> Step:
        if self.preprocessing != PREPROCESSING_VERSION:
            raise CxrflowError(
                f"This model was trained on pixels of preprocessing version {self.preprocessing}, "
                f"and this cxrflow makes version {PREPROCESSING_VERSION}. Train it again."
            )
        scores = [self.scores(member) for member in self.recipe.members]
        return predictions(scores, self.fusion(), self.vectors(self.lead), self.familiarity)

    def fusion(self) -> Fusion:
        plain = fusion_of(self.recipe, self.classes)
        return replace(
            plain,
            temperature=self.temperature,
            balance=self.balance,
            operating_point=self.operating_point,
        )

    def named_point(self) -> dict[str, Any] | None:
        """The fields of the operating point, with its class by name."""
        point = self.operating_point
        return None if point is None else asdict(point) | {"label": self.classes[point.label]}

    @property
    def task(self) -> Task:
        return MultiClass(self.classes)

    @property
    def lead(self) -> str:
        """The member whose features stand for an image."""
        return next(iter(self.recipe.members))

    def artifacts(self) -> list[str]:
        parts = [(f.weights, f.codebook, f.head, f.atoms) for f in self.fitted.values()]
        return sorted(
            {digest for digest in chain(*parts, [self.held_out, self.familiarity]) if digest}
        )

    def shareable(self) -> "Manifest":
        """Without the paths of local weights files, which the weights' hashes make needless."""
        networks = {
            n: net.model_copy(update={"weights": None}) for n, net in self.recipe.networks.items()
        }
        return self.model_copy(
            update={"recipe": self.recipe.model_copy(update={"networks": networks})}
        )

    def row(self, store: Store) -> dict[str, Any]:
        """Save the manifest, and return the columns of ``models`` that follow from it."""
        digest = self.save(store)
        return {
            "classes": self.classes,
            **{name: self.metrics.get(name) for name in HEADLINE_METRICS},
            "calibrated": self.temperature is not None,
            "preprocessing": self.preprocessing,
            "manifest": digest,
            "split": self.split,
            "predictions_table": self.predictions().name,
            "members": [
                {
                    "member": m,
                    "features_table": self.vectors(m).name,
                    "scores_table": self.scores(m).name,
                }
                for m in self.recipe.members
            ],
            "tables": [step.name for step in self.stored_steps()],
            "artifacts": [digest, *self.artifacts()],
        }

    def stored_steps(self) -> list[Step]:
        """What scoring keeps: all but pixels and feature maps, which are large."""
        derived = steps.in_order([self.predictions()])
        return [step for step in derived if len(step.column.shape) == 1]
