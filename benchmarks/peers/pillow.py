"""Decoding with Pillow. It is apart from the models, so that a reader need not import torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image


def read(file: Path | IO[bytes], sizes: Iterable[int]) -> dict[int, np.ndarray]:
    """One decode, and uint8 pixels at each size."""
    image = Image.open(file).convert("L")
    return {size: np.array(image.resize((size, size), Image.Resampling.BICUBIC)) for size in sizes}
