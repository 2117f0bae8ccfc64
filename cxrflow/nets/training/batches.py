"""Labelled pixels, and streaming them in batches."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import to_device
from cxrflow.nets.specs import Augmentation
from cxrflow.nets.training.augmentation import UNCHANGED, apply_changes, draw_changes
from cxrflow.rows import Rows

_READ_AHEAD = 2


@dataclass(frozen=True)
class Examples:
    """Pixels, uint8 (n, size, size), and their targets (n, ...), which only the task interprets."""

    pixels: Rows
    targets: np.ndarray

    def check(self, size: int) -> None:
        """Refuse examples that do not suit a network with this input size."""
        expected = (len(self.targets), size, size)
        if tuple(self.pixels.shape) != expected:
            raise CxrflowError(
                f"Expected pixels of shape {expected}, not {tuple(self.pixels.shape)}. "
                "Give one image of the network's size for each target."
            )


@dataclass(frozen=True)
class Batch:
    """The rows that one step sees, and what `apply_changes` does to each."""

    rows: np.ndarray
    changes: np.ndarray


def plan_epoch(
    count: int, batch_size: int, augmentation: Augmentation | None, rng: np.random.Generator
) -> list[Batch]:
    """One epoch over `count` images, shuffled."""
    changes = np.tile(UNCHANGED, (count, 1))
    if augmentation is not None:
        changed = draw_changes(augmentation, count, rng)
        changes = np.concatenate([changes, changed]) if augmentation.keep_originals else changed
    order = rng.permutation(len(changes))
    # Batch norm cannot train on one image, so a lone last image joins the batch before it.
    cuts = range(batch_size, len(order) - 1, batch_size)
    return [Batch(part % count, changes[part]) for part in np.split(order, cuts)]


def stream(examples: Examples, plan: list[Batch], device: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch's grey levels and targets on `device`, with pixels read ahead on a thread."""

    def read(batch: Batch) -> np.ndarray:
        rows, places = np.unique(batch.rows, return_inverse=True)
        pixels = examples.pixels[rows]
        if pixels.dtype != np.uint8:
            raise CxrflowError(f"Expected uint8 pixels, not {pixels.dtype}. Scale them to 0-255.")
        return pixels[places]

    with ThreadPoolExecutor(1) as reader:
        reads: deque[Future] = deque(reader.submit(read, batch) for batch in plan[:_READ_AHEAD])
        for ahead, batch in enumerate(plan, _READ_AHEAD):
            if ahead < len(plan):
                reads.append(reader.submit(read, plan[ahead]))
            pixels = to_device(reads.popleft().result(), device)
            targets = to_device(examples.targets[batch.rows], device)
            yield apply_changes(pixels, batch.changes), targets
