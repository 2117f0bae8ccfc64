"""Radiographs as data URIs, so that the page needs no other file."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from cxrflow.evaluation.report.content import ImageSample

_ROW = 8
# Up to this many tiles keep all their pixels; more are halved to keep the file small.
_FULL_SIZE_TILES = 32


def data_uri(pixels: np.ndarray, reduce: int = 1) -> str:
    """A JPEG of uint8 (h, w) or (h, w, 3), with each side divided by `reduce`."""
    file = io.BytesIO()
    Image.fromarray(pixels).reduce(reduce).save(file, "JPEG", quality=80, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def contact_sheet(sample: ImageSample, classes: Sequence[str]) -> dict[str, list[str]]:
    """The first few images of each class in the sample."""
    rows = {
        classes[index]: np.flatnonzero(sample.labels == index)[:_ROW]
        for index in np.unique(sample.labels)
    }
    reduce = 1 if sum(map(len, rows.values())) <= _FULL_SIZE_TILES else 2
    return {name: [data_uri(sample.pixels[i], reduce) for i in row] for name, row in rows.items()}
