"""Datasets in the store: their names, their files and the copies among them."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.identity import with_headers
from cxrflow.data.images import STATEMENTS, ImageSet, mapped
from cxrflow.data.patients import known_patient
from cxrflow.errors import CxrflowError
from cxrflow.graph.builtin import IMAGES
from cxrflow.hashing import fingerprint
from cxrflow.store import datasets as stored
from cxrflow.store.directory import Store


def default_name(store: Store, source: str) -> str:
    """The source's own name, with a number added if another source has taken it."""
    taken, base = stored.dataset_sources(store), Path(source).name or "root"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if taken.get(name, source) == source)


def claim_name(store: Store, source: str, name: str | None) -> str:
    """Register a dataset. Only a name that the user chose can be shared by several sources."""
    while True:
        dataset = name or default_name(store, source)
        if stored.claim_dataset(store, dataset, source) or name:
            return dataset


def require_dataset(store: Store, dataset: str) -> None:
    store.require()
    if dataset not in (known := stored.dataset_sources(store)):
        listing = f"Use one of {', '.join(sorted(known))}, or add" if known else "Add"
        raise CxrflowError(
            f"There is no dataset {dataset!r}. {listing} one with `cxrflow ingest FOLDER`."
        )


def read_dataset(store: Store, dataset: str | None, where: pc.Expression | None = None) -> ImageSet:
    """A dataset's files, without their tables' other columns."""
    own = pc.field("dataset") == (dataset or "")
    columns = ["path", "image_id", *STATEMENTS, "patient_id", "part"]
    files = ImageSet.of(stored.read_entries(store, own if where is None else own & where, *columns))
    # A stored patient id may not have been known for a placeholder when it was ingested.
    return files.with_columns(patient_id=mapped(files["patient_id"], known_patient))


def identified(store: Store, files: ImageSet) -> ImageSet:
    """The files of one dataset, with the issuers and studies that their headers give."""
    headers = stored.find_headers(store, files["image_id"], "patient_id", "issuer", "study_uid")
    return with_headers(files, *headers.columns)


def decoded(store: Store, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Which of ``ids`` this store has decoded, as it may not have an imported model's images."""
    return np.asarray(stored.find_headers(store, ids, "width")["width"].is_valid())


def copies_among(store: Store, ids: pa.Array) -> pa.Table:
    """Pairs of image_id and copy_id that are one picture, among decoded images."""
    from cxrflow.data.copies import find_copies

    first, second = find_copies(IMAGES.rows(store, ids).load()).T
    return pa.table({"image_id": ids.take(first), "copy_id": ids.take(second)})


def dataset_copies(store: Store, dataset: str, files: ImageSet) -> pa.Table:
    key = fingerprint(files.ids.to_pylist())
    return stored.cached_copies(store, dataset, key, lambda: copies_among(store, files.ids))
