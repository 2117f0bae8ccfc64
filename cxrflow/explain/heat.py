"""Heat maps: the places in a picture that raise a model's score for a class.

A head's gradient says how much each feature counts, and the network's maps say where each feature
arose. Much of that is the same in every picture, above all in the corners, where a network sees
its own padding. So the same weights are applied to training images that lack the class, and
their mean map is taken off.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.explain.references import Pixels, references
from cxrflow.graph.stage import single_threaded
from cxrflow.graph.step import Worker, in_order
from cxrflow.imaging.drawing import stretch
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model
from cxrflow.models.parts import Fitted
from cxrflow.models.recipes.spec import Member
from cxrflow.options import Execution

if TYPE_CHECKING:
    from cxrflow.nets.saliency import Activations

HEAT_SIZE = 224


def heat_maps(
    model: Model,
    pixels: Mapping[int, np.ndarray],
    labels: Sequence[int],
    execution: Execution,
    ids: Sequence[str] | None = None,
) -> np.ndarray:
    """Why the model scores class number ``labels[i]`` for image i, as float32 (n, 224, 224).

    ``pixels`` has uint8 (n, size, size) for each size of the model's networks. A map peaks at 1,
    or is 0 throughout if no place raises the score. Give ``ids`` for images that
    may be training images, so that a dictionary leaves their own atoms out as in scoring.
    """
    manifest, task = model.manifest, model.manifest.task
    images = _images(manifest, pixels, labels)
    heat = np.zeros((len(images), HEAT_SIZE, HEAT_SIZE), np.float32)
    if not images:
        return heat
    ids = list(ids) if ids else [""] * len(images)
    others, compared = references(model, images, labels, ids)
    worker = Worker(model.store, execution.on(gpu=True)[0])
    with single_threaded(in_order([manifest.predictions()])):
        for member, fitted, passes in _passes(manifest, [*images, *others], worker):
            own, theirs = passes[: len(images)], passes[len(images) :]
            vectors, encoding = np.stack([found.features for found in own]), member.encoding
            if (encoder := encoding.load(worker, fitted, task)) is not None:
                vectors = encoder.transform(vectors)
            estimator = member.head.load(worker, fitted, task)
            gradients = member.head.gradients(estimator, ids, vectors, np.asarray(labels))
            for image, gradient in enumerate(gradients):
                this, *usual = (
                    _per_pixel(encoding.attribute(encoder, found, gradient))
                    for found in (own[image], *(theirs[i] for i in compared[image]))
                )
                lead = this - np.mean(usual, axis=0)
                # Heads score in units of their own, so each member's map is brought to one scale.
                heat[image] += member.weight * _peak_at_one(lead)
    return _peak_at_one(heat)


def _images(manifest: Manifest, pixels: Pixels, labels: Sequence[int]) -> list[Pixels]:
    """The checked pixels, image by image."""
    sizes = {fitted.size for fitted in manifest.fitted.values()}
    for size in sizes:
        shape = (len(labels), size, size)
        if size not in pixels or pixels[size].shape != shape or pixels[size].dtype != np.uint8:
            raise CxrflowError(f"This model's heat maps need uint8 pixels of shape {shape}.")
    return [{size: pixels[size][image] for size in sizes} for image in range(len(labels))]


def _passes(
    manifest: Manifest, images: Sequence[Pixels], worker: Worker
) -> Iterator[tuple[Member, Fitted, list["Activations"]]]:
    """Each member's activations. A network is loaded once, and members share equal passes."""
    from cxrflow.nets.network import load_network
    from cxrflow.nets.saliency import activations

    members = [(member, manifest.fitted[name]) for name, member in manifest.recipe.members.items()]
    for weights in dict.fromkeys(fitted.weights for _, fitted in members):
        network = load_network(worker.store.artifacts.path(weights)).to(worker.device)
        passes = {}
        for member, fitted in members:
            if fitted.weights != weights:
                continue
            tap, size = key = member.features, fitted.size
            if key not in passes:
                passes[key] = [activations(network, tap, i[size], worker.device) for i in images]
            yield member, fitted, passes[key]


def _per_pixel(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Grids (h, w) of any sizes, added on (224, 224), each with its sum kept."""
    stretched = [stretch(grid, HEAT_SIZE, HEAT_SIZE) * grid.size for grid in grids]
    return np.sum(stretched, axis=0) / HEAT_SIZE**2


def _peak_at_one(maps: np.ndarray) -> np.ndarray:
    positive = np.maximum(maps, 0)
    peaks = positive.max(axis=(-2, -1), keepdims=True)
    return positive / np.where(peaks > 0, peaks, 1)
