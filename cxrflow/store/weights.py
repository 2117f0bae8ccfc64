"""The records of networks: pretrained and fine-tuned weights, their features' shapes, epochs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from cxrflow.store import schemas
from cxrflow.store.directory import Store


def pretrained(store: Store) -> dict[str, str]:
    """The hash of each backbone's weights."""
    return {row["backbone"]: row["weights"] for row in store.rows(schemas.BACKBONES)}


def add_pretrained(store: Store, backbone: str, weights: str) -> str:
    """Returns the weights that the name stands for: another job may have been first."""
    return str(
        store[schemas.BACKBONES].claim({"backbone": backbone, "weights": weights})["weights"]
    )


def feature_shape(
    store: Store, key: str, measure: Callable[[], tuple[int, ...]]
) -> tuple[int, ...]:
    table = store[schemas.SHAPES]
    row = table.row(features=key) or table.claim({"features": key, "shape": list(measure())})
    return tuple(row["shape"])


def fine_tuned(store: Store) -> dict[str, str]:
    """The hash of the weights of each finished fine-tuning, by its key."""
    return {row["training"]: row["weights"] for row in store.rows(schemas.TRAININGS)}


def add_epoch(store: Store, training: str, epoch: Mapping[str, Any]) -> None:
    store[schemas.CURVES].insert([{"training": training, **epoch}])


def add_fine_tuned(store: Store, training: str, weights: str) -> None:
    store[schemas.TRAININGS].insert([{"training": training, "weights": weights}])
    store.checkpoints.discard(training)
    store[schemas.CURVES].tidy()


def drop_trainings(store: Store, keys: Collection[str] | None, without: str | None = None) -> None:
    """Drop these fine-tunings, or else all, unless a model other than ``without`` has them."""
    models = [row for row in store.rows(schemas.MODELS) if row["model"] != without]
    used = {training["training"] for row in models for training in row["trainings"]}
    for spec in (schemas.TRAININGS, schemas.CURVES):
        found = keys if keys is not None else {row["training"] for row in store.rows(spec)}
        store[spec].delete_among("training", sorted(set(found) - used))
