"""Pretrained weights, kept in the store by hash so that a change on the hub alters nothing."""

from contextlib import nullcontext
from dataclasses import dataclass

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.hashing import content_hash
from cxrflow.nets.specs import Tap, canonical_name, read_config
from cxrflow.store import weights as records
from cxrflow.store.directory import Store


@dataclass(frozen=True)
class Backbone:
    name: str
    """As the user wrote it; with a local file, the start of that file's hash is added."""
    weights: str
    size: int

    def pooled(self, store: Store) -> Step:
        shape = feature_shape(store, self.weights, Tap(), self.size)
        return builtin.features(self.weights, Tap(), self.size, shape)


def stored_backbone(job: Job, backbone: str, file: str | None = None) -> Backbone:
    """Fetch a backbone's weights, or read them from ``file``, unless the store has them."""
    place, artifacts = None if file is None else locations.absolute(file), job.store.artifacts
    if place is not None and not locations.is_file(place):
        raise CxrflowError(f"The weights file {place} does not exist. Check the path.")
    suffix = "" if place is None else f"-{content_hash(locations.read_bytes(place))[:12]}"
    key = canonical_name(backbone) + suffix
    weights = records.pretrained(job.store).get(key)
    if weights is None or not locations.is_file(artifacts.location(weights)):
        from cxrflow.nets.weights import fetch_weights

        job.progress.note(f"Loading the weights of {canonical_name(backbone)}")
        with nullcontext() if place is None else locations.local_copy(place) as path:
            data = fetch_weights(backbone, path)
        if weights is None:
            weights = records.add_pretrained(job.store, key, artifacts.put(data))
        else:
            artifacts.restore(weights, data)
    return Backbone(backbone + suffix, weights, read_config(artifacts.unchecked_path(weights)).size)


def feature_shape(store: Store, weights: str, tap: Tap, size: int) -> tuple[int, ...]:
    """One image's features. The store remembers it, so that planning a job needs no torch."""

    def measure() -> tuple[int, ...]:
        from cxrflow.nets.runtime import inference

        return inference.feature_shape(store.artifacts.path(weights), tap, size)

    return records.feature_shape(
        store, builtin.features_key(weights, tap, builtin.pixels(size)), measure
    )
