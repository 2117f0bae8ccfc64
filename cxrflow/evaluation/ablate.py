"""What each part of a model adds, measured on its test part from stored rows alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cxrflow.data.splits.given import PARTS
from cxrflow.data.splits.planning import inner_folds
from cxrflow.data.splits.seen import SavedFit
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.emphasis import emphasis
from cxrflow.graph.step import Worker
from cxrflow.models.fusion import Fusion
from cxrflow.models.heads.head import TrainingSet
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model
from cxrflow.store.directory import Store


@dataclass(frozen=True)
class Ablation:
    """``study`` is ``member``, ``network``, ``added`` or ``scales``.

    As networks are ``added``, ``error_reduction`` is the share of the previous row's mean
    one-against-rest error that went, and ``gain`` is the rise in plain accuracy. With findings,
    both are of the mean ROC AUC.
    """

    study: str
    parts: list[str]
    metrics: dict[str, Any]
    error_reduction: float | None = None
    gain: float | None = None


def ablate(stored: Model) -> list[Ablation]:
    store, model, members = stored.store, stored.manifest, stored.manifest.recipe.members
    train, validation, test = map(stored.saved_fit.labelled, PARTS)
    if not test:
        raise CxrflowError(
            f"This store has no test images of {stored.name}. Use the one that trained it."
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
        rows.append(Ablation("added", networks[:count], after, *_improvement(before, after)))
    for name in members:
        rows += _subsets(store, model, name, train, validation, test)
    return rows


def _improvement(before: dict[str, Any], after: dict[str, Any]) -> tuple[float | None, ...]:
    leading = emphasis(after)
    if after[leading.gain] is None:
        return None, None
    error, left = 1 - before[leading.error], 1 - after[leading.error]
    return 1 - left / error if error else None, after[leading.gain] - before[leading.gain]


def _measure(
    model: Manifest,
    scores: dict[str, np.ndarray],
    test: SavedFit,
    held_out: tuple[list[np.ndarray], np.ndarray] | None,
) -> dict[str, Any]:
    """Decide by the model's rule from some members alone, calibrated on their held-out scores."""
    prevalence = model.balance.prevalence if model.balance else None
    fusion = Fusion.of(model.recipe, model.task, prevalence, list(scores))
    if held_out is not None:
        fusion = fusion.calibrated(fusion.logits(held_out[0]), held_out[1])
    decided = fusion.decide(fusion.logits(list(scores.values())))
    return model.task.metrics(test.targets, *decided)


def _subsets(
    store: Store, model: Manifest, name: str, train: SavedFit, validation: SavedFit, test: SavedFit
) -> Iterator[Ablation]:
    """Fit the member's head again on each part of its stored vectors that its encoder names."""
    recipe, member, seed = model.recipe, model.recipe.members[name], model.protocol.seed
    if not (subsets := list(member.encoding.subsets())):
        return
    known, checked, unknown = (
        model.vectors(name).rows(store, part.ids).load() for part in (train, validation, test)
    )
    folds = inner_folds(model.task.strata(train.targets), train.groups, recipe.inner_folds, seed)
    how = model.task, train.targets, folds, seed, recipe.balanced

    def score(estimator: Any, part: SavedFit, vectors: np.ndarray) -> np.ndarray:
        return member.head.score(estimator, part.ids.to_pylist(), vectors)["scores"]

    for parts, columns in subsets:
        data = TrainingSet(train.ids.to_pylist(), known[:, columns], *how)
        estimator, held_out = member.head.fit(Worker(store), model.fitted[name], data), None
        if validation:
            held_out = [score(estimator, validation, checked[:, columns])], validation.targets
        elif model.held_out and (out_of_fold := estimator.held_out_):
            held_out = [out_of_fold.scores], train.targets[out_of_fold.rows]
        metrics = _measure(
            model, {name: score(estimator, test, unknown[:, columns])}, test, held_out
        )
        yield Ablation("scales", [f"{name} {part}" for part in parts], metrics)
