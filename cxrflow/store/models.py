"""Model names and versions."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.store.directory import Store
from cxrflow.store.evaluations import drop_evaluations
from cxrflow.store.runs import now
from cxrflow.store.schemas import MODEL_NAMES, MODELS, REMOVED_MODELS
from cxrflow.store.tables.table import matching
from cxrflow.store.weights import drop_trainings


def check_model_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
        raise CxrflowError(
            f"{name!r} cannot name a model. Give --name up to 100 letters, digits, spaces and "
            "_ . + -, starting with a letter or digit; the @version is added for you."
        )


def rows(store: Store) -> list[dict[str, Any]]:
    return store.rows(MODELS)


def names(store: Store) -> dict[str, str]:
    """The version that each name means."""
    return dict(sorted((row["name"], row["model"]) for row in store.rows(MODEL_NAMES)))


def find_row(store: Store, reference: str) -> dict[str, Any]:
    """The row of ``NAME@N``, or of the version that ``NAME`` means."""
    store.require()
    known = {row["model"]: row for row in rows(store)}
    if row := known.get(names(store).get(reference, reference)):
        return row
    if not known:
        raise CxrflowError(
            f"There is no model {reference!r}: this store has none yet. "
            "Train one with `cxrflow run FOLDER --name NAME`."
        )
    nearest = difflib.get_close_matches(reference, known, n=5, cutoff=0)
    raise CxrflowError(
        f"There is no model {reference!r}. Use one of {', '.join(nearest)}; "
        "`cxrflow status` lists them all."
    )


def in_saved_fit(split: str) -> pc.Expression:
    """A filter on ``splits`` for the fit that became the model."""
    return matching(split=split, repeat=0, fold=0)


def parts_among(fit: pa.Table, ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each image's part in the rows of a fit, or ``new``."""
    return fit["part"].take(pc.index_in(ids, fit["image_id"].combine_chunks())).fill_null("new")


def publish_row(
    store: Store, name: str, row: Mapping[str, Any], move_name: bool = True
) -> dict[str, Any]:
    """Give ``row`` the next version of ``name``, unless that name already has the same model."""
    models = store[MODELS]
    while True:
        versions = models.read(matching(name=name))
        same = versions.filter(matching(training_key=row["training_key"])).to_pylist()
        if same:
            if move_name:
                store[MODEL_NAMES].upsert([{"name": name, "model": same[0]["model"]}])
            return same[0]
        removed = store[REMOVED_MODELS].read(matching(name=name))
        version = max([0, *versions["version"].to_pylist(), *removed["version"].to_pylist()]) + 1
        identity = {"model": f"{name}@{version}", "name": name, "version": version}
        models.insert([{**row, **identity, "created": now()}])


def remove_row(store: Store, model: str, successor: str | None) -> None:
    """Delete a version with its reports, and keep its number from being used again."""
    if (row := store[MODELS].row(model=model)) is None:
        return
    store[REMOVED_MODELS].insert([row])
    drop_evaluations(store, lambda evaluation: evaluation["model"] == model)
    drop_trainings(store, [training["training"] for training in row["trainings"]], without=model)
    if successor is not None and names(store).get(row["name"]) == model:
        store[MODEL_NAMES].upsert([{"name": row["name"], "model": successor}])
    for spec in (MODEL_NAMES, MODELS):
        store[spec].delete(matching(model=model))
