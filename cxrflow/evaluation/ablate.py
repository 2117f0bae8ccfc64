"""What each part of a model adds, measured on its test part from stored rows alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from cxrflow.data.splits.given import PARTS
from cxrflow.data.splits.planning import inner_folds
from cxrflow.data.splits.seen import SavedFit
from cxrflow.errors import CxrflowError
from cxrflow.models.fitting import fit_metrics
from cxrflow.models.held_out import saved_fit
from cxrflow.models.manifest import Manifest, fusion_of, settings_of
from cxrflow.models.recipes.spec import SVM, Codebook
from cxrflow.store.directory import Store
from cxrflow.store.models import find_model

_MOST_SCALES = 5


@dataclass(frozen=True)
class Ablation:
    """``study`` is ``member``, ``network``, ``added`` or ``scales``.

    As networks are ``added``, ``error_reduction`` is the share of the previous row's mean
    one-against-rest error that went, and ``gain`` is the rise in plain accuracy.
    """

    study: str
    parts: list[str]
    metrics: dict[str, Any]
    error_reduction: float | None = None
    gain: float | None = None


def ablate(store: Store, reference: str) -> list[Ablation]:
    model = Manifest.load(store, find_model(store, reference)["manifest"])
    members, fit = model.recipe.members, saved_fit(store, model)
    train, validation, test = map(fit.labelled, PARTS)
    if not test:
        raise CxrflowError(
            f"This store has no test images of {reference}. Use the one that trained it."
        )
    scores = {name: model.scores(name).rows(store, test.ids).load() for name in members}
    unseen = store.artifacts.arrays(model.held_out) if model.balance and model.held_out else None

    def measure(networks: Sequence[str] = (), member: str | None = None) -> dict[str, Any]:
        chosen = [n for n, m in members.items() if n == member or m.network in networks]
        held_out = None
        if unseen is not None:
            held_out = list(unseen["members"][[n in chosen for n in members]]), unseen["labels"]
        return _measure(model, {n: scores[n] for n in chosen}, test, held_out)

    rows = [Ablation("member", [name], measure(member=name)) for name in members]
    networks = list(model.recipe.networks)
    if len(members) > len(networks):
        rows += [Ablation("network", [network], measure([network])) for network in networks]
    for count in range(2, len(networks) + 1):
        before, after = measure(networks[: count - 1]), measure(networks[:count])
        error, left = 1 - before["one_vs_rest_accuracy"], 1 - after["one_vs_rest_accuracy"]
        reduction, gain = (
            1 - left / error if error else None,
            after["accuracy"] - before["accuracy"],
        )
        rows.append(Ablation("added", networks[:count], after, reduction, gain))
    for name in members:
        rows += _scale_subsets(store, model, name, train, validation, test)
    return rows


def _measure(
    model: Manifest,
    scores: dict[str, np.ndarray],
    test: SavedFit,
    held_out: tuple[list[np.ndarray], np.ndarray] | None,
) -> dict[str, Any]:
    """Decide by the model's rule from some members alone, calibrated on their held-out scores."""
    prevalence = model.balance.prevalence if model.balance else None
    fusion = fusion_of(model.recipe, model.classes, prevalence, list(scores))
    if held_out is not None:
        fusion = fusion.calibrated(fusion.logits(held_out[0]), held_out[1])
    decided = fusion.decide(fusion.logits(list(scores.values())))
    return fit_metrics(test.targets, *decided, model.classes)


def _scale_subsets(
    store: Store, model: Manifest, name: str, train: SavedFit, validation: SavedFit, test: SavedFit
) -> Iterator[Ablation]:
    """Fit the member's head again on each subset of its stored histograms."""
    from cxrflow import heads

    member, seed = model.recipe.members[name], model.protocol.seed
    if not isinstance(member.encoder, Codebook) or len(member.encoder.scales) < 2:
        return
    scales = member.encoder.scales
    known, checked, unknown = (
        model.vectors(name).rows(store, part.ids).load() for part in (train, validation, test)
    )
    scale_of = np.repeat(scales, member.encoder.words)
    folds = inner_folds(
        model.task.strata(train.targets), train.groups, model.recipe.inner_folds, seed
    )
    counts = range(1, len(scales) + 1) if len(scales) <= _MOST_SCALES else (1, len(scales))
    for subset in (subset for count in counts for subset in combinations(scales, count)):
        columns = np.isin(scale_of, subset)
        head = (
            heads.KernelSVM(**settings_of(member.head), seed=seed, balanced=model.recipe.balanced)
            if isinstance(member.head, SVM)
            else heads.DictionaryClassifier(**settings_of(member.head))
        )
        out_of_fold, held_out = head.fit(known[:, columns], train.targets, folds).held_out_, None
        if validation:
            held_out = [head.class_scores(checked[:, columns])], validation.targets
        elif model.held_out and out_of_fold:
            held_out = [out_of_fold.scores], train.targets[out_of_fold.rows]
        metrics = _measure(model, {name: head.class_scores(unknown[:, columns])}, test, held_out)
        yield Ablation("scales", [f"{name} {scale}x{scale}" for scale in subset], metrics)
