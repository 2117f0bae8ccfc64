"""Whether an optimised network computes what eager torch does, to within rounding."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}
"""Of `relative_error`. That of bf16 is a cosine of about 0.999."""

_ROUNDING_MARGIN = 3


def agrees(found: Tensor, eager: Callable[[str], Tensor], precision: str) -> bool:
    """Whether `found`, computed at `precision`, is what `eager(precision)` stands for.

    Some networks and images lose more to bf16 than the tolerance. Eager torch then loses as much,
    and that is allowed for, so that the verdict does not turn on the image that was checked.
    """
    exact = eager("fp32")
    error = relative_error(found, exact)
    return error <= TOLERANCE[precision] or (
        precision != "fp32" and error <= _ROUNDING_MARGIN * relative_error(eager(precision), exact)
    )


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The length of their difference over that of `expected`."""
    if found.shape != expected.shape:
        return float("inf")
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def most_contrast(pixels: Tensor) -> int:
    """The image of (n, size, size) to check on: a blank one could hide a fault."""
    return int(torch.stack([image.float().std() for image in pixels]).argmax())


def noisy_ramp(size: int) -> np.ndarray:
    """uint8 (1, size, size), for when there is no picture to go by."""
    noise = np.random.default_rng(0).integers(0, 64, (1, size, size))
    return (noise + np.linspace(0, 191, size)).astype(np.uint8)
