"""Pretrained weights, kept in the store by hash so that a change on the hub alters nothing."""

from contextlib import nullcontext
from dataclasses import dataclass

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.graph.job import Job
from cxrflow.hashing import content_hash
from cxrflow.nets.specs import Tap, canonical_name, read_config
from cxrflow.store import schemas
from cxrflow.store.directory import Store


@dataclass(frozen=True)
class Backbone:
    name: str
    """As the user wrote it; with a local file, the start of that file's hash is added."""
    weights: str
    size: int


def stored_backbone(job: Job, backbone: str, file: str | None = None) -> Backbone:
    """Fetch a backbone's weights, or read them from ``file``, unless the store has them."""
    place = None if file is None else locations.absolute(file)
    if place is not None and not locations.is_file(place):
        raise CxrflowError(f"The weights file {place} does not exist. Check the path.")
    suffix = "" if place is None else f"-{content_hash(locations.read_bytes(place))[:12]}"
    key, table = canonical_name(backbone) + suffix, job.store[schemas.BACKBONES]
    row = table.row(backbone=key)
    if row is None or not locations.is_file(job.store.artifacts.location(row["weights"])):
        from cxrflow.nets.weights import fetch_weights

        job.progress.note(f"Loading the weights of {canonical_name(backbone)}")
        with nullcontext() if place is None else locations.local_copy(place) as path:
            data = fetch_weights(backbone, path)
        if row is None:
            row = table.claim({"backbone": key, "weights": job.store.artifacts.put(data)})
        else:
            job.store.artifacts.restore(row["weights"], data)
    size = read_config(job.store.artifacts.unchecked_path(row["weights"])).size
    return Backbone(backbone + suffix, row["weights"], size)


def feature_shape(store: Store, weights: str, tap: Tap, size: int) -> tuple[int, ...]:
    """One image's features. The store remembers it, so that planning a job needs no torch."""
    key = steps.features_key(weights, tap, steps.pixels(size))
    row = store[schemas.SHAPES].row(features=key)
    if row is None:
        from cxrflow.nets.runtime import inference

        shape = inference.feature_shape(store.artifacts.path(weights), tap, size)
        row = store[schemas.SHAPES].claim({"features": key, "shape": list(shape)})
    return tuple(row["shape"])
