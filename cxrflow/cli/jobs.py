"""The commands that compute and store."""

from typing import Annotated, Any

from typer import Argument, Option

import cxrflow
from cxrflow.cli import summaries
from cxrflow.cli.flags import (
    AUDIT,
    JOB,
    LABELS,
    STORE,
    TRAINING,
    ModelName,
    Out,
    pairs,
    with_flags,
)
from cxrflow.cli.printing import Output

Source = Annotated[str, Argument(help="A folder of images, one file, or an s3:// prefix.")]
Dataset = Annotated[str | None, Option(help="The dataset's name; by default, the folder's.")]


def _training(options: dict[str, Any]) -> dict[str, Any]:
    """The API's form of the flags that arrive as text."""
    from cxrflow.models.recipes.loading import parse_value

    classes = options["classes"]
    return options | {
        "set": {k: parse_value(v) for k, v in pairs("--set", options["set"]).items()} or None,
        "classes": classes[0].split(",") if classes and len(classes) == 1 else classes or None,
    }


@with_flags(STORE, TRAINING, AUDIT, JOB)
def demo(store: str | None, as_json: bool, **options: Any) -> None:
    """Run on drawn chest phantoms with planted findings."""
    result = cxrflow.open(store).demo(**_training(options | {"name": options["name"] or "demo"}))
    Output(store, as_json).show(result, summaries.demo)


@with_flags(STORE, TRAINING, AUDIT, LABELS, JOB)
def run(
    source: Source, dataset: Dataset = None, *, store: str | None, as_json: bool, **options: Any
) -> None:
    """Ingest a folder, then train and test a model on it."""
    result = cxrflow.open(store).run(source, dataset=dataset, **_training(options))
    Output(store, as_json).show(result, summaries.train)


@with_flags(STORE, LABELS, JOB)
def ingest(
    source: Source, dataset: Dataset = None, *, store: str | None, as_json: bool, **options: Any
) -> None:
    """Register images and their labels as a dataset."""
    result = cxrflow.open(store).ingest(source, dataset=dataset, **options)
    Output(store, as_json).show(result, summaries.ingest)


@with_flags(STORE, JOB)
def extract(
    source: Annotated[str | None, Argument(help="A folder of images, or one file.")] = None,
    *,
    backbone: Annotated[
        list[str], Option(help="A timm CNN, or NAME=FILE for local weights. Repeatable.")
    ],
    dataset: Annotated[str | None, Option(help="An ingested dataset, in place of SOURCE.")] = None,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Store frozen features, decoding each image once for all backbones."""
    result = cxrflow.open(store).extract(source, backbone=backbone, dataset=dataset, **options)
    Output(store, as_json).show(result, summaries.extract)


@with_flags(STORE, TRAINING, AUDIT, JOB)
def train(
    dataset: Annotated[str, Option(help="An ingested dataset.")],
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train and test a model on an ingested dataset."""
    result = cxrflow.open(store).train(dataset, **_training(options))
    Output(store, as_json).show(result, summaries.train)


@with_flags(STORE, JOB)
def score(
    source: Source,
    model: Annotated[str, Option(help="NAME, or NAME@N for one version.")],
    out: Out = None,
    *,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Predict the images that a model has not predicted yet."""
    result = cxrflow.open(store).score(source, model=model, out=out, **options)
    Output(store, as_json).show(result, summaries.score)


@with_flags(STORE, AUDIT, JOB)
def evaluate(
    models: Annotated[list[str], Argument(help="One model, or several to compare.")],
    dataset: Annotated[
        str | None, Option(help="Test on what the models never saw of this dataset.")
    ] = None,
    map: Annotated[
        list[str] | None,
        Option(
            metavar="THEIRS=OURS", help="Read a class of the dataset as the model's. Repeatable."
        ),
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="Give the metrics for each value of a column. Repeatable.")
    ] = None,
    same_patients: Annotated[
        bool,
        Option("--same-patients", help="The dataset numbers patients as the training data did."),
    ] = False,
    identify: Annotated[
        bool, Option("--identify", help="Show paths and patient ids in the report.")
    ] = False,
    *,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Test models, with intervals, a shortcut audit and a report."""
    options |= {
        "map": pairs("--map", map),
        "by": by,
        "same_patients": same_patients,
        "identify": identify,
    }
    result = cxrflow.open(store).evaluate(*models, dataset=dataset, **options)
    Output(store, as_json).show(result, summaries.evaluate)


@with_flags(STORE, JOB)
def threshold(
    model: ModelName,
    label: Annotated[
        str | None, Option("--class", help="The class that must not be missed.")
    ] = None,
    sensitivity: Annotated[float | None, Option(help="The target, such as 0.95.")] = None,
    clear: Annotated[bool, Option("--clear", help="Drop the name's target.")] = False,
    *,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Make a model, and its later versions, call one class at a target sensitivity."""
    result = cxrflow.open(store).threshold(
        model, label=label, sensitivity=sensitivity, clear=clear, **options
    )
    Output(store, as_json).show(result, summaries.threshold)
