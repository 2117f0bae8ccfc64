"""One driver's ceiling, the bytes that an image takes, and the memory of a large training."""

from benchmarks.bench import Bench, Report
from benchmarks.filling import fill, image_ids, scoring_tables, with_a_model
from benchmarks.timing import time_and_peak
from cxrflow import locations
from cxrflow.graph import builtin
from cxrflow.store import schemas
from cxrflow.store.directory import Store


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


def training(bench: Bench) -> Report:
    ids, workspace = image_ids(bench.scaled(203_000)), with_a_model(bench.scratch, {})
    workspace.store[schemas.DATASETS].insert([{"dataset": "archive", "source": "/archive"}])
    fill(workspace.store, [schemas.ENTRIES, *scoring_tables(workspace)[:2]], ids, 5_000)
    options = ["--no-audit", "--engine", "inline", "--test-size", 0.01]
    options += ["--store", workspace.store.root]
    seconds, peak = time_and_peak("train", "--dataset", "archive", *options)
    yield f"{len(ids):,} rows: {seconds / 60:.1f} min, peak {peak:.1f} GB"
