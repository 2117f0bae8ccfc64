"""Pretrained weights, kept in the store by hash so that a change on the hub alters nothing."""

import hashlib
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.nets.backbone import Backbone, backbone_path, load_backbone, names_code
from cxrflow.nets.specs import Tap, canonical_name, read_config
from cxrflow.nets.weights import fetch_weights, folder_weights
from cxrflow.store import weights as records
from cxrflow.store.directory import Store

_MODEL_FILES = ("*config.json", "*.safetensors", "*.safetensors.index.json", "pytorch_model.bin")


@dataclass(frozen=True)
class StoredBackbone:
    name: str
    """As the user wrote it; with a local file or folder, the start of its hash is added."""
    weights: str
    size: int

    def pooled(self, store: Store) -> Step:
        shape = feature_shape(store, self.weights, Tap(), self.size)
        return builtin.features(self.weights, Tap(), self.size, shape)


@dataclass(frozen=True)
class _Origin:
    name: str
    key: str
    """What the store knows its weights by."""
    make: Callable[[], bytes]


def stored_backbone(job: Job, backbone: str | Backbone, file: str | None = None) -> StoredBackbone:
    """Fetch or read a backbone's weights, unless the store has them. ``file`` is a checkpoint.

    This runs the file of ``FILE.py:NAME``, so ``backbone`` must be the user's, not a stored one.
    """
    origin, artifacts = _origin(backbone, file), job.store.artifacts
    weights = records.pretrained(job.store).get(origin.key)
    if weights is None or not locations.is_file(artifacts.location(weights)):
        job.progress.note(f"Loading the weights of {canonical_name(origin.name)}")
        data = origin.make()
        if weights is None:
            weights = records.add_pretrained(job.store, origin.key, artifacts.put(data))
        else:
            artifacts.restore(weights, data)
    return StoredBackbone(origin.name, weights, read_config(artifacts.unchecked_path(weights)).size)


def _origin(backbone: str | Backbone, file: str | None) -> _Origin:
    if not isinstance(backbone, str | Backbone):
        raise CxrflowError(
            f"A backbone is a name or a cxrflow.Backbone, not a {type(backbone).__name__}. "
            'Wrap a module as cxrflow.Backbone(module, name="mine", size=224).'
        )
    path = backbone_path(backbone) if isinstance(backbone, str) else None
    if isinstance(backbone, str) and path is None:
        return _published(backbone, file)
    if file is not None:
        raise CxrflowError(f"{backbone} brings its own weights, so give no weights file with it.")
    if isinstance(backbone, str):
        if not names_code(backbone) and not backbone.endswith(".py"):
            return _saved(locations.absolute(str(path)))
        backbone = load_backbone(backbone)
    key, make = backbone.capture()
    return _Origin(backbone.name, f"{backbone.name}-{key}", make)


def _published(backbone: str, file: str | None) -> _Origin:
    place = None if file is None else locations.absolute(file)
    if place is not None and not locations.is_file(place):
        raise CxrflowError(f"The weights file {place} does not exist. Check the path.")
    suffix = "" if place is None else f"-{content_hash(locations.read_bytes(place))[:12]}"

    def make() -> bytes:
        with nullcontext() if place is None else locations.local_copy(place) as path:
            return fetch_weights(backbone, path)

    return _Origin(backbone + suffix, canonical_name(backbone) + suffix, make)


def _saved(place: str) -> _Origin:
    """An exported file, or the folder of a model."""
    stem = re.sub(r"\W", "-", Path(place).name.removesuffix(".pt2")).strip("-")[:80] or "model"
    if Path(place).is_dir():
        files = sorted({file for pattern in _MODEL_FILES for file in Path(place).glob(pattern)})
        name = f"{stem}-{fingerprint([(file.name, _hash_of(file)) for file in files])[:12]}"
        return _Origin(name, name, partial(folder_weights, name, Path(place)))
    if not locations.is_file(place):
        raise CxrflowError(
            f"There is no file or local folder {place}. For a model on the hub, write hf:ID."
        )
    name = f"{stem}-{content_hash(locations.read_bytes(place))[:12]}"

    def make() -> bytes:
        with locations.local_copy(place) as path:
            return Backbone(path, name=name).capture()[1]()

    return _Origin(name, name, make)


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def feature_shape(store: Store, weights: str, tap: Tap, size: int) -> tuple[int, ...]:
    """One image's features. The store remembers it, so that planning a job needs no torch."""

    def measure() -> tuple[int, ...]:
        from cxrflow.nets.runtime import inference

        return inference.feature_shape(store.artifacts.path(weights), tap, size)

    return records.feature_shape(
        store, builtin.features_key(weights, tap, builtin.pixels(size)), measure
    )
