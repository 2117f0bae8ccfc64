"""Finding visual words with faiss k-means, and each descriptor's nearest word without it."""

import functools
import os
from importlib import import_module
from types import ModuleType

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_info

from cxrflow.heads.reading import sample_rows

_COMPONENTS = 64
_COMPONENT_SAMPLE = 10_000
# Unit descriptors give float32 products that are good to well within this.
_CLOSE_CALL = 1e-5
_CORE_TYPE = "OPENBLAS_CORETYPE"


def fit_words(
    descriptors: np.ndarray, words: int, iterations: int, seed: int, gpu: bool
) -> np.ndarray:
    """Cluster float32 descriptors (n, c) into centres, float32 (words, c).

    With many channels, all but the last fifth of the iterations run on the leading principal
    components. On VGG-16 maps that reaches the same inertia in a third of the time.
    """
    full = -(-iterations // 5)
    if descriptors.shape[1] < 2 * _COMPONENTS or full == iterations:
        return _kmeans(descriptors, words, iterations, seed, gpu)
    sample = descriptors[sample_rows(len(descriptors), _COMPONENT_SAMPLE, seed)]
    mean = sample.mean(axis=0)
    sample -= mean
    axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, -_COMPONENTS:]
    rough = _kmeans(descriptors @ axes - mean @ axes, words, iterations - full, seed, gpu)
    return _kmeans(descriptors, words, full, seed, gpu, start=rough @ axes.T + mean)


def _kmeans(
    points: np.ndarray,
    words: int,
    iterations: int,
    seed: int,
    gpu: bool,
    start: np.ndarray | None = None,
) -> np.ndarray:
    faiss = _faiss()
    kmeans = faiss.Kmeans(
        points.shape[1],
        words,
        niter=iterations,
        seed=seed,
        gpu=gpu and faiss.get_num_gpus() > 0,
        # Outside these bounds faiss prints a warning, or drops points.
        min_points_per_centroid=1,
        max_points_per_centroid=-(-len(points) // words),
    )
    kmeans.train(points, init_centroids=start)
    return np.asarray(kmeans.centroids)


@functools.cache
def _faiss() -> ModuleType:
    """faiss brings an old OpenBLAS, which takes a newer CPU for one without AVX and then clusters
    at a third of the speed. So it is told, as it loads, what NumPy's has found."""
    found = {library.get("architecture") for library in threadpool_info()} & {"Haswell", "SkylakeX"}
    if found and _CORE_TYPE not in os.environ:
        os.environ[_CORE_TYPE] = max(found)
        try:
            return import_module("faiss")
        finally:
            os.environ.pop(_CORE_TYPE, None)
    return import_module("faiss")


def nearest_words(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """The nearest of `words` (k, c) to each descriptor (n, c) of length 1 or 0, as (n,).

    The rounding of a matrix product varies with its shape, so close calls are settled pair by pair
    in float64. The answer then depends on neither the batch nor the BLAS.
    """
    closeness = descriptors @ words.T
    closeness -= np.vecdot(words, words) / 2
    rows, nearest = np.arange(len(descriptors)), closeness.argmax(axis=1)
    best = closeness[rows, nearest]
    closeness[rows, nearest] = -np.inf
    close = best - closeness.max(axis=1) < _CLOSE_CALL
    if close.any():
        nearest[close] = cdist(descriptors[close], words, "sqeuclidean").argmin(axis=1)
    return nearest
