"""The commands."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import cxrflow
from cxrflow.cli import listings, summaries
from cxrflow.cli.flags import JOB, LABELS, STORE, TRAINING, with_flags
from cxrflow.cli.printing import Output

app = Typer(
    help="Turn chest X-rays into stored features, models and predictions that you can query.",
    epilog="Start with `cxrflow demo`, which needs no data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, Argument(help="A folder of images, or one file.")]
Dataset = Annotated[str | None, Option(help="The dataset's name; by default, the folder's.")]
Out = Annotated[Path | None, Option(help="Write the rows to a .csv or .parquet file.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("cxrflow"))
        raise SystemExit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _training(options: dict[str, Any]) -> dict[str, Any]:
    """The API's form of the flags that arrive as text."""
    from cxrflow.recipes.loading import parse_override

    classes = options["classes"]
    return options | {
        "set": dict(parse_override(text) for text in options["set"] or ()) or None,
        "classes": classes[0].split(",") if classes and len(classes) == 1 else classes or None,
    }


@app.command()
@with_flags(STORE, TRAINING, JOB)
def demo(store: str | None, as_json: bool, **options: Any) -> None:
    """Run on drawn chest phantoms with planted findings."""
    result = cxrflow.open(store).demo(**_training(options | {"name": options["name"] or "demo"}))
    Output(store, as_json).show(result, summaries.demo)


@app.command()
@with_flags(STORE, TRAINING, LABELS, JOB)
def run(
    source: Source, dataset: Dataset = None, *, store: str | None, as_json: bool, **options: Any
) -> None:
    """Ingest a folder, then train and test a model on it."""
    result = cxrflow.open(store).run(source, dataset=dataset, **_training(options))
    Output(store, as_json).show(result, summaries.train)


@app.command()
@with_flags(STORE, LABELS, JOB)
def ingest(
    source: Source, dataset: Dataset = None, *, store: str | None, as_json: bool, **options: Any
) -> None:
    """Register images and their labels as a dataset."""
    result = cxrflow.open(store).ingest(source, dataset=dataset, **options)
    Output(store, as_json).show(result, summaries.ingest)


@app.command()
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


@app.command()
@with_flags(STORE, TRAINING, JOB)
def train(
    dataset: Annotated[str, Option(help="An ingested dataset.")],
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train and test a model on an ingested dataset."""
    result = cxrflow.open(store).train(dataset, **_training(options))
    Output(store, as_json).show(result, summaries.train)


@app.command()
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


@app.command()
@with_flags(STORE)
def query(
    sql: Annotated[str, Argument(help="One SELECT; `show tables` lists the views.")],
    out: Out = None,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """Run read-only SQL over files, labels, features, predictions and more."""
    rows, output = cxrflow.open(store).query(sql, out=out), Output(store, as_json)
    if out is None or as_json:
        output.show(rows, listings.rows)
    else:
        output.line(f"Wrote {len(rows):,} rows to {out}.")


@app.command()
@with_flags(STORE)
def show(
    image: Annotated[str, Argument(help="An image's path, its id, or the start of its id.")],
    store: str | None,
    as_json: bool,
) -> None:
    """Print all that is stored on one image."""
    Output(store, as_json).show(cxrflow.open(store).show(image), listings.image)


@app.command()
@with_flags(STORE)
def ablate(
    model: Annotated[str, Argument(help="NAME, or NAME@N for one version.")],
    store: str | None,
    as_json: bool,
) -> None:
    """Measure what each member, network and scale adds to a model."""
    Output(store, as_json).show(cxrflow.open(store).ablate(model), listings.ablations)


@app.command()
@with_flags(STORE)
def status(store: str | None, as_json: bool) -> None:
    """List the store's datasets, features, models and latest runs."""
    Output(store, as_json).show(cxrflow.open(store).status(), listings.status)


@app.command()
@with_flags(STORE)
def recipes(
    name: Annotated[
        str | None, Argument(help="Print this recipe's TOML, to start your own.")
    ] = None,
    *,
    store: str | None,
    as_json: bool,
) -> None:
    """List the built-in recipes."""
    found = cxrflow.open(store).recipes(name)
    Output(store, as_json).show(found, listings.recipes if name is None else listings.recipe_text)
