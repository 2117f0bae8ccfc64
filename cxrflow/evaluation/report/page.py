"""The report: one HTML file that runs no script and loads nothing, not even its images."""

import base64
import io
from functools import cache

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from cxrflow.evaluation.report import figures, wording
from cxrflow.evaluation.report.content import Content, ImageSample

_ROW = 8
# Up to this many tiles keep all their pixels; more are halved to keep the file small.
_FULL_SIZE_TILES = 32


def render(content: Content) -> str:
    """The whole page. All text is escaped, and the groups in `outcomes` are never shown."""
    classes, page = list(content.outcomes.classes), _templates().get_template("page.html")
    return page.render(
        report=content,
        metrics=content.metrics,
        classes=classes,
        pooled=len(set(content.outcomes.fits.tolist())) > 1,
        class_curves=figures.class_curves(content.outcomes),
        reliability=figures.reliability(content.outcomes),
        training=figures.training(content.curves),
        feature_map=figures.feature_map(content.sample, classes),
        intensities=figures.intensities(content.sample, classes),
        contact_sheet=_contact_sheet(content.sample, classes),
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("cxrflow.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(words=wording, data_uri=_data_uri)
    return templates


def _data_uri(pixels: np.ndarray, reduce: int = 1) -> str:
    """A JPEG of uint8 (h, w) or (h, w, 3), with each side divided by `reduce`."""
    file = io.BytesIO()
    Image.fromarray(pixels).reduce(reduce).save(file, "JPEG", quality=80, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _contact_sheet(sample: ImageSample, classes: list[str]) -> dict[str, list[str]]:
    """The first few images of each class in the sample."""
    rows = {
        classes[index]: np.flatnonzero(sample.labels == index)[:_ROW]
        for index in np.unique(sample.labels)
    }
    reduce = 1 if sum(map(len, rows.values())) <= _FULL_SIZE_TILES else 2
    return {name: [_data_uri(sample.pixels[i], reduce) for i in row] for name, row in rows.items()}
