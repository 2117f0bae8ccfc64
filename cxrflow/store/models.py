"""Model names and versions."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.hashing import fingerprint
from cxrflow.store.directory import Store
from cxrflow.store.runs import now
from cxrflow.store.schemas import MODEL_NAMES, MODELS, REMOVED_MODELS
from cxrflow.store.tables.table import matching


def check_model_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name):
        raise CxrflowError(
            f"{name!r} cannot name a model. Give --name up to 100 letters, digits, spaces and "
            "_ . + -, starting with a letter or digit; the @version is added for you."
        )


def current_model(store: Store, name: str) -> dict[str, Any] | None:
    """The row of the version that a name means."""
    pointer = store[MODEL_NAMES].row(name=name)
    return pointer and store[MODELS].row(model=pointer["model"])


def find_model(store: Store, reference: str) -> dict[str, Any]:
    """The row of ``NAME@N``, or of the version that ``NAME`` means."""
    store.require()
    row = current_model(store, reference) or store[MODELS].row(model=reference)
    if row is not None:
        return row
    known = store[MODELS].read(columns=["model"])["model"].to_pylist()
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


def derived_key(training_key: str, target: object) -> str:
    """The key of a version that has this training and another target for its operating point."""
    return f"{training_key.partition('/')[0]}/{fingerprint(target)}"


def find_training(store: Store, training_key: str) -> dict[str, Any] | None:
    """The row of a model with this training, whatever its name and operating point."""
    keys = store[MODELS].read(columns=["training_key"])["training_key"].to_pylist()
    found = min((key for key in keys if key.partition("/")[0] == training_key), default=None)
    return None if found is None else store[MODELS].row(training_key=found)


def publish_model(
    store: Store, name: str, row: Mapping[str, Any], *, move_name: bool = True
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
