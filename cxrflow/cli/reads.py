"""The commands that only read the store."""

from typing import Annotated, Any

from typer import Argument, Option

import cxrflow
from cxrflow.cli import listings
from cxrflow.cli.flags import (
    DEVICE,
    STORE,
    Image,
    ModelName,
    Out,
    with_flags,
)
from cxrflow.cli.printing import Output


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


@with_flags(STORE)
def show(
    image: Image,
    store: str | None,
    as_json: bool,
) -> None:
    """Print all that is stored on one image."""
    Output(store, as_json).show(cxrflow.open(store).show(image), listings.image)


@with_flags(STORE)
def ablate(
    model: ModelName,
    store: str | None,
    as_json: bool,
) -> None:
    """Measure what each member, network and scale adds to a model."""
    Output(store, as_json).show(cxrflow.open(store).ablate(model), listings.ablations)


@with_flags(STORE)
def status(store: str | None, as_json: bool) -> None:
    """List the store's datasets, features, models and latest runs."""
    Output(store, as_json).show(cxrflow.open(store).status(), listings.status)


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


@with_flags(STORE, DEVICE)
def explain(
    image: Image,
    model: Annotated[str, Option(help="NAME, or NAME@N for one version.")],
    label: Annotated[str | None, Option("--class", help="By default, the predicted class.")] = None,
    out: Annotated[str, Option(help="The PNG to write.")] = "explanation.png",
    *,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Draw why a model scored an image as it did."""
    result = cxrflow.open(store).explain(image, model=model, label=label, out=out, **options)
    Output(store, as_json).show(result, listings.explanation)


@with_flags(STORE, DEVICE)
def similar(
    image: Image,
    features: Annotated[str | None, Option(help="The feature set to search.")] = None,
    k: Annotated[int, Option("-k", help="How many images.")] = 10,
    where: Annotated[
        str | None, Option(help="A SQL condition on the labels and images views.")
    ] = None,
    *,
    store: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """List the stored images that are most like one image."""
    result = cxrflow.open(store).similar(image, features=features, k=k, where=where, **options)
    Output(store, as_json).show(result, listings.neighbours)
