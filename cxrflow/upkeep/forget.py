"""Erasing images, and all that names them or their patient, from a store."""

from dataclasses import asdict, dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.splits.seen import copies_of
from cxrflow.errors import CxrflowError
from cxrflow.store import datasets as stored
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.splits import mark_for_retraining, splits_trained_on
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
    listed = stored.read_entries(store, None, "image_id", "dataset", "path", "patient_id")
    entries = rows_of(listed, ids) + rows_of(stored.read_unlisted(store), ids)
    headers = stored.find_headers(store, sorted(ids), "patient_id").to_pylist()
    named = {row["patient_id"] for row in entries + headers} | {whom.patient}
    holders = {row["dataset"] for row in entries} - {""}
    remaining = listed.filter(~pc.field("image_id").isin(sorted(ids)))
    refused = stored.read_unlisted(store, image_id="").to_pylist()
    entries += [r for r in refused if r["patient_id"] == whom.patient and r["dataset"] in holders]
    splits = splits_trained_on(store, pa.array(ids))
    return Erasure(
        images=sorted(ids),
        paths=sorted({row["path"] for row in entries + rows_of(stored.read_files(store), ids)}),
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
    forgotten = stored.forgotten_ids(store)
    mark_for_retraining(store, splits_trained_on(store, forgotten))
    drop_images(store, set(forgotten.to_pylist()))
    purge_store(store)


def _erase(store: Store, erasure: Erasure) -> None:
    stored.bar_images(store, erasure.images)
    for path in erasure.paths:
        if path.startswith(f"{store.root}/"):  # The demo keeps its pictures in the store.
            locations.remove(path)
    # A path may hold someone else's image by now.
    reused = stored.find_files(store, erasure.paths, "image_id")["image_id"].to_pylist()
    paths = [p for p, i in zip(erasure.paths, reused, strict=True) if not i or i in erasure.images]
    erase_mentions(store, erasure.images, paths, erasure.patients, erasure.datasets)
    # A source of only these images may be named after their patient.
    stored.drop_emptied_sources(store, erasure.datasets, erasure.images)
    purge_forgotten(store)


def _resolve(store: Store, image: str) -> str:
    """A forgotten id is accepted, and so is the path of a file that the store no longer lists."""
    if image in stored.forgotten_ids(store).to_pylist():
        return image
    try:
        return resolve_image(store, image)
    except CxrflowError:
        past = stored.read_unlisted(store, path=locations.absolute(image))["image_id"].to_pylist()
        if not past or not past[0]:
            raise
        return str(past[0])


def _with_copies(store: Store, ids: set[str]) -> set[str]:
    held = stored.read_headers(store, "image_id")["image_id"].combine_chunks()
    return ids | set(held.filter(copies_of(store, pa.array(ids, pa.string()), held)).to_pylist())
