"""Erasing images, and all that names them or their patient, from a store."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.datasets.patients import well_known_patient
from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec
from cxrflow.store.table import matching
from cxrflow.workflows import datasets
from cxrflow.workflows.browse import resolve_image
from cxrflow.workflows.cleanup import purge_store, remove_reports

_ERASED = "(erased)"


@dataclass(frozen=True)
class Erasure:
    """What ``forget`` erases. ``erased`` is false for a preview."""

    images: list[str]
    paths: list[str]
    datasets: list[str]
    patients: list[str]
    """Those with no image left afterwards."""
    models_to_retrain: list[str]
    reports: list[str]
    erased: bool = False


def plan_erasure(
    store: Store, images: Sequence[str], patient: str | None, dataset: str | None
) -> Erasure:
    """Find the images, with their resized or recompressed copies, and all that holds them."""
    store.require()
    if bool(images) == (patient is not None) or (dataset is not None and patient is None):
        raise CxrflowError(
            "Give either image ids or paths, or --patient (with --dataset if needed)."
        )
    ids = {_resolve(store, image) for image in images}
    ids = _with_copies(store, ids if patient is None else _of_patient(store, patient, dataset))
    entries = _rows_of(store, schemas.ENTRIES, ids, ["dataset", "path", "patient_id"])
    paths = {row["path"] for row in entries + _rows_of(store, schemas.FILES, ids, ["path"])}
    headers = _rows_of(store, schemas.IMAGES, ids, ["patient_id"])
    named = {row["patient_id"] for row in entries + headers} | {patient}
    remaining = store[schemas.ENTRIES].read(~pc.field("image_id").isin(sorted(ids)), ["patient_id"])
    gone = named - set(remaining["patient_id"].unique().to_pylist())
    splits = _trained_splits(store, ids)
    return Erasure(
        images=sorted(ids),
        paths=sorted(paths),
        datasets=sorted({row["dataset"] for row in entries}),
        patients=sorted(filter(None, gone)),
        models_to_retrain=[
            m["model"] for m in store[schemas.MODELS].read().to_pylist() if m["split"] in splits
        ],
        reports=[f"{store.root}/{row['report']}" for row in _reports_showing(store, ids)],
    )


def erase(store: Store, erasure: Erasure) -> None:
    """Needs the store alone. What finds the images goes last, so a repeat finishes the job."""
    ids = set(erasure.images)
    store[schemas.FORGOTTEN].insert([{"image_id": image} for image in ids])
    store[schemas.FORGOTTEN_SPLITS].insert([{"split": s} for s in _trained_splits(store, ids)])
    remove_reports(store, _reports_showing(store, ids))
    for path in erasure.paths:
        if path.startswith(f"{store.root}/"):  # The demo keeps its pictures in the store.
            locations.remove(path)
    _erase_mentions(store, erasure)
    store[schemas.COPIES].delete_among("copy_id", erasure.images)

    finders = [schemas.ENTRIES.name, schemas.FILES.name, schemas.IMAGES.name]
    for name in [*(n for n in store.table_names() if n not in finders), *finders]:
        table = store.stored_table(name)
        if table and table.spec != schemas.FORGOTTEN and "image_id" in table.spec.schema.names:
            table.delete_among("image_id", erasure.images)
    purge_store(store)


def _resolve(store: Store, image: str) -> str:
    """A forgotten id is accepted, so that an interrupted erasure can be repeated."""
    return image if store[schemas.FORGOTTEN].row(image_id=image) else resolve_image(store, image)


def _rows_of(
    store: Store, spec: TableSpec, ids: set[str], columns: list[str]
) -> list[dict[str, Any]]:
    rows = store[spec].read(columns=["image_id", *columns])
    return list(rows.filter(pc.is_in(rows["image_id"], pa.array(ids, pa.string()))).to_pylist())


def _of_patient(store: Store, patient: str, dataset: str | None) -> set[str]:
    if dataset is not None:
        datasets.require_dataset(store, dataset)
    entries = store[schemas.ENTRIES].read(matching(patient_id=patient)).to_pylist()
    holders = sorted({entry["dataset"] for entry in entries})
    if dataset is None and len(holders) > 1:
        raise CxrflowError(
            f"The datasets {', '.join(holders)} each have a patient {patient}, who may be "
            "different people. Give --dataset, once for each that is meant."
        )
    ids = {e["image_id"] for e in entries if dataset in (None, e["dataset"])}
    # Images that were only scored or extracted are in no dataset, but can still name a patient.
    listed = set(store[schemas.ENTRIES].read(columns=["image_id"])["image_id"].to_pylist())
    headers = store[schemas.IMAGES].read(matching(patient_id=patient), ["image_id"]).to_pylist()
    files = (
        store[schemas.FILES].read(pc.field("image_id").is_valid(), ["path", "image_id"]).to_pylist()
    )
    named = [file for file in files if well_known_patient(file["path"]) == patient]
    ids |= {row["image_id"] for row in headers + named} - listed
    ids |= {row["image_id"] for row in headers} if dataset is None else set()
    if not ids:
        raise CxrflowError(
            f"The store has no image of patient {patient!r}; the `patients` view lists the ids. "
            "If an earlier `forget` was interrupted, finish it with `cxrflow compact --purge`."
        )
    return ids


def _with_copies(store: Store, ids: set[str]) -> set[str]:
    stored = store[schemas.IMAGES].read(columns=["image_id"])["image_id"].to_pylist()
    picture = datasets.pictures_among(store, {*stored, *ids})
    chosen = {picture[image] for image in ids}
    return {image for image, number in picture.items() if number in chosen}


def _trained_splits(store: Store, ids: set[str]) -> set[str]:
    rows = _rows_of(store, schemas.SPLITS, ids, ["split", "repeat", "fold", "part"])
    return {r["split"] for r in rows if r["part"] != "test" and r["repeat"] == r["fold"] == 0}


def _reports_showing(store: Store, ids: set[str]) -> list[dict[str, Any]]:
    return [
        row
        for row in store[schemas.EVALUATIONS].read().to_pylist()
        if ids.intersection(row["shown"])
    ]


def _erase_mentions(store: Store, erasure: Erasure) -> None:
    """Remove the rows, and blank the run records, whose text names an erased file or patient."""
    mentions = _mentions(store, erasure)
    files = store[schemas.FILES].read(pc.field("image_id").is_null(), ["path"])["path"].to_pylist()
    store[schemas.FILES].delete_among("path", [path for path in files if mentions(path)])
    unmatched = store[schemas.UNMATCHED].read()["name"].to_pylist()
    store[schemas.UNMATCHED].delete_among("name", [name for name in unmatched if mentions(name)])

    kept = store[schemas.ENTRIES].read(
        ~pc.field("image_id").isin(erasure.images), ["dataset", "path"]
    )
    for dataset in erasure.datasets:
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

    runs = store[schemas.RUNS].read().to_pylist()
    blanked = [run | _blanked(run, mentions) for run in runs]
    store[schemas.RUNS].upsert([new for new, old in zip(blanked, runs, strict=True) if new != old])


def _mentions(store: Store, erasure: Erasure) -> Callable[[str], bool]:
    """A test for text that holds a patient's id, a file's name, or a folder of only these files."""
    others = store[schemas.FILES].read(~pc.field("image_id").isin(erasure.images), ["path"])["path"]
    words = {*erasure.patients, *erasure.images}
    for path in erasure.paths:
        words.add(PurePosixPath(path).stem)
        folder = path.rpartition("/")[0]
        while folder.count("/") > 1 and not pc.any(pc.starts_with(others, f"{folder}/")).as_py():
            words.add(folder)
            folder = folder.rpartition("/")[0]
    pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, sorted(words)))})(?![^\W_])")
    return lambda text: bool(pattern.search(text)) or well_known_patient(text) in erasure.patients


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
