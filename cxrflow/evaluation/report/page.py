"""The report: one HTML file that runs no script and loads nothing, not even its images."""

import base64
import io
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from cxrflow.evaluation.emphasis import emphasis
from cxrflow.evaluation.report import figures, findings, wording
from cxrflow.evaluation.report.content import Content, ImageSample

_ROW = 8
# Up to this many tiles keep all their pixels; more are halved to keep the file small.
_FULL_SIZE_TILES = 32


def render(content: Content) -> str:
    """The whole page. All text is escaped, and the groups in `outcomes` are never shown."""
    outcomes, sample, classes = content.outcomes, content.sample, list(content.outcomes.classes)
    drawn, pictured = findings.drawn(outcomes), classes
    own: dict[str, Any] = {}
    if exclusive := outcomes.task.exclusive:
        own["reliability"] = figures.reliability(outcomes)
    else:
        own["counts"] = counts = findings.counts(outcomes)
        own["forests"] = findings.forests(content.metrics, counts)
        own["reliabilities"] = findings.reliabilities(outcomes, drawn)
        pictured = [*(classes[at] for at in drawn), wording.NO_FINDING]
        sample = replace(sample, members=sample.members[:, [*drawn, -1]])
    positive, called, known = outcomes.masks()
    page = _templates().get_template("page.html")
    return page.render(
        own,
        report=content,
        metrics=content.metrics,
        classes=classes,
        exclusive=exclusive,
        leading=emphasis(content.metrics),
        drawn=len(drawn),
        wrong=int(((positive != called) & known).any(axis=1).sum()),
        pooled=len(set(outcomes.fits.tolist())) > 1,
        class_curves=figures.class_curves(outcomes),
        training=figures.training(content.curves),
        feature_map=figures.feature_map(sample, pictured),
        intensities=figures.intensities(sample, pictured),
        contact_sheet=_contact_sheet(sample, pictured),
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
    """A few images of each class in the sample, by preference those with the fewest findings."""
    order = np.argsort(sample.members.sum(axis=1), kind="stable")
    rows = {
        classes[index]: order[sample.members[order, index]][:_ROW]
        for index in figures.sampled_classes(sample)
    }
    reduce = 1 if sum(map(len, rows.values())) <= _FULL_SIZE_TILES else 2
    return {name: [_data_uri(sample.pixels[i], reduce) for i in row] for name, row in rows.items()}
