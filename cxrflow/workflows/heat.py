"""Heat maps: the places in a picture that raise a model's score for a class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.imaging.drawing import stretch
from cxrflow.recipes.spec import SVM, Codebook, Dictionary, Member
from cxrflow.store.directory import Store
from cxrflow.workflows.manifest import Fitted, Manifest, settings_of
from cxrflow.workflows.settings import Execution
from cxrflow.workflows.steps import StoredDictionary, Worker, in_order
from cxrflow.workflows.threads import single_threaded

if TYPE_CHECKING:
    from cxrflow.nets.saliency import Activations

HEAT_SIZE = 224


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
    or is 0 throughout if no place raises the score more than another. Give ``ids`` for images
    that may be training images, so that a dictionary leaves their own atoms out as in scoring.
    """
    _check(manifest, pixels, labels)
    heat = np.zeros((len(labels), HEAT_SIZE, HEAT_SIZE), np.float32)
    if not len(labels):
        return heat
    worker = Worker(store, execution.on(gpu=True)[0], "fp32")
    question = _Question(worker, np.asarray(labels), ids or [""] * len(labels))
    with single_threaded(in_order([manifest.predictions()])):
        for member, fitted, found in _passes(manifest, pixels, worker):
            parts = question.contributions(member, fitted, found)
            total = sum(_per_pixel(part) for part in parts)
            # Heads score in units of their own, so each member's map is brought to one scale.
            heat += member.weight * _peak_at_one(total)
    return _peak_at_one(heat)


def _check(manifest: Manifest, pixels: Mapping[int, np.ndarray], labels: Sequence[int]) -> None:
    for size in {fitted.size for fitted in manifest.fitted.values()}:
        shape = (len(labels), size, size)
        if size not in pixels or pixels[size].shape != shape or pixels[size].dtype != np.uint8:
            raise CxrflowError(f"This model's heat maps need uint8 pixels of shape {shape}.")


def _passes(
    manifest: Manifest, pixels: Mapping[int, np.ndarray], worker: Worker
) -> Iterator[tuple[Member, Fitted, "Activations"]]:
    """Each member's activations. A network is loaded once, and members share equal passes."""
    from cxrflow.nets.network import load_network
    from cxrflow.nets.saliency import activations

    members = [(member, manifest.fitted[name]) for name, member in manifest.recipe.members.items()]
    for weights in dict.fromkeys(fitted.weights for _, fitted in members):
        network = load_network(worker.store.artifacts.path(weights)).to(worker.device)
        passes = {}
        for member, fitted in members:
            if fitted.weights == weights:
                tap, size = key = member.features, fitted.size
                if key not in passes:
                    passes[key] = activations(network, tap, pixels[size], worker.device)
                yield member, fitted, passes[key]


@dataclass(frozen=True)
class _Question:
    """The class to account for in each of some images."""

    worker: Worker
    labels: np.ndarray
    ids: Sequence[str]

    def contributions(
        self, member: Member, fitted: Fitted, found: "Activations"
    ) -> list[np.ndarray]:
        """What each place adds to the member's score, on one or more grids (n, h, w)."""
        from cxrflow.heads import BagOfWords
        from cxrflow.heads.fusion import linear_scores
        from cxrflow.nets.weights import output_layer

        artifacts, features = self.worker.store.artifacts, found.features
        if isinstance(member.encoder, Codebook):
            assert fitted.codebook is not None
            words = BagOfWords(**settings_of(member.encoder))
            words.from_arrays(artifacts.arrays(fitted.codebook))
            gradients = self._gradients(member, fitted, words.transform(features))
            return [words.word_weights(features, gradients)]
        if member.uses_output_layer:
            matrix, bias = output_layer(artifacts.path(fitted.weights))
            gradients = self._gradients(member, fitted, linear_scores(features, matrix, bias))
            return found.contributions(gradients @ matrix)
        return found.contributions(self._gradients(member, fitted, features))

    def _gradients(self, member: Member, fitted: Fitted, vectors: np.ndarray) -> np.ndarray:
        """The head's gradients at what it sees, which for a softmax is the logits."""
        from cxrflow.heads import KernelSVM
        from cxrflow.heads.fusion import log_odds_gradients

        settings = settings_of(member.head)
        if isinstance(member.head, SVM):
            assert fitted.head is not None
            svm = KernelSVM(**settings).from_arrays(self.worker.store.artifacts.arrays(fitted.head))
            return svm.score_gradients(vectors, self.labels)
        if isinstance(member.head, Dictionary):
            assert fitted.head is not None and fitted.atoms is not None
            stored = StoredDictionary.load(settings, fitted.head, fitted.atoms, self.worker)
            own_atoms = stored.own_atoms(self.ids)
            return stored.classifier.score_gradients(vectors, self.labels, own_atoms)
        return log_odds_gradients(vectors, self.labels)


def _per_pixel(grids: np.ndarray) -> np.ndarray:
    """Spread (n, h, w) over (n, 224, 224) with its sum kept, so that grids of any size add up."""
    share = grids[0].size / HEAT_SIZE**2
    return np.stack([stretch(grid, HEAT_SIZE, HEAT_SIZE) for grid in grids]) * share


def _peak_at_one(maps: np.ndarray) -> np.ndarray:
    positive = np.maximum(maps, 0)
    peaks = positive.max(axis=(1, 2), keepdims=True)
    return positive / np.where(peaks > 0, peaks, 1)
