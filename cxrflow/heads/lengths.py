"""Scaling vectors to unit length."""

import numpy as np


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Vectors (..., d) at length 1, as float32. A zero vector stays zero."""
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None]
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32, copy=False)
