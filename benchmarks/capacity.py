"""One driver's ceiling, the bytes that an image takes, and the memory of a large training."""

import numpy as np
import pyarrow as pa

from benchmarks.bench import Bench, Report
from benchmarks.filling import fill, image_ids, scoring_tables, with_a_model
from benchmarks.timing import time_and_peak
from cxrflow import locations
from cxrflow.graph import builtin
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching


def commits(bench: Bench) -> Report:
    ids = image_ids(bench.scaled(20_000))
    specs = [
        schemas.FILES,
        *scoring_tables(with_a_model(bench.scratch, {})),
        builtin.pixels().table,
    ]
    for title, tables in (("with pixels", specs), ("--no-pixels", specs[:-1])):
        store = Store(bench.scratch / title)
        store.create()
        yield f"{title}: {len(ids) / fill(store, tables, ids, 1_000):,.0f} images/s committed"
    for spec in specs:
        files = locations.files_under(f"{bench.scratch}/with pixels/{spec.name}.lance")
        yield f"{spec.name}: {sum(file.size for file in files) / len(ids):,.0f} bytes an image"


def training(bench: Bench, findings: int = 0) -> Report:
    """With `findings`, each image has any of that many, and some are uncertain."""
    ids, workspace = image_ids(bench.scaled(203_000)), with_a_model(bench.scratch, {})
    workspace.store[schemas.DATASETS].insert([{"dataset": "archive", "source": "/archive"}])
    fill(workspace.store, [schemas.ENTRIES, *scoring_tables(workspace)[:2]], ids, 5_000)
    if findings:
        rows = workspace.store[schemas.ENTRIES].read(matching(dataset="archive"))
        names = np.array([f"finding {number}" for number in range(findings)])
        values = np.random.default_rng(0).choice(3, (len(rows), findings), p=[0.1, 0.85, 0.05])
        for value, column in enumerate(["findings", "negative", "uncertain"]):
            stated = pa.array([names[row].tolist() for row in values == value])
            rows = rows.set_column(rows.column_names.index(column), column, stated)
        workspace.store[schemas.ENTRIES].upsert(rows)
    options = ["--no-audit", "--engine", "inline", "--test-size", 0.01]
    options += ["--store", workspace.store.root]
    seconds, peak = time_and_peak("train", "--dataset", "archive", *options)
    yield f"{len(ids):,} rows: {seconds / 60:.1f} min, peak {peak:.1f} GB"


def multilabel_training(bench: Bench) -> Report:
    return training(bench, findings=14)
