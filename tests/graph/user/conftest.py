import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def greys(tmp_path):
    """Writes even images, 40 wide and 30 high, whose grey level is their name."""

    def write(*levels):
        (folder := tmp_path / "greys").mkdir(exist_ok=True)
        for level in levels:
            pixels = np.full((30, 40), level, np.uint8)
            pixels[15, 20] += 1  # A flat image would be refused.
            Image.fromarray(pixels).save(folder / f"{level}.png")
        return folder

    return write
