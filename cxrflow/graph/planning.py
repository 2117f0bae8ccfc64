"""What is pending, and the batches that will compute it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from cxrflow.graph.builtin import ORIGINALS
from cxrflow.graph.step import Step, in_order
from cxrflow.hardware import usable_cores

BATCH_IMAGES = 16
_BATCH_WITHOUT_PIXELS = 128
_BATCH_AT_FULL_SIZE = 4
_IMAGES_PER_LARGER_BATCH = 50_000

Pending = dict[Step, np.ndarray]
"""For each step, inputs first, a mask of the images that it is to be computed for."""


def find_pending(
    wanted: Sequence[Step], images: np.ndarray, has_rows: Callable[[Step, np.ndarray], np.ndarray]
) -> Pending:
    """What the masked ``images`` lack. ``has_rows`` answers for each image of a mask.

    An input is pending only where a step that needs it is.
    """
    ordered = in_order(wanted)
    pending = {step: images & (step in wanted) for step in ordered}
    for step in reversed(ordered):
        mask = pending[step]
        if step.stored and mask.any():
            mask[mask] = ~has_rows(step, mask)
        for source in step.inputs:
            pending[source] |= mask
    return pending


def plan_batches(files: pa.Table, pending: Mapping[Step, np.ndarray]) -> list[pa.Table]:
    """A stage's inputs: image_id, path, and the ``steps`` that all images of the batch lack."""
    masks = np.stack(list(pending.values()), axis=1)
    packed = np.packbits(masks, axis=1)
    _, first, kind = np.unique(
        packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    batches = []
    for number, example in enumerate(first):
        lacking = [step for step, lacks in zip(pending, masks[example], strict=True) if lacks]
        if not lacking:
            continue
        work = files.select(["image_id", "path"]).filter(kind == number)
        names = pa.repeat(" ".join(step.name for step in lacking), len(work))
        work = work.append_column("steps", names)
        heavy = any(step.is_network or step.reads_file for step in lacking)
        size = _batch_size(len(work)) if heavy else _BATCH_WITHOUT_PIXELS
        size = min(size, _BATCH_AT_FULL_SIZE) if ORIGINALS in lacking else size
        batches += [work.slice(start, size) for start in range(0, len(work), size)]
    return batches


def _batch_size(images: int) -> int:
    """A few images still reach every core, and a very large job pays for fewer batches."""
    if images <= BATCH_IMAGES * usable_cores():
        return min(BATCH_IMAGES // 2, -(-images // usable_cores()))
    return BATCH_IMAGES * min(4, 1 + images // _IMAGES_PER_LARGER_BATCH)
