"""Erasing the paths, table rows and run records whose text names an erased file or patient."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.erasure.owners import PatientInPath, Traces
from cxrflow.store.tables.table import matching

_ERASED = "(erased)"


def erase_mentions(store: Store, traces: Traces, named: PatientInPath) -> None:
    """A word that a remaining file's path also has, such as ``view1_frontal``, names nobody."""
    images, patients, datasets = traces.images, traces.patients, traces.datasets
    # A path may hold someone else's image by now.
    holds = store[schemas.FILES].find(traces.paths, ["image_id"])["image_id"].to_pylist()
    paths = [p for p, image in zip(traces.paths, holds, strict=True) if image in (None, *images)]
    files = store[schemas.FILES].read(~pc.field("path").isin(pa.array(paths, pa.string())))
    readable = files.filter(files["image_id"].is_valid())["path"]
    folders = _own_folders(paths, files["path"])
    ids = _unshared(patients, readable)
    in_own_place = _any_of([*paths, *folders, *ids])

    def is_theirs(path: str) -> bool:
        return in_own_place(path) or named(path) in patients

    refused = files.filter(files["image_id"].is_null())["path"].to_pylist()
    store[schemas.FILES].delete_among("path", [*paths, *filter(is_theirs, refused)])
    store[schemas.UNLISTED].delete_among("path", paths, within=matching(image_id=""))
    for row in store.rows(schemas.SOURCES):
        here = matching(dataset=row["dataset"], source=row["source"])
        names = store[schemas.UNMATCHED].read(here)["name"].to_pylist()
        # A table's row gives a path below its source, and a patient's id holds in one dataset.
        theirs = is_theirs if row["dataset"] in datasets else _any_of([*paths, *folders])
        below = [name for name in names if theirs(_below(row["source"], name))]
        store[schemas.UNMATCHED].delete_among("name", below, within=here)

    stems = _unshared({PurePosixPath(path).stem for path in paths}, files["path"])
    words = _any_of([*images, *stems, *patients])
    runs = store[schemas.RUNS].read().to_pylist()
    blanked = [run | _blanked(run, lambda text: words(text) or is_theirs(text)) for run in runs]
    store[schemas.RUNS].upsert([new for new, old in zip(blanked, runs, strict=True) if new != old])
    _drop_emptied_sources(store, traces)


def _drop_emptied_sources(store: Store, traces: Traces) -> None:
    """A source of only these images may be named after their patient."""
    others = ~pc.field("image_id").isin(traces.images)
    kept = store[schemas.ENTRIES].read(others, ["dataset", "path"])
    for dataset in traces.datasets:
        paths, left = kept.filter(matching(dataset=dataset))["path"], []
        for source in store[schemas.SOURCES].read(matching(dataset=dataset))["source"].to_pylist():
            if pc.any(pc.starts_with(paths, source)).as_py():
                left.append(source)
            else:
                for spec in (schemas.UNMATCHED, schemas.SOURCES):
                    store[spec].delete(matching(dataset=dataset, source=source))
        row = store[schemas.DATASETS].row(dataset=dataset)
        if row is not None and left and row["source"] not in left:
            store[schemas.DATASETS].upsert([row | {"source": left[0]}])
        elif not left:
            store[schemas.DATASETS].delete(matching(dataset=dataset))


def _below(source: str, name: str) -> str:
    return name if name.startswith(source) else f"{source}/{name}".replace("\\", "/")


def _own_folders(paths: Iterable[str], others: pa.ChunkedArray) -> set[str]:
    """The folders that hold erased files and no other."""
    folders = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        while folder.count("/") > 1 and not pc.any(pc.starts_with(others, f"{folder}/")).as_py():
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    return folders


def _unshared(words: Iterable[str], paths: pa.ChunkedArray) -> list[str]:
    def shared(word: str) -> bool:
        return any(map(_any_of([word]), paths.filter(pc.match_substring(paths, word)).to_pylist()))

    return [word for word in words if not shared(word)]


def _any_of(words: Collection[str]) -> Callable[[str], bool]:
    """A test for text that holds one of these, whole: a path is not the start of a longer name."""
    ends = (rf"{re.escape(w)}(?![\w.-]*\w)" if "/" in w else re.escape(w) for w in sorted(words))
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(ends)})(?![^\W_])")
    return lambda text: bool(words and pattern.search(text))


def _blanked(run: dict[str, Any], mentions: Callable[[str], bool]) -> dict[str, Any]:
    def blank(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key == "model" else blank(item) for key, item in value.items()}
        if isinstance(value, list):
            return [blank(item) for item in value]
        return _ERASED if isinstance(value, str) and mentions(value) else value

    documents = {
        c: json.dumps(blank(json.loads(run[c]))) for c in ("arguments", "result") if run[c]
    }
    return documents | {"error": blank(run["error"])}
