"""A crop to the lungs, from a mask that lies beside each image.

The mask of `images/a.png` is `masks/a.png` or `masks/a_mask.png`, white where there is lung. To
segment instead, make `lung_mask` a class that loads a network and takes pixels.

    cxrflow run xrays/ --recipe examples/lungs.toml
"""

from pathlib import Path

import numpy as np
from PIL import Image

import cxrflow

MASKS = "masks"
GRID, SIDE = 256, 224
MARGIN = 0.03


def read_mask(image: Path) -> np.ndarray:
    folder = image.parent.parent / MASKS
    file = folder / f"{image.stem}_mask.png"
    with Image.open(file if file.exists() else folder / f"{image.stem}.png") as mask:
        levels = np.asarray(mask.convert("L").resize((GRID, GRID), Image.Resampling.NEAREST))
    if not levels.any():
        raise ValueError("its mask is empty")
    return levels > levels.max() / 2


# No fingerprint covers the masks' files. Raise the version after changing them.
@cxrflow.step(inputs="path", version=1)
def lung_mask(paths: list[str]) -> np.ndarray:
    return np.stack([read_mask(Path(path)) for path in paths])


def extent(present: np.ndarray, length: int) -> tuple[float, float]:
    """Where a row of booleans is true, with a margin, on a side of that length."""
    at = np.flatnonzero(present) / len(present)
    return max(at[0] - MARGIN, 0) * length, min(at[-1] + 1 / len(present) + MARGIN, 1) * length


@cxrflow.step(size="full", inputs=lung_mask)
def lung_crop(images: list[np.ndarray], masks: np.ndarray) -> np.ndarray:
    crops = []
    for image, mask in zip(images, masks, strict=True):
        top, bottom = extent(mask.any(axis=1), image.shape[0])
        left, right = extent(mask.any(axis=0), image.shape[1])
        box = left, top, right, bottom
        crops.append(Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
    return np.stack([np.asarray(crop) for crop in crops])
