"""Heat maps: the places in a picture that raise a model's score for a class.

A head's gradient says how much each feature counts, and the network's maps say where each feature
arose. Much of that is the same in every picture, above all in the corners, where a network sees
its own padding. So the same weights are applied to training images that lack the class, and
their mean map is taken off.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.explain.references import Pixels, references
from cxrflow.graph.stage import single_threaded
from cxrflow.graph.step import Worker, in_order
from cxrflow.imaging.drawing import stretch
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model
from cxrflow.models.recipes.spec import Member
from cxrflow.nets.specs import Tap
from cxrflow.options import Execution

if TYPE_CHECKING:
    from cxrflow.nets.network import Network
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
    manifest = model.manifest
    images = _images(manifest, pixels, labels)
    heat = np.zeros((len(images), HEAT_SIZE, HEAT_SIZE), np.float32)
    if not images:
        return heat
    ids = list(ids) if ids else [""] * len(images)
    others, compared = references(model, images, labels, ids)
    worker = Worker(model.store, execution.on(gpu=True)[0])
    with single_threaded(in_order([manifest.predictions()])):
        for run, members in _passes(manifest, worker):
            # An image's activations take megabytes, so only those of the references are kept.
            theirs = [run(other) for other in others]
            for at, image in enumerate(images):
                own, usual = run(image), [theirs[i] for i in compared[at]]
                for member in members:
                    heat[at] += member.heat(own, usual, ids[at], labels[at])
    return _peak_at_one(heat)


def peak(heat: np.ndarray) -> tuple[float, float] | None:
    """A map's maximum, as shares of the width and height; None if it is blank."""
    if not heat.any():
        return None
    down, across = np.unravel_index(heat.argmax(), heat.shape)
    return float(across + 0.5) / heat.shape[1], float(down + 0.5) / heat.shape[0]


@dataclass(frozen=True)
class _Loaded:
    member: Member
    encoder: Any
    estimator: Any

    def heat(
        self, own: "Activations", others: Sequence["Activations"], image_id: str, label: int
    ) -> np.ndarray:
        member, vectors = self.member, own.features[None]
        if self.encoder is not None:
            vectors = self.encoder.transform(vectors)
        [gradient] = member.head.gradients(self.estimator, [image_id], vectors, np.array([label]))
        this, *usual = (
            member.encoding.attribute(self.encoder, found, gradient) for found in (own, *others)
        )
        margin = [grid - np.mean(rest, axis=0) for grid, *rest in zip(this, *usual, strict=True)]
        # Heads score in units of their own, so each member's map is brought to one scale.
        return member.weight * _peak_at_one(_per_pixel(margin))


def _images(manifest: Manifest, pixels: Pixels, labels: Sequence[int]) -> list[Pixels]:
    """The checked pixels, image by image."""
    sizes = {fitted.size for fitted in manifest.fitted.values()}
    for size in sizes:
        shape = (len(labels), size, size)
        if size not in pixels or pixels[size].shape != shape or pixels[size].dtype != np.uint8:
            raise CxrflowError(f"This model's heat maps need uint8 pixels of shape {shape}.")
    return [{size: pixels[size][image] for size in sizes} for image in range(len(labels))]


def _passes(
    manifest: Manifest, worker: Worker
) -> Iterator[tuple[Callable[[Pixels], "Activations"], list[_Loaded]]]:
    """Each distinct pass through a network, with the members that read it. Networks load once."""
    from cxrflow.nets.network import load_network

    shared: dict[str, dict[tuple[Tap, int], list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, member in manifest.recipe.members.items():
        if (fitted := manifest.fitted[name]).sees_image:
            shared[fitted.weights][member.features, fitted.size] += [name]

    def loaded(name: str) -> _Loaded:
        member, how = manifest.recipe.members[name], (worker, manifest.fitted[name], manifest.task)
        return _Loaded(member, member.encoding.load(*how), member.head.load(*how))

    for weights, passes in shared.items():
        network = load_network(worker.store.artifacts.path(weights)).to(worker.device)
        for (tap, size), names in passes.items():
            yield partial(_run, network, tap, size, worker.device), [*map(loaded, names)]


def _run(network: "Network", tap: Tap, size: int, device: str, image: Pixels) -> "Activations":
    from cxrflow.nets.saliency import activations

    return activations(network, tap, image[size], device)


def _per_pixel(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Grids (h, w) of any sizes, added on (224, 224), each with its sum kept."""
    stretched = [stretch(grid, HEAT_SIZE, HEAT_SIZE) * grid.size for grid in grids]
    return np.sum(stretched, axis=0) / HEAT_SIZE**2


def _peak_at_one(maps: np.ndarray) -> np.ndarray:
    positive = np.maximum(maps, 0)
    peaks = positive.max(axis=(-2, -1), keepdims=True)
    return positive / np.where(peaks > 0, peaks, 1)
