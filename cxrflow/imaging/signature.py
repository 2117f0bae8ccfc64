"""A thumbnail small enough to store for every image, by which copies are recognised."""

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import SIGNATURE_SIDE
from cxrflow.imaging.grey import extent, to_levels

_SIZE = 224
_BLOCK = _SIZE // SIGNATURE_SIDE


def signature(pixels: np.ndarray) -> bytes:
    """SIGNATURE_BYTES for uint8 (224, 224): its block means, stretched to use all of a byte."""
    if pixels.shape != (_SIZE, _SIZE) or pixels.dtype != np.uint8:
        raise CxrflowError(
            f"A signature needs uint8 ({_SIZE}, {_SIZE}) pixels, not {pixels.dtype} "
            f"{pixels.shape}. Pass resize(pixels, {_SIZE})."
        )
    bands = pixels.reshape(SIGNATURE_SIDE, _BLOCK, _SIZE).sum(axis=1, dtype=np.uint16)
    sums = bands.reshape(SIGNATURE_SIDE, SIGNATURE_SIDE, _BLOCK).sum(axis=2)
    return to_levels(sums, *extent(sums)).tobytes()
