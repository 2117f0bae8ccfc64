"""Heat maps: the places in a picture that raise a model's score for a class.

A head's gradient says how much each feature counts, and the network's maps say where each feature
arose. Much of that is the same in every picture, above all in the corners, where a network sees
its own padding. So the same weights are applied to training images of the other classes, and
their mean map is taken off.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.explain.references import Pixels, references
from cxrflow.graph.steps import StoredDictionary, Worker, in_order
from cxrflow.graph.threads import single_threaded
from cxrflow.imaging.drawing import stretch
from cxrflow.models.manifest import Fitted, Manifest, settings_of
from cxrflow.models.recipes.spec import SVM, Codebook, Dictionary, Member
from cxrflow.options import Execution
from cxrflow.store.directory import Store

if TYPE_CHECKING:
    from cxrflow.heads import BagOfWords
    from cxrflow.nets.saliency import Activations

HEAT_SIZE = 224

Attribution = Callable[["Activations", np.ndarray], list[np.ndarray]]


def heat_maps(
    store: Store,
    manifest: Manifest,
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
    images = _images(manifest, pixels, labels)
    heat = np.zeros((len(images), HEAT_SIZE, HEAT_SIZE), np.float32)
    if not images:
        return heat
    ids = ids or [""] * len(images)
    others, compared = references(store, manifest, images, labels, ids)
    worker = Worker(store, execution.on(gpu=True)[0], "fp32")
    with single_threaded(in_order([manifest.predictions()])):
        for member, fitted, passes in _passes(manifest, [*images, *others], worker):
            own, theirs = passes[: len(images)], passes[len(images) :]
            features = np.stack([found.features for found in own])
            head = _Head(worker, member, fitted, np.asarray(labels), ids)
            gradients, spread = head.weigh(features)
            for image, gradient in enumerate(gradients):
                usual = [_per_pixel(spread(theirs[i], gradient)) for i in compared[image]]
                lead = _per_pixel(spread(own[image], gradient)) - np.mean(usual, axis=0)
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


@dataclass(frozen=True)
class _Head:
    """A member's encoder and head, asked about one class for each of some images."""

    worker: Worker
    member: Member
    fitted: Fitted
    labels: np.ndarray
    ids: Sequence[str]

    def weigh(self, features: np.ndarray) -> tuple[np.ndarray, Attribution]:
        """Each image's gradient, and the function that carries one back to places."""
        from cxrflow.heads import BagOfWords
        from cxrflow.heads.fusion import linear_scores
        from cxrflow.nets.saliency import Activations
        from cxrflow.nets.weights import output_layer

        artifacts, encoder = self.worker.store.artifacts, self.member.encoder
        if isinstance(encoder, Codebook):
            assert self.fitted.codebook is not None
            words = BagOfWords(**settings_of(encoder))
            words.from_arrays(artifacts.arrays(self.fitted.codebook))
            return self._gradients(words.transform(features)), partial(_word_weights, words)
        if self.member.uses_output_layer:
            matrix, bias = output_layer(artifacts.path(self.fitted.weights))
            gradients = self._gradients(linear_scores(features, matrix, bias)) @ matrix
            return gradients, Activations.contributions
        return self._gradients(features), Activations.contributions

    def _gradients(self, vectors: np.ndarray) -> np.ndarray:
        """The head's gradients at what it sees, which for a softmax is the logits."""
        from cxrflow.heads import KernelSVM
        from cxrflow.heads.fusion import log_odds_gradients

        head, fitted = self.member.head, self.fitted
        if isinstance(head, SVM):
            assert fitted.head is not None
            arrays = self.worker.store.artifacts.arrays(fitted.head)
            svm = KernelSVM(**settings_of(head)).from_arrays(arrays)
            return svm.lead_gradients(vectors, self.labels)
        if isinstance(head, Dictionary):
            assert fitted.head is not None and fitted.atoms is not None
            known = StoredDictionary.load(settings_of(head), fitted.head, fitted.atoms, self.worker)
            return known.classifier.lead_gradients(vectors, self.labels, known.own_atoms(self.ids))
        return log_odds_gradients(vectors, self.labels)


def _word_weights(
    words: "BagOfWords", found: "Activations", gradient: np.ndarray
) -> list[np.ndarray]:
    return list(words.word_weights(found.features[None], gradient[None]))


def _per_pixel(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Grids (h, w) of any sizes, added on (224, 224), each with its sum kept."""
    stretched = [stretch(grid, HEAT_SIZE, HEAT_SIZE) * grid.size for grid in grids]
    return np.sum(stretched, axis=0) / HEAT_SIZE**2


def _peak_at_one(maps: np.ndarray) -> np.ndarray:
    positive = np.maximum(maps, 0)
    peaks = positive.max(axis=(-2, -1), keepdims=True)
    return positive / np.where(peaks > 0, peaks, 1)
