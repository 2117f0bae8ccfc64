"""What a store's size adds to the least that each job could cost."""

import json
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import cxrflow
from benchmarks.bench import Bench, Comparison, Report, duration, equal
from benchmarks.filling import SMALL, fill, image_ids, scoring_tables, with_a_model
from benchmarks.inputs import distinct_png, originals
from benchmarks.timing import command, medians, python
from cxrflow.hashing import content_hash
from cxrflow.store import schemas

_WALK = """
import os, sys
import lance
walk = os.walk(sys.argv[1])
print(len([os.stat(f"{top}/{name}").st_size for top, _, names in walk for name in names]))
"""


def rescoring(bench: Bench) -> Report:
    count = bench.scaled(100_000)

    def make(folder: Path) -> None:
        workspace, ids = with_a_model(folder, SMALL), []
        png = min(path.read_bytes() for path in (folder / "seed").rglob("*.png"))
        for number in range(count):
            path = folder / "images" / f"{number // 1000:03}" / f"{number:06}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data := distinct_png(png, number))
            ids.append(content_hash(data))
        fill(workspace.store, scoring_tables(workspace), ids, 20_000)
        workspace.score(folder / "images", model="m")

    folder = bench.kept(f"scored-{count}", make)
    score = partial(_score, folder / "images", folder / "store")
    walk = partial(python, "-c", _WALK, folder / "images")
    yield Comparison(
        f"score of {count:,} files with nothing new",
        "a walk with stat, and importing lance",
        *medians(7, score, walk),
        equal("counts", score()["cached"], int(walk().output)),
        floor=True,
    )


def large_store(bench: Bench) -> Report:
    ids = image_ids(bench.scaled(1_000_000))

    def make(folder: Path) -> None:
        workspace = with_a_model(folder, SMALL)
        shutil.copytree(folder / "store", folder / "empty")
        fill(workspace.store, [schemas.FILES, *scoring_tables(workspace)], ids, 100_000)
        workspace.compact(purge=True)

    folder = bench.kept(f"store-{len(ids)}", make)
    yield from _lookups(cxrflow.open(folder / "store"), ids)

    stores = [shutil.copytree(folder / name, bench.scratch / name) for name in ("store", "empty")]
    sources, rounds = originals(bench), 3
    for number in range(100 * rounds):
        path = bench.scratch / f"new-{number // 100}" / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(distinct_png(sources[number % len(sources)].read_bytes(), number))
    labels: dict[Path, list[dict]] = {store: [] for store in stores}

    def score(store: Path) -> None:
        labels[store].append(_score(bench.scratch / f"new-{len(labels[store])}", store)["labels"])

    os.sync()
    yield Comparison(
        f"score of 100 new files into {len(ids):,}",
        "into an empty store",
        *medians(rounds, *(partial(score, store) for store in stores)),
        equal("label counts", *labels.values()),
        floor=True,
    )


def _lookups(workspace: cxrflow.Workspace, ids: list[str]) -> Report:
    """The bare call is on a table that is already open, so unlike ours it sees no later commit."""
    _, vectors, _, predictions = (
        lance.dataset(f"{workspace.store.root}/{spec.name}.lance")
        for spec in scoring_tables(workspace)
    )

    def compare(work: str, ours: Callable[[], object], bare: Callable[[], object]) -> Comparison:
        agreement = equal("values", ours(), bare())
        return Comparison(work, "bare Lance", *medians(51, ours, bare), agreement, floor=True)

    def bare_features(some: list[str]) -> np.ndarray:
        rows = vectors.to_table(["image_id", "vector"], filter=f"image_id in ({_listed(some)})")
        rows = rows.take(pc.index_in(pa.array(some), rows["image_id"]))
        return rows["vector"].combine_chunks().flatten().to_numpy().reshape(len(some), -1)

    def query(where: str) -> pa.ChunkedArray:
        rows = workspace.query(f"select image_id, label, confidence from predictions where {where}")
        return rows["image_id"].sort()

    def bare_query(where: str) -> pa.ChunkedArray:
        rows = predictions.to_table(["image_id", "label", "confidence"], filter=where)
        return rows["image_id"].sort()

    thousand = ids[:: max(1, len(ids) // 1_000)]
    for some in (thousand[-1:], thousand):
        ours = partial(workspace.features, "m@1/svm", some)
        yield compare(f"features of {len(some):,} ids", ours, partial(bare_features, some))
    filters = {
        "one id": f"image_id = {_listed(thousand[-1:])}",
        f"{len(thousand):,} ids": f"image_id in ({_listed(thousand)})",
        "label and confidence": "label = 'effusion' and confidence > 0.99",
    }
    for title, where in filters.items():
        yield compare(f"query by {title}", partial(query, where), partial(bare_query, where))
    others = {
        "every column of one id, with its part": f"from predictions where {filters['one id']}",
        "a count by label": "select label, count(*) from predictions group by 1",
    }
    for title, sql in others.items():
        yield f"query for {title}: {duration(*medians(11, partial(workspace.query, sql)))}"


def _listed(ids: list[str]) -> str:
    return ", ".join(f"'{image_id}'" for image_id in ids)


def _score(source: Path, store: Path) -> dict:
    return json.loads(command("score", source, "--model", "m", "--store", store, "--json").output)
