"""Large stores, with random rows in place of computed ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

import cxrflow
from benchmarks.timing import timed
from cxrflow.data.phantoms import write_phantoms
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import to_column
from cxrflow.store.tables.spec import TableSpec

SMALL = {"networks.*.backbone": "resnet18.a1_in1k", "members.svm.features.kind": "pooled"}
"""Overrides that give the default recipe 512 features."""


def with_a_model(folder: Path, overrides: Mapping[str, object]) -> cxrflow.Workspace:
    """A store in `folder` with a real model, `m`."""
    write_phantoms(folder / "seed", patients=12)
    workspace = cxrflow.open(folder / "store", progress=False)
    workspace.run(folder / "seed", name="m", set=overrides, audit=False)
    return workspace


def scoring_tables(workspace: cxrflow.Workspace) -> list[TableSpec]:
    """Metadata, features, scores and predictions: what scoring with `m` fills for each image."""
    return [schemas.IMAGES, *(step.table for step in workspace.model("m").manifest.stored_steps())]


def image_ids(count: int) -> list[str]:
    return [content_hash(b"%d" % number) for number in range(count)]


def fill(store: Store, specs: Sequence[TableSpec], ids: Sequence[str], batch: int) -> float:
    """Returns the seconds spent in merging and indexing."""
    spent = 0.0
    for start in range(0, len(ids), batch):
        for spec in specs:
            rows = _random_rows(spec, ids[start : start + batch], start)
            spent += timed(lambda: store[spec].insert(rows))[0]  # noqa: B023
    return spent + timed(lambda: [store[spec].tidy() for spec in specs])[0]


def _random_rows(spec: TableSpec, ids: Sequence[str], start: int) -> pa.Table:
    count, numbers = len(ids), range(start, start + len(ids))
    rng, labels = np.random.default_rng(start), np.array(numbers) % 3
    known = {
        "image_id": lambda: ids,
        "path": lambda: [f"/archive/{number // 1000:04}/{number:08}.png" for number in numbers],
        "findings": lambda: [["abc"[label]] for label in labels],
        "patient_id": lambda: [f"{number // 6}" for number in numbers],
        "label": lambda: np.array(["effusion", "normal", "opacity"])[labels],
        "confidence": lambda: rng.random(count, np.float32),
    }
    constants = {"dataset": "archive", "precision": "bf16", "width": 1024, "height": 1024}
    constants |= {"decoder": DECODER_VERSION, "preprocessing": PREPROCESSING_VERSION}

    def column(name: str, kind: pa.DataType) -> pa.Array:
        if name in known:
            return pa.array(known[name](), kind)
        if name in constants:
            return pa.array([constants[name]] * count, kind)
        if pa.types.is_fixed_size_binary(kind):
            return to_column(rng.integers(0, 256, (count, kind.byte_width), np.uint8), kind)
        if pa.types.is_fixed_size_list(kind) or kind == pa.list_(pa.float32()):
            values = rng.random((count, getattr(kind, "list_size", 3)), np.float32)
            values[:, :200] += 0.2 * labels[:, None]  # Something for a head to learn.
            return to_column(values, kind)
        return pa.nulls(count, kind)

    return pa.table({field.name: column(field.name, field.type) for field in spec.schema})
