"""The report: one HTML file that runs no script and loads nothing."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from cxrflow.evaluation.report import figures, pictures, wording
from cxrflow.evaluation.report.content import Content


def render(content: Content) -> str:
    """The whole page. All text is escaped, and the groups in `outcomes` are never shown."""
    classes = list(content.outcomes.classes)
    return (
        _templates()
        .get_template("page.html")
        .render(
            report=content,
            metrics=content.metrics,
            classes=classes,
            pooled=len(set(content.outcomes.fits.tolist())) > 1,
            class_curves=figures.class_curves(content.outcomes),
            reliability=figures.reliability(content.outcomes),
            training=figures.training(content.curves),
            feature_map=figures.feature_map(content.sample, classes),
            intensities=figures.intensities(content.sample, classes),
            contact_sheet=pictures.contact_sheet(content.sample, classes),
        )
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
    templates.globals.update(words=wording, data_uri=pictures.data_uri)
    return templates
