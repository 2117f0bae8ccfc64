"""Exposure statistics, for finding washed-out or black images.

cxrflow compute examples/exposure.py:exposure xrays/
cxrflow query "select path, mean, clipped from exposure join files using (image_id)"
"""

import numpy as np

import cxrflow

BINS = 16


@cxrflow.step(size=224)
def exposure(pixels: np.ndarray) -> dict[str, np.ndarray]:
    levels = pixels.reshape(len(pixels), -1)
    shares = np.stack([np.bincount(row, minlength=256) for row in levels]) / levels.shape[1]
    below = shares.cumsum(axis=1)
    return {
        "mean": shares @ np.arange(256),
        "contrast": (below < 0.95).sum(axis=1) - (below < 0.05).sum(axis=1),
        "clipped": shares[:, 0] + shares[:, 255],
        "vector": shares.reshape(len(shares), BINS, -1).sum(axis=2),
    }
