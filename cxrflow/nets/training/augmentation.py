"""Random crops, zooms, rotations and flips, made a batch at a time on the batch's device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cxrflow.nets.devices import to_device
from cxrflow.nets.specs import Augmentation

UNCHANGED = np.array([1, 0, 0], np.float32)


def draw_changes(augmentation: Augmentation, count: int, rng: np.random.Generator) -> np.ndarray:
    """Float32 (count, 3): the share of the side in view, the angle in radians, and 1 to flip."""
    cropped = rng.random(count) < augmentation.crop_probability
    magnification = 1 + rng.uniform(-augmentation.zoom, augmentation.zoom, count)
    rotated = rng.random(count) < augmentation.rotation_probability
    degrees = rng.uniform(-augmentation.rotation, augmentation.rotation, count)
    flipped = rng.random(count) < augmentation.flip_probability
    view = np.where(cropped, augmentation.crop, 1) / magnification
    return np.stack([view, np.radians(degrees) * rotated, flipped], 1).astype(np.float32)


def apply_changes(pixels: Tensor, changes: np.ndarray) -> Tensor:
    """Grey levels (n, size, size) -> the same as float32, changed. Gaps are filled with black."""
    images = pixels.to(torch.float32, copy=True)
    device = pixels.device.type
    warped = np.flatnonzero((changes[:, :2] != UNCHANGED[:2]).any(1))
    if len(warped):
        rows = to_device(warped, device)
        images[rows] = _warp(images[rows], to_device(changes[warped], device))
    flipped = to_device(np.flatnonzero(changes[:, 2]), device)
    images[flipped] = images[flipped].flip(2)
    return images


def _warp(images: Tensor, changes: Tensor) -> Tensor:
    """Crop and rotate in one resampling, which blurs less than two would."""
    size = images.shape[-1]
    view, angle = changes[:, 0, None, None], changes[:, 1, None, None]
    across = (torch.arange(size, device=images.device) * 2 + 1) / size - 1
    down = across[:, None]
    x = angle.cos() * across - angle.sin() * down
    y = angle.sin() * across + angle.cos() * down
    grid = torch.stack([x * view, y * view], -1)
    sampled = F.grid_sample(images[:, None], grid, padding_mode="border", align_corners=False)
    # The crop comes first, so what it cut away must not be rotated back into the corners.
    return sampled[:, 0] * (torch.maximum(x.abs(), y.abs()) * view.clamp(min=1) <= 1)
