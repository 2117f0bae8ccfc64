"""A recipe bound to the weights it starts from, checked before any long work."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.graph.builtin import pixels
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.graph.user.definition import UserStep, load_step
from cxrflow.graph.user.records import StepRecord
from cxrflow.models.backbones import feature_shape, stored_backbone
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import find_model
from cxrflow.models.recipes.loading import load_recipe
from cxrflow.models.recipes.spec import Recipe, without_unused_steps
from cxrflow.models.steps import Binder, stored_record
from cxrflow.nets.backbone import names_code
from cxrflow.options import ModelOptions, SplitConfig, given_for, split_config_of
from cxrflow.store.models import check_model_name


@dataclass(frozen=True)
class Request:
    """What the user asked to train."""

    recipe: Recipe
    recipe_name: str
    name: str | None
    protocol: SplitConfig

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> "Request":
        chosen, protocol = (
            ModelOptions(**given_for(ModelOptions, options)),
            split_config_of(options),
        )
        if chosen.name is not None:
            check_model_name(chosen.name)
        recipe = load_recipe(chosen.recipe, chosen.set)
        return cls(recipe, Path(chosen.recipe).stem, chosen.name, protocol)


@dataclass(frozen=True)
class ResolvedRecipe:
    recipe: Recipe
    """With ``start_from`` pinned to a version."""
    bases: dict[str, str]
    """The weights that each network has, or starts from."""
    sizes: dict[str, int]
    inherited: pa.Array
    """The images that the starting model saw."""
    steps: dict[tuple[str, str], StepRecord] = field(default_factory=dict)
    """By the keys of ``Recipe.steps``, once ``bind_steps`` has run."""

    def pictures(self, network: str) -> Step:
        record, size = self.steps.get(("networks", network)), self.sizes[network]
        return record.pictures(size) if record else pixels(size)

    def settings(self) -> object:
        """All that decides the result. Weights count by their hash, not by where they lay."""
        unnamed = {"__all__": {"backbone", "weights", "size"}}
        exclude: Any = {"description": True, "start_from": True, "task": True, "networks": unnamed}
        if not self.recipe.balanced:
            exclude["decision"] = True  # Format 1 had this rule alone, and keys without it.
        fields = without_unused_steps(self.recipe.model_dump(mode="json", exclude=exclude))
        return fields, self.bases, self.sizes, *(record.key for record in self.steps.values())


def bind(job: Job, recipe: Recipe) -> ResolvedRecipe:
    bases, sizes, inherited = {}, {}, pa.array([], pa.string())
    networks = dict(recipe.networks)
    for name, network in recipe.networks.items():
        backbone = stored_backbone(job, network.backbone, network.weights)
        bases[name] = backbone.weights
        # The stem halves the side, so by default the backbone still sees its own size.
        sizes[name] = network.size or backbone.size * (2 if network.stem_kernel else 1)
        if network.weights is None:  # A model keeps a name, and no object or path of the user's.
            networks[name] = network.model_copy(update={"backbone": backbone.name})
    recipe = recipe.model_copy(update={"networks": networks})
    recipe = recipe.with_steps({key: _loaded(job, step) for key, step in recipe.steps.items()})

    for name, member in recipe.members.items():
        if member.network is None:
            continue
        stemmed = recipe.networks[member.network].stem_kernel is not None
        side = (sizes[member.network] + 1) // 2 if stemmed else sizes[member.network]
        shape = feature_shape(job.store, bases[member.network], member.features, side)
        member.encoding.check(name, shape)

    if recipe.start_from is not None:
        parent = find_model(job.store, recipe.start_from)
        bases |= {n: _parent_weights(recipe, n, parent.manifest) for n in recipe.fine_tuned}
        inherited = parent.saved_fit.seen().ids
        recipe = recipe.model_copy(update={"start_from": parent.name})
    return ResolvedRecipe(recipe, bases, sizes, inherited)


def _loaded(job: Job, step: UserStep | str) -> UserStep | str:
    if not isinstance(step, str):
        return step
    return load_step(step) if names_code(step) else stored_record(job.store, step).name


def bind_steps(binder: Binder, resolved: ResolvedRecipe) -> ResolvedRecipe:
    """This needs images to try new steps on. The recipe then keeps names, and no code or path."""
    records = {
        key: stored_record(binder.job.store, step) if isinstance(step, str) else binder.bind(step)
        for key, step in resolved.recipe.steps.items()
    }
    for (table, name), record in records.items():  # Refuse a step that gives the wrong thing.
        record.vectors() if table == "members" else record.pictures(resolved.sizes[name])
    recipe = resolved.recipe.with_steps({key: record.name for key, record in records.items()})
    return replace(resolved, recipe=recipe, steps=records)


def _parent_weights(recipe: Recipe, network: str, parent: Manifest) -> str:
    ours, theirs = recipe.networks[network], parent.recipe.networks.get(network)
    if (
        theirs is None
        or theirs.schedule is None
        or (theirs.backbone, theirs.stem_kernel) != (ours.backbone, ours.stem_kernel)
    ):
        raise CxrflowError(
            f"{recipe.start_from} has no fine-tuned network named {network} with the same backbone "
            "and stem. Start from a model whose recipe has the same networks."
        )
    member = next(name for name, m in parent.recipe.members.items() if m.network == network)
    return parent.fitted[member].weights
