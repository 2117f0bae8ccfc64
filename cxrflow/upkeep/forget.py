"""Erasing images, and all that names them or their patient, from a store."""

from dataclasses import asdict, dataclass, replace

import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data import datasets
from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching
from cxrflow.upkeep.browse import resolve_image
from cxrflow.upkeep.cleanup import drop_images, making_room, purge_store, reports_showing
from cxrflow.upkeep.mentions import erase_mentions
from cxrflow.upkeep.owners import images_of, rows_of


@dataclass(frozen=True)
class Whom:
    """What the user asked to forget."""

    images: list[str]
    patient: str | None
    dataset: str | None
    issuer: str | None

    def __post_init__(self) -> None:
        if bool(self.images) == (self.patient is not None) or (
            self.images and (self.dataset, self.issuer) != (None, None)
        ):
            raise CxrflowError(
                "Give either image ids or paths, or --patient (with --dataset if needed)."
            )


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


def plan_erasure(store: Store, whom: Whom) -> Erasure:
    """Find the images, with their resized or recompressed copies, and all that holds them."""
    store.require()
    if (intent := store.erasure.pending()) is not None and intent["whom"] == asdict(whom):
        return Erasure(**intent["erasure"])
    ids = {_resolve(store, image) for image in whom.images}
    if whom.patient is not None:
        ids = images_of(store, whom.patient, whom.dataset, whom.issuer)
    ids = _with_copies(store, ids)
    entries = [
        row
        for spec in (schemas.ENTRIES, schemas.UNLISTED)
        for row in rows_of(store, spec, ids, "dataset", "path", "patient_id")
    ]
    headers = rows_of(store, schemas.IMAGES, ids, "patient_id")
    named = {row["patient_id"] for row in entries + headers} | {whom.patient}
    holders = {row["dataset"] for row in entries} - {""}
    remaining = store[schemas.ENTRIES].read(~pc.field("image_id").isin(sorted(ids)), ["patient_id"])
    refused = store[schemas.UNLISTED].read(matching(image_id="")).to_pylist()
    entries += [r for r in refused if r["patient_id"] == whom.patient and r["dataset"] in holders]
    splits = _trained_splits(store, ids)
    return Erasure(
        images=sorted(ids),
        paths=sorted({row["path"] for row in entries + rows_of(store, schemas.FILES, ids, "path")}),
        datasets=sorted(holders),
        patients=sorted(filter(None, named - set(remaining["patient_id"].unique().to_pylist()))),
        models_to_retrain=[m["model"] for m in store.rows(schemas.MODELS) if m["split"] in splits],
        reports=[f"{store.root}/{row['report']}" for row in reports_showing(store, ids)],
    )


def forget(store: Store, whom: Whom) -> Erasure:
    """Needs the store alone. The intent is on disk before anything goes, and goes last."""
    if (intent := store.erasure.pending()) is None or intent["whom"] != asdict(whom):
        finish_erasure(store)
        intent = {"whom": asdict(whom), "erasure": asdict(plan_erasure(store, whom))}
        making_room(store, lambda: store.erasure.record(intent))
    erasure = finish_erasure(store)
    assert erasure is not None
    return erasure


def finish_erasure(store: Store) -> Erasure | None:
    """Carry out the recorded intent, if there is one. Each part can be done twice."""
    if (intent := store.erasure.pending()) is None:
        return None
    erasure = Erasure(**intent["erasure"])
    making_room(store, lambda: _erase(store, erasure))
    store.erasure.clear()
    return replace(erasure, erased=True)


def purge_forgotten(store: Store) -> None:
    """Purge the store, with any row that is still there of an image forgotten before."""
    forgotten = set(store[schemas.FORGOTTEN].read()["image_id"].to_pylist())
    store[schemas.FORGOTTEN_SPLITS].insert(
        [{"split": s} for s in _trained_splits(store, forgotten)]
    )
    drop_images(store, forgotten)
    purge_store(store)


def _erase(store: Store, erasure: Erasure) -> None:
    store[schemas.FORGOTTEN].insert([{"image_id": image} for image in erasure.images])
    for path in erasure.paths:
        if path.startswith(f"{store.root}/"):  # The demo keeps its pictures in the store.
            locations.remove(path)
    # A path may hold someone else's image by now.
    reused = store[schemas.FILES].find(erasure.paths, ["image_id"])["image_id"].to_pylist()
    paths = [p for p, i in zip(erasure.paths, reused, strict=True) if not i or i in erasure.images]
    erase_mentions(store, erasure.images, paths, erasure.patients, erasure.datasets)
    _drop_emptied_sources(store, erasure)
    purge_forgotten(store)


def _resolve(store: Store, image: str) -> str:
    """A forgotten id is accepted, and so is the path of a file that the store no longer lists."""
    if store[schemas.FORGOTTEN].row(image_id=image):
        return image
    try:
        return resolve_image(store, image)
    except CxrflowError:
        past = store[schemas.UNLISTED].row(path=locations.absolute(image))
        if past is None or not past["image_id"]:
            raise
        return str(past["image_id"])


def _with_copies(store: Store, ids: set[str]) -> set[str]:
    stored = store[schemas.IMAGES].read(columns=["image_id"])["image_id"].to_pylist()
    picture = datasets.pictures_among(store, {*stored, *ids})
    chosen = {picture[image] for image in ids}
    return {image for image, number in picture.items() if number in chosen}


def _trained_splits(store: Store, ids: set[str]) -> set[str]:
    rows = rows_of(store, schemas.SPLITS, ids, "split", "repeat", "fold", "part") if ids else []
    return {r["split"] for r in rows if r["part"] != "test" and r["repeat"] == r["fold"] == 0}


def _drop_emptied_sources(store: Store, erasure: Erasure) -> None:
    """A source of only these images may be named after their patient."""
    others = ~pc.field("image_id").isin(erasure.images)
    kept = store[schemas.ENTRIES].read(others, ["dataset", "path"])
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
