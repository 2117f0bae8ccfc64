"""A model's manifest: all that defines it, and the steps that it scores with."""

from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from pydantic import BaseModel, ConfigDict, field_serializer, field_validator

from cxrflow.errors import CxrflowError
from cxrflow.graph.step import Step, in_order
from cxrflow.graph.user.records import StepRecord
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.fusion import Balance, Fusion, Points
from cxrflow.models.parts import Fitted
from cxrflow.models.recipes.spec import Recipe, without_unused_steps
from cxrflow.options import SplitConfig
from cxrflow.store.directory import Store
from cxrflow.store.step_tables import is_cache
from cxrflow.tasks.multilabel import MultiLabel
from cxrflow.tasks.operating_point import OperatingPoint
from cxrflow.tasks.task import MultiClass, Task

_LATER_OPTIONS = ("task", "findings", "uncertain", "blank", "where")


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    recipe: Recipe
    classes: tuple[str, ...]
    fitted: dict[str, Fitted]
    temperature: float | tuple[float, ...] | None
    """None for a model that had no held-out scores to be calibrated on."""
    balance: Balance | None = None
    held_out: str | None
    """The targets and fused scores that it was calibrated on, from the training side alone.

    A balanced model also keeps each member's scores, to calibrate its ablations.
    """
    familiarity: str | None
    operating_point: Points = None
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
        """Format 1 stored no rule, and decided by the largest score. The protocol has the task."""
        return (
            {"decision": "argmax"} | recipe | {"task": None} if isinstance(recipe, dict) else recipe
        )

    @field_serializer("recipe", "protocol", mode="wrap")
    def _without_unused(self, value: Any, serialise: Any) -> Any:
        """An option that was added since format 1 stays out of a manifest that does not use it."""
        unused = {name: getattr(SplitConfig, name) for name in _LATER_OPTIONS}
        fields = without_unused_steps(serialise(value))
        return {k: v for k, v in fields.items() if (k, v) not in unused.items()}

    @field_serializer("fitted", mode="wrap")
    def _without_unused_steps(self, value: Any, serialise: Any) -> Any:
        return without_unused_steps(serialise(value))

    def save(self, store: Store) -> str:
        return store.artifacts.put(self.model_dump_json(indent=1).encode())

    @property
    def task(self) -> Task:
        return (MultiLabel if self.protocol.task == "multilabel" else MultiClass)(self.classes)

    @property
    def lead(self) -> str:
        """The member whose features stand for an image."""
        return next(iter(self.recipe.members))

    @property
    def dictionaries(self) -> list[str]:
        """The members whose head codes an image over training images."""
        return [name for name, fitted in self.fitted.items() if fitted.atoms is not None]

    def vectors(self, member: str) -> Step:
        return self.recipe.members[member].vectors(self.fitted[member], self.task)

    def scores(self, member: str) -> Step:
        head = self.recipe.members[member].head
        return head.step(self.vectors(member), self.fitted[member], self.task)

    def predictions(self) -> Step:
        if self.preprocessing != PREPROCESSING_VERSION:
            raise CxrflowError(
                f"This model was trained on pixels of preprocessing version {self.preprocessing}, "
                f"and this cxrflow makes version {PREPROCESSING_VERSION}. Train it again."
            )
        scores = [self.scores(member) for member in self.recipe.members]
        return self.fusion().step(scores, self.vectors(self.lead), self.familiarity)

    def stored_steps(self) -> list[Step]:
        """What scoring keeps."""
        return [s for s in in_order([self.predictions()]) if s.stored and not is_cache(s.name)]

    def fusion(self) -> Fusion:
        fitted = {key: getattr(self, key) for key in ("temperature", "balance", "operating_point")}
        return replace(Fusion.of(self.recipe, self.task), **fitted)

    @property
    def points(self) -> tuple[OperatingPoint, ...]:
        return self.fusion().points

    def named_points(self) -> list[dict[str, Any]]:
        """The fields of each operating point, with its class by name."""
        return [asdict(point) | {"label": self.classes[point.label]} for point in self.points]

    def artifacts(self) -> list[str]:
        parts = [(f.weights, f.codebook, f.head, f.atoms) for f in self.fitted.values()]
        inputs = [record.weights() for record in self.steps()]
        return sorted(set(filter(None, chain(*parts, *inputs, [self.held_out, self.familiarity]))))

    def steps(self) -> list[StepRecord]:
        """The users' steps and imported feature sets that its members take."""
        return [fitted.step for fitted in self.fitted.values() if fitted.step is not None]

    def shareable(self) -> "Manifest":
        """Without the paths of local weights files, or a condition, which may name patients."""
        networks = {
            n: net.model_copy(update={"weights": None}) for n, net in self.recipe.networks.items()
        }
        recipe = self.recipe.model_copy(update={"networks": networks})
        protocol = replace(self.protocol, where=self.protocol.where and "(withheld)")
        return self.model_copy(update={"recipe": recipe, "protocol": protocol})
