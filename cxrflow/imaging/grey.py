"""From stored samples of any depth and colour to upright 8-bit grey."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

_RED, _GREEN, _BLUE = np.array([0.299, 0.587, 0.114], np.float32)
_LOOKUP_ROWS = 32

# EXIF orientation -> (transpose first, step along rows, step along columns)
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


@dataclass(frozen=True)
class Decoded:
    """A picture as uint8 (height, width), upright and bone white, and its file's metadata."""

    pixels: np.ndarray
    format: str
    bit_depth: int
    tags: dict[str, str] = field(default_factory=dict)


def to_grey(samples: np.ndarray, white_is_zero: bool = False) -> np.ndarray:
    """uint8 (h, w) from (h, w) grey, or (h, w, c) grey and alpha, RGB or RGBA.

    Eight-bit values are kept and deeper ones stretched over their own range. What is transparent
    or not a number becomes black and takes no part in that range.
    """
    alpha = None
    if samples.ndim == 3:
        if samples.shape[2] in (2, 4) and samples[..., -1].min() != samples[..., -1].max():
            alpha = samples[..., -1]
        samples = luma(samples) if samples.shape[2] >= 3 else samples[..., 0]
    shown = finite(samples)
    if alpha is not None:
        shown = alpha > 0 if shown is None else shown & (alpha > 0)

    pixels = samples
    if samples.dtype != np.uint8:
        low, high = extent(samples if shown is None else samples[shown])
        pixels = map_levels(samples, lambda values: to_levels(values, low, high))
    if white_is_zero:
        pixels = 255 - pixels
    if alpha is not None:
        pixels = np.rint(pixels * (alpha / np.float32(alpha.max()))).astype(np.uint8)
    return pixels if shown is None else pixels * shown


def luma(colours: np.ndarray) -> np.ndarray:
    """(h, w) brightness of (h, w, 3 or 4) RGB or RGBA: uint8 for uint8, otherwise float."""
    if colours.dtype == np.uint8:
        return np.asarray(Image.fromarray(colours).convert("L"))
    # A matrix product would round equal colours differently from place to place.
    return colours[..., 0] * _RED + colours[..., 1] * _GREEN + colours[..., 2] * _BLUE


def finite(samples: np.ndarray) -> np.ndarray | None:
    """Where the samples are numbers, or None if that is everywhere."""
    if samples.dtype.kind != "f":
        return None
    mask = np.isfinite(samples)
    return None if mask.all() else mask


def extent(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def to_levels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """uint8 levels, linear from 0 at `low` to 255 at `high`."""
    scaled = (values - low) * (255 / (high - low) if high > low else 0.0)
    return np.rint(np.nan_to_num(scaled.clip(0, 255))).astype(np.uint8)


def map_levels(samples: np.ndarray, curve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply `curve`, from floats to uint8, to (h, w) samples: by a LUT up to 16 bits."""
    pixels = np.empty(samples.shape, np.uint8)
    table = None
    if samples.dtype.kind in "iu" and samples.itemsize <= 2:
        codes = np.arange(256**samples.itemsize, dtype=f"u{samples.itemsize}")
        table = curve(codes.view(samples.dtype).astype(np.float64))
        samples = samples.view(codes.dtype)
    # Both ways widen to 64 bits, which stays in cache for a few rows at a time.
    for start in range(0, len(samples), _LOOKUP_ROWS):
        rows = slice(start, start + _LOOKUP_ROWS)
        if table is None:
            pixels[rows] = curve(samples[rows].astype(np.float64))
        else:
            table.take(samples[rows], out=pixels[rows], mode="wrap")
    return pixels


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Apply an EXIF orientation to (h, w) pixels; any other value leaves them alone."""
    if not isinstance(orientation, int) or orientation not in _ORIENTATIONS:
        return pixels
    transpose, down, across = _ORIENTATIONS[orientation]
    return (pixels.T if transpose else pixels)[::down, ::across]
