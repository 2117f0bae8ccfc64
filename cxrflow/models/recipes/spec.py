"""The fields of a recipe. ``schemas/recipe.json`` is generated from this module."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, PositiveFloat, PositiveInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from cxrflow.graph import builtin
from cxrflow.graph.step import Step
from cxrflow.graph.user.definition import UserStep
from cxrflow.models.encoders import Codebook, Encoder, Logits
from cxrflow.models.heads import AnyHead
from cxrflow.models.parts import Fitted, Spec
from cxrflow.nets.backbone import Backbone
from cxrflow.nets.specs import Schedule, Tap
from cxrflow.options import TaskName
from cxrflow.tasks.task import Task

Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]

GivenStep = str | SkipJsonSchema[InstanceOf[UserStep]]

_VALIDATION_SIZE = 0.1
_WITH_STEPS = ("networks", "members")


def without_unused_steps(fields: Any) -> Any:
    """The key ``step`` stays out of the manifests and fingerprints of models that have none."""
    if not isinstance(fields, dict):
        return fields
    return {k: without_unused_steps(v) for k, v in fields.items() if (k, v) != ("step", None)}


class NetworkSpec(Spec):
    """A backbone, frozen unless it names a schedule."""

    backbone: str | SkipJsonSchema[InstanceOf[Backbone]]
    """A timm name, hf:ID, hf-hub:ID, a folder, FILE.pt2 or FILE.py:NAME."""
    weights: str | None = None
    """A local weights file, in place of the backbone's download."""
    size: int | None = Field(None, ge=32, le=2048)
    """The side of the input in pixels; by default, the backbone's own."""
    schedule: str | None = None
    """The entry of `schedules` to fine-tune with."""
    stem_kernel: PositiveInt | None = None
    """Put a learned stride-2 convolution with this kernel in front of a fine-tuned backbone."""
    step: GivenStep | None = None
    """FILE.py:NAME or the name of a step whose picture it takes, in place of the whole image."""


class Member(Spec):
    """Features of a network or a step, an optional encoder, and a head that scores each class."""

    network: str | None = None
    step: GivenStep | None = None
    """In place of a network: FILE.py:NAME, or the name of a step or an imported feature set."""
    features: Tap = Tap()
    encoder: Annotated[Codebook | Logits, Field(discriminator="kind")] | None = None
    head: AnyHead = Field(discriminator="kind")
    weight: PositiveFloat = 1.0
    """The factor on this member's scores in the fused sum."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if (self.network is None) == (self.step is None):
            raise ValueError("a member takes its features from either a network or a step")
        if self.step is not None and (self.uses_output_layer or self.features != Tap()):
            raise ValueError("a step's vectors take no features key, encoder or softmax head")
        if self.encoding.takes_map != (self.features.kind == "map"):
            raise ValueError('a codebook encoder and features of kind "map" need each other')
        if self.uses_output_layer and self.features.kind != "pooled":
            raise ValueError('a softmax head or logits encoder needs features of kind "pooled"')
        if self.head.uses_output_layer and self.encoder is not None:
            raise ValueError("a softmax head takes no encoder")
        return self

    @property
    def uses_output_layer(self) -> bool:
        return self.head.uses_output_layer or self.encoding.uses_output_layer

    @property
    def encoding(self) -> Encoder:
        return self.encoder or Encoder()

    def network_features(self, fitted: Fitted) -> Step:
        if fitted.step is not None and self.network is None:
            return fitted.step.vectors()
        source = fitted.step.pictures(fitted.size) if fitted.step else None
        return builtin.features(fitted.weights, self.features, fitted.size, fitted.shape, source)

    def vectors(self, fitted: Fitted, task: Task) -> Step:
        """What the head sees."""
        return self.encoding.step(self.network_features(fitted), fitted, task)


class Recipe(Spec):
    """Members whose weighted scores are summed, and the rule that makes a label of the sums."""

    description: str = ""
    task: TaskName | None = None
    """What it learns unless an option says otherwise. By default, the labels decide."""
    schedules: dict[Name, Schedule] = {}
    networks: dict[Name, NetworkSpec] = {}
    members: dict[Name, Member] = Field(min_length=1)
    decision: Literal["balanced", "argmax"] = "balanced"
    """With `balanced` each class counts equally: SVM and linear heads weight the classes, and the
    label has the largest ratio of probability to training prevalence. With `argmax` it has the
    largest sum. A multi-label model is always balanced."""
    start_from: str | None = None
    """A model whose fine-tuned networks, matched by name, give the starting weights."""
    validation_size: float | None = Field(None, gt=0, lt=1)
    """The share of the training part held out when the split has no validation part. By default
    a tenth if a schedule keeps its best epoch or stops early, or if a balanced recipe fine-tunes
    and has a head other than a softmax; otherwise none."""
    inner_folds: int = Field(5, ge=2)
    """Folds of the training part, for searches and calibration."""

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        for name, network in self.networks.items():
            if network.schedule is None and network.stem_kernel is not None:
                raise ValueError(f"networks.{name} has a stem, so it needs a schedule to learn it")
            if network.schedule is not None and network.schedule not in self.schedules:
                raise ValueError(f"networks.{name} needs a [schedules.{network.schedule}] table")
        for name, member in self.members.items():
            if member.network is None:
                continue
            if member.network not in self.networks:
                raise ValueError(f"members.{name} needs a [networks.{member.network}] table")
            if member.uses_output_layer and self.networks[member.network].schedule is None:
                raise ValueError(
                    f"members.{name} uses the output layer, so networks.{member.network} "
                    "needs a schedule to train it"
                )
        if unused := self.networks.keys() - {member.network for member in self.members.values()}:
            raise ValueError(f"no member uses networks.{min(unused)}; remove it or add a member")
        if self.start_from is not None and not self.fine_tuned:
            raise ValueError("start_from needs a network with a schedule")
        return self

    @property
    def steps(self) -> dict[tuple[str, str], "UserStep | str"]:
        """Each step that it names, by its table and key in the recipe."""
        return {
            (table, name): part.step
            for table in _WITH_STEPS
            for name, part in getattr(self, table).items()
            if part.step is not None
        }

    def with_steps(self, steps: Mapping[tuple[str, str], "UserStep | str"]) -> Self:
        tables = {table: dict(getattr(self, table)) for table in _WITH_STEPS}
        for (table, name), step in steps.items():
            tables[table][name] = tables[table][name].model_copy(update={"step": step})
        return self.model_copy(update=tables)

    @property
    def fine_tuned(self) -> dict[str, Schedule]:
        """The schedule of each network that has one."""
        return {
            name: self.schedules[network.schedule]
            for name, network in self.networks.items()
            if network.schedule is not None
        }

    @property
    def balanced(self) -> bool:
        return self.decision == "balanced"

    @property
    def validation_share(self) -> float | None:
        watches = any(s.keep_best or s.patience for s in self.fine_tuned.values())
        # Only probabilities can be balanced without calibration, and a fine-tuned network has seen
        # every inner fold.
        raw = any(not member.head.uses_output_layer for member in self.members.values())
        needed = watches or (self.balanced and self.fine_tuned and raw)
        return self.validation_size or (_VALIDATION_SIZE if needed else None)
