"""Finding visual words with faiss k-means, and each descriptor's nearest word without it."""

import numpy as np
from scipy.spatial.distance import cdist

# Unit descriptors give float32 products that are good to well within this.
_CLOSE_CALL = 1e-5


def fit_words(
    descriptors: np.ndarray, words: int, iterations: int, seed: int, gpu: bool
) -> np.ndarray:
    """Cluster float32 descriptors (n, c) into centres, float32 (words, c)."""
    import faiss

    kmeans = faiss.Kmeans(
        descriptors.shape[1],
        words,
        niter=iterations,
        seed=seed,
        gpu=1 if gpu and faiss.get_num_gpus() else 0,
        min_points_per_centroid=1,
        max_points_per_centroid=len(descriptors),
    )
    kmeans.train(descriptors)
    return kmeans.centroids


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
