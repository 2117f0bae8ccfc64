"""The one way in which a picture changes size."""

import numpy as np
from PIL import Image


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Squash the whole of uint8 (h, w) to uint8 (size, size), with an antialiased cubic filter."""
    return np.array(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))
