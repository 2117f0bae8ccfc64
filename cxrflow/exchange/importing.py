"""Adding vectors that were made elsewhere to a feature set, all or none.

A stored vector never changes, so nothing that derives from one can be stale.
"""

import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.datasets import decoded
from cxrflow.data.images import look_up, positions
from cxrflow.exchange.vectors import Vectors, read_vectors
from cxrflow.graph.job import Job
from cxrflow.graph.user.outputs import Outputs
from cxrflow.graph.user.records import StepRecord, named_record
from cxrflow.hashing import fingerprint
from cxrflow.store import catalogue
from cxrflow.store.datasets import read_files
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn, to_column

_ROUNDING = 1e-2
"""Of a vector's norm. Two passes over one image differ by less, even in half precision."""


@dataclass(frozen=True)
class Imported:
    name: str
    table_name: str
    length: int
    imported: int
    """Images that the feature set did not have."""
    cached: int
    """Images that it had, with these vectors."""


def import_features(job: Job, name: str, given: Any, column: str | None) -> Imported:
    store = job.store
    catalogue.check_free(store, name, imported=True)
    known = named_record(store, name)
    vectors = read_vectors(given, column, known.outputs.columns[0].shape[0] if known else None)
    ids, values = _image_ids(store, vectors), vectors.values
    first = positions(ids, ids)
    repeats = first != np.arange(len(ids))
    if (wrong := _differing(repeats, values, values[first[repeats]])).any():
        fault = f"is of the same image as row {first[wrong.argmax()]}, but has another vector"
        raise vectors.refusal(wrong, fault, "Keep one of them")

    vector = ArrayColumn("vector", values.shape[1:])
    key = fingerprint(uuid.uuid4().hex)  # No later set of this name may take over what it led to.
    record = known or StepRecord(name=name, key=key, outputs=Outputs((vector,), bare=True))
    step = record.vectors()
    table = store[step.table]
    stored = np.asarray(table.find(ids, ["image_id"])[0].is_valid())
    if (wrong := _differing(stored, values, step.rows(store, ids.filter(stored)).load())).any():
        fix = f"Use another name, or first run `cxrflow remove --features {name}`"
        raise vectors.refusal(wrong, f"differs from the vector that {name} has for it", fix)

    new = ~stored & ~repeats
    kind = step.table.schema.field("vector").type
    table.insert(pa.table({"image_id": ids.filter(new), "vector": to_column(values[new], kind)}))
    if not catalogue.claim_step_name(store, record.row()):
        return import_features(job, name, given, column)
    table.tidy()
    counts = {"imported": int(new.sum()), "cached": int((stored & ~repeats).sum())}
    job.outcome.update(feature_sets=[name], **counts)
    return Imported(name, step.name, values.shape[1], **counts)


def _differing(rows: np.ndarray, values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Of the masked rows, those that differ from ``others``, which has a vector for each."""
    wrong, distance = rows.copy(), np.linalg.norm(values[rows] - others, axis=1)
    wrong[rows] = distance > _ROUNDING * np.linalg.norm(others, axis=1)
    return wrong


def _image_ids(store: Store, vectors: Vectors) -> pa.ChunkedArray:
    ids = pc.utf8_lower(vectors.names) if vectors.key == "image_id" else _by_path(store, vectors)
    if (unknown := ~decoded(store, ids)).any():
        fix = "Run `cxrflow ingest` on its folder first, or leave it out"
        raise vectors.refusal(unknown, "is an unknown image, or one that was refused", fix)
    return ids


def _by_path(store: Store, vectors: Vectors) -> pa.ChunkedArray:
    """A path counts as it stands, from the working folder, or as the end of one stored path."""
    files = read_files(store, pc.field("image_id").is_valid())
    ids = look_up(files, "path", vectors.names)["image_id"]
    if not ids.null_count:
        return ids
    by_name: dict[str, dict[str, str]] = defaultdict(dict)
    for path, image in zip(files["path"].to_pylist(), files["image_id"].to_pylist(), strict=True):
        by_name[path.rpartition("/")[2]][path] = image

    def images(path: str) -> set[str]:
        tail = PurePosixPath(path.replace("\\", "/"))
        named = by_name.get(tail.name, {})
        places = [path] if locations.is_remote(path) else [_whole(path), _whole(path, links=False)]
        return {named[place] for place in places if place in named} or {
            image for place, image in named.items() if place.endswith(f"/{tail}")
        }

    found = [images(path or "") for path in vectors.names.to_pylist()]
    if (several := np.array([len(images) > 1 for images in found])).any():
        raise vectors.refusal(several, "names several images", "Give more of its path, or its id")
    return pa.chunked_array([[next(iter(images), None) for images in found]], pa.string())


def _whole(path: str, links: bool = True) -> str:
    place = Path(path).absolute()
    return str(place if links else place.parent.resolve() / place.name)
