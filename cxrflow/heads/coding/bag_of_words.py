"""Multi-scale histograms of visual words, from a network's feature maps."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from cxrflow.heads.checks import InputError, check_count, check_device, input_errors
from cxrflow.heads.coding.codebook import fit_words, nearest_words
from cxrflow.heads.lengths import unit_length
from cxrflow.heads.reading import chunks, is_lazy, read, sample_rows, spans
from cxrflow.rows import Rows

_IMAGES_PER_READ = 64
_IMAGES_IN_CACHE = 8
# Reading a map for a descriptor or two would make sampling a large set as slow as a full pass.
_DESCRIPTORS_PER_IMAGE = 16


class BagOfWords(TransformerMixin, BaseEstimator):
    """Turns feature maps (n, h, w, c) into histograms (n, len(scales) * words).

    At scale s, a descriptor is the maximum over an s x s window, at unit length. Each scale has
    its own `words` k-means centres, fitted to at most `sample` descriptors, and its own histogram
    of unit length. With `device="cuda"`, k-means runs on a GPU if faiss has one.
    """

    def __init__(
        self,
        scales: Sequence[int] = (1, 2, 3),
        words: int = 400,
        sample: int = 100_000,
        iterations: int = 20,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self.scales = scales
        self.words = words
        self.sample = sample
        self.iterations = iterations
        self.seed = seed
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a codebook for each scale to maps in memory or lazy, which are read at most once."""
        words = check_count("words", self.words)
        iterations = check_count("iterations", self.iterations)
        gpu = check_device(self.device) == "cuda"
        X = self._maps(X)
        available = min(
            check_count("sample", self.sample), X.shape[0] * _windows(X, max(self.scales))
        )
        if available < words:
            raise InputError(
                f"{words} words need as many descriptors, but scale {max(self.scales)} has "
                f"{available}. Use fewer words, more images or a larger sample."
            )
        self.codebooks_ = np.stack(
            [fit_words(sample, words, iterations, self.seed, gpu) for sample in self._samples(X)]
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Histograms as float32 (n, len(scales) * words), with the scales in the order given."""
        X = self._queries(X)
        scales, words, _ = self.codebooks_.shape
        counts = np.zeros((X.shape[0], scales, words), np.float32)
        for span, maps in chunks(X, _IMAGES_PER_READ):
            for part in spans(len(maps), _IMAGES_IN_CACHE):
                for i, (scale, codebook) in enumerate(
                    zip(self.scales, self.codebooks_, strict=True)
                ):
                    nearest = nearest_words(unit_length(_pool(maps[part], scale)), codebook)
                    image = np.arange(len(nearest)) // _windows(X, scale)
                    np.add.at(counts[span][part, i], (image, nearest), 1)
        return unit_length(counts).reshape(len(counts), scales * words)

    def word_weights(self, X: Any, gradients: Any) -> np.ndarray:
        """What the words at each place of maps (n, h, w, c) add to a score, as (n, h, w).

        `gradients` (n, len(scales) * words) are the score's, at the maps' histograms. A word
        weighs what one more count of it would add, and a window shares that among its places.
        """
        X = self._queries(X)
        (scales, words, _), (n, height, width, _) = self.codebooks_.shape, X.shape
        if np.shape(gradients) != (n, scales * words):
            raise InputError(
                f"gradients must have the histograms' shape, {(n, scales * words)}, "
                f"not {np.shape(gradients)}."
            )
        weights = np.zeros((n, height, width))
        for image, per_scale in enumerate(np.reshape(gradients, (n, scales, words))):
            maps = read(X, np.array([image]))
            for scale, codebook, gradient in zip(
                self.scales, self.codebooks_, per_scale, strict=True
            ):
                nearest = nearest_words(unit_length(_pool(maps, scale)), codebook)
                counts = np.bincount(nearest, minlength=words)
                length = np.linalg.norm(counts)
                per_count = (gradient - counts * (counts @ gradient) / length**2) / length
                windows = per_count[nearest].reshape(height - scale + 1, width - scale + 1)
                around = sliding_window_view(np.pad(windows, scale - 1), (scale, scale))
                weights[image] += around.mean(axis=(2, 3))
        return weights

    def to_arrays(self) -> dict[str, np.ndarray]:
        check_is_fitted(self)
        return {"codebooks": self.codebooks_}

    def from_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        self.codebooks_ = arrays["codebooks"]
        return self

    def _queries(self, X: Any) -> Rows:
        """Maps to encode, checked against the fit."""
        check_is_fitted(self)
        X, channels = self._maps(X), self.codebooks_.shape[2]
        if X.shape[3] != channels:
            raise InputError(
                f"The maps have {X.shape[3]} channels, but the words were fitted to {channels}. "
                "Give maps from the same layer, with channels last."
            )
        return X

    def _maps(self, X: Any) -> Rows:
        """X, checked for its shape against the scales. Values are checked as they are read."""
        if not is_lazy(X):
            with input_errors():
                X = np.asarray(X)
        if len(X.shape) != 4:
            raise InputError(
                f"Maps must have the shape (n, height, width, channels), not {X.shape}."
            )
        if np.ndim(self.scales) != 1 or not len(self.scales):
            raise InputError(
                f"scales must list window sizes, as in (1, 2, 3), not {self.scales!r}."
            )
        for scale in self.scales:
            if check_count("A scale", scale) > min(X.shape[1:3]):
                raise InputError(
                    f"Scale {scale} does not fit in a {X.shape[1]} x {X.shape[2]} map. "
                    "Use smaller scales, an earlier layer or a larger image size."
                )
        return X

    def _samples(self, X: Rows) -> list[np.ndarray]:
        """For each scale, float32 descriptors (at most `sample`, c), from one pass."""
        most_images = max(self.sample // _DESCRIPTORS_PER_IMAGE, self.words)
        images = sample_rows(X.shape[0], most_images, self.seed)
        windows = [_windows(X, scale) for scale in self.scales]
        picks = [sample_rows(len(images) * count, self.sample, self.seed) for count in windows]
        samples = [np.empty((len(pick), X.shape[3]), np.float32) for pick in picks]
        for span in spans(len(images), _IMAGES_PER_READ):
            maps = read(X, images[span])
            for scale, count, pick, sample in zip(
                self.scales, windows, picks, samples, strict=True
            ):
                here = slice(*np.searchsorted(pick, [span.start * count, span.stop * count]))
                sample[here] = unit_length(_pool(maps, scale)[pick[here] - span.start * count])
        return samples


def _windows(X: Rows, scale: int) -> int:
    return (X.shape[1] - scale + 1) * (X.shape[2] - scale + 1)


def _pool(maps: np.ndarray, scale: int) -> np.ndarray:
    """Stride-1 maxima of maps (n, h, w, c), image after image, as (n * windows, c)."""
    height, width = maps.shape[1] - scale + 1, maps.shape[2] - scale + 1
    tall = reduce(np.maximum, (maps[:, top : top + height] for top in range(scale)))
    square = reduce(np.maximum, (tall[:, :, left : left + width] for left in range(scale)))
    return square.reshape(-1, maps.shape[3])
