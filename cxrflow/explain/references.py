"""The training images that a heat map compares an image with."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain, islice, zip_longest

import numpy as np
from PIL import Image, ImageFilter

from cxrflow.errors import CxrflowError
from cxrflow.explain.handle import ImageHandle
from cxrflow.models.model import Model
from cxrflow.store.datasets import read_headers
from cxrflow.store.directory import Store
from cxrflow.tasks.task import Task

Pixels = Mapping[int, np.ndarray]
"""uint8 pixels by the length of their side."""

_COMPARED = 8
_TRIED = 64
"""Images to look for, before concluding that the store has lost their pixels."""
_BLUR = 1 / 16


def references(
    model: Model, images: Sequence[Pixels], labels: Sequence[int], ids: Sequence[str]
) -> tuple[list[Pixels], list[list[int]]]:
    """Reference images, and for each of ``images`` the positions of its own among them.

    An image gets training images that are known to lack its class. Where the store has none, as
    with an imported model, its other images stand in, and as a last resort a blurred copy of the
    image.
    """
    store, training = model.store, model.saved_fit.labelled("train")
    targets = training.targets
    lacking = {c: training.ids.take(_lacking(training.task, targets, c)) for c in set(labels)}

    @cache
    def stored(image_id: str) -> Pixels | None:
        handle = ImageHandle(store, image_id)
        with contextlib.suppress(CxrflowError):
            return {size: handle.pixels(size) for size in images[0]}
        return None

    def usable(candidates: Iterable[str], own_id: str) -> dict[str | int, Pixels]:
        pairs = ((i, pixels) for i in candidates if i != own_id and (pixels := stored(i)))
        return dict(islice(pairs, _COMPARED))

    found: dict[str | int, Pixels] = {}
    compared = []
    for number, (label, own_id) in enumerate(zip(labels, ids, strict=True)):
        chosen = (
            usable(lacking[label].to_pylist(), own_id)
            or usable(_any_images(store), own_id)
            or {number: _blurred(images[number])}
        )
        found |= chosen
        compared.append([list(found).index(key) for key in chosen])
    return list(found.values()), compared


def _lacking(task: Task, targets: np.ndarray, label: int) -> np.ndarray:
    """The first rows that lack a class; if classes are exclusive, from each other one in turn.

    Rows are in order of id, a fixed shuffle, so findings share most of their references.
    """
    positives = task.positives(targets)
    lacks = task.known(targets)[:, label] & ~positives[:, label]
    pools = [
        np.flatnonzero(lacks & pool)[:_TRIED]
        for pool in (positives.T if task.exclusive else [lacks])
    ]
    return np.array([row for row in chain(*zip_longest(*pools)) if row is not None][:_TRIED], int)


def _any_images(store: Store) -> list[str]:
    ids = read_headers(store, "image_id")["image_id"]
    return list(ids.sort()[:_TRIED].to_pylist())


def _blurred(image: Pixels) -> Pixels:
    return {
        size: np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(size * _BLUR)))
        for size, pixels in image.items()
    }
