"""Measure a large store, filled with random rows in place of computed ones.

python benchmarks/capacity.py commits            # one driver's ceiling, and bytes an image
python benchmarks/capacity.py store 1000000      # look-ups and small batches in a large store
python benchmarks/capacity.py train 203000       # peak memory of the default recipe
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from machine import describe_machine

import cxrflow
from cxrflow import locations
from cxrflow.datasets.phantoms import write_phantoms
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION
from cxrflow.store import schemas
from cxrflow.store.arrays import to_column
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec
from cxrflow.workflows import steps

SMALL = {"networks.*.backbone": "resnet18.a1_in1k", "members.svm.features.kind": "pooled"}
RANDOM = np.random.default_rng(0)


def image_ids(numbers: range) -> list[str]:
    return [content_hash(b"%d" % number) for number in numbers]


def random_rows(spec: TableSpec, numbers: range) -> pa.Table:
    count, labels = len(numbers), np.array(numbers) % 3
    known = {
        "image_id": image_ids(numbers),
        "path": [f"/archive/{number // 1000:04}/{number:08}.png" for number in numbers],
        "findings": [["abc"[label]] for label in labels],
        "patient_id": [f"{number // 6}" for number in numbers],
        "label": ["normal"] * count,
    }
    constants = {"dataset": "archive", "precision": "bf16", "width": 1024, "height": 1024}
    constants |= {"decoder": DECODER_VERSION, "preprocessing": PREPROCESSING_VERSION}

    def column(name: str, kind: pa.DataType) -> pa.Array:
        if name in known or name in constants:
            return pa.array(known.get(name) or [constants[name]] * count, kind)
        if pa.types.is_fixed_size_binary(kind):
            return to_column(RANDOM.integers(0, 256, (count, kind.byte_width), np.uint8), kind)
        if pa.types.is_fixed_size_list(kind) or kind == pa.list_(pa.float32()):
            values = RANDOM.random((count, getattr(kind, "list_size", 3)), np.float32)
            values[:, :200] += 0.2 * labels[:, None]  # Something for a head to learn.
            return to_column(values, kind)
        return pa.nulls(count, kind)

    return pa.table({field.name: column(field.name, field.type) for field in spec.schema})


def fill(store: Store, specs: list[TableSpec], count: int, batch: int) -> float:
    """Returns the seconds spent in merging and indexing."""
    spent = 0.0
    for start in range(0, count, batch):
        for spec in specs:
            rows = random_rows(spec, range(start, min(start + batch, count)))
            spent += seconds(lambda: store[spec].insert(rows))  # noqa: B023
    return spent + seconds(lambda: [store[spec].tidy() for spec in specs])


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def seeded(work: Path, overrides: dict) -> tuple[cxrflow.Workspace, list[TableSpec]]:
    """A store with a real model, and the tables that scoring with it fills."""
    write_phantoms(work / "seed", patients=12)
    workspace = cxrflow.open(work / "store", progress=False)
    workspace.run(work / "seed", name="m", set=overrides, audit=False)
    derived = [step.table for step in workspace.model("m").manifest.stored_steps()]
    return workspace, [schemas.FILES, schemas.IMAGES, *derived]


def commits(work: Path, count: int) -> None:
    _, specs = seeded(work, {})
    for title, tables in (("with pixels", [*specs, steps.pixels().table]), ("--no-pixels", specs)):
        store = Store(work / title)
        store.create()
        print(f"{title}: {count / fill(store, tables, count, 1_000):,.0f} images/s committed")
    for spec in [*specs, steps.pixels().table]:
        files = locations.files_under(f"{work}/with pixels/{spec.name}.lance")
        print(f"{spec.name}: {sum(file.size for file in files) / count:,.0f} bytes an image")


def large_store(work: Path, count: int) -> None:
    workspace, specs = seeded(work, SMALL)
    empty = cxrflow.open(shutil.copytree(work / "store", work / "empty"), progress=False)
    fill(workspace.store, specs, count, 20_000)
    workspace.compact(purge=True)
    print(f"{count:,} images take {workspace.store.size() / 1e9:.1f} GB")
    ids = image_ids(range(0, count, count // 1_000))
    for some in (ids[:1], ids):
        took = seconds(lambda: workspace.features("m@1/svm", some), 7)  # noqa: B023
        print(f"features of {len(some):,} ids: {took * 1e3:.0f} ms")
    queries = {
        "one image's prediction": ("from predictions where image_id = ?", ids[:1]),
        "count by label": ("select label, count(*) from predictions group by 1", []),
    }
    for title, query in queries.items():
        print(f"{title}: {seconds(lambda: workspace.query(*query), 5) * 1e3:.0f} ms")  # noqa: B023
    write_phantoms(work / "new", patients=50, seed=1)
    for title, target in (("an empty", empty), ("the large", workspace)):
        started = time.perf_counter()
        done = target.score(work / "new", model="m").computed
        print(
            f"score of {done} new files into {title} store: {time.perf_counter() - started:.1f} s"
        )
    print(f"verify: {seconds(workspace.verify):.1f} s")


def train(work: Path, count: int) -> None:
    workspace, specs = seeded(work, {})
    workspace.store[schemas.DATASETS].insert([{"dataset": "archive", "source": "/archive"}])
    fill(workspace.store, [schemas.ENTRIES, schemas.IMAGES, specs[2]], count, 5_000)
    command = ["train", "--dataset", "archive", "--no-audit", "--engine", "inline"]
    command += ["--test-size", "0.01", "--store", workspace.store.root]
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "cxrflow", *command])
    _, status, usage = os.wait4(child.pid, 0)
    minutes, peak = (time.perf_counter() - started) / 60, usage.ru_maxrss * 1024 / 1e9
    print(f"train on {count:,} rows: status {status}, {minutes:.1f} min, peak {peak:.1f} GB")


if __name__ == "__main__":
    studies = {"commits": commits, "store": large_store, "train": train}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("count", type=int, nargs="?", default=20_000)
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        studies[options.study](Path(scratch), options.count)
