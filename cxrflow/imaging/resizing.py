"""The one resize that every path uses."""

import numpy as np
from PIL import Image


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Antialiased bicubic resize of uint8 (h, w) to (size, size), with no crop or padding."""
    return np.array(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
