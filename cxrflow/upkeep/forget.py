"""Erasing images, and all that names them or their patient, from a store."""

from dataclasses import asdict, dataclass, replace

import pyarrow as pa

from cxrflow import locations
from cxrflow.data.datasets import require_dataset
from cxrflow.data.patients import well_known_patient
from cxrflow.data.sources.lookup import resolve_image
from cxrflow.data.splits.seen import copies_of
from cxrflow.errors import CxrflowError
from cxrflow.store import models
from cxrflow.store.datasets import read_headers
from cxrflow.store.directory import Store
from cxrflow.store.erasure.mentions import erase_mentions
from cxrflow.store.erasure.owners import Traces, images_of, past_image, traces_of
from cxrflow.store.erasure.rows import mark_forgotten, trained_splits
from cxrflow.store.evaluations import reports_showing
from cxrflow.upkeep.cleanup import making_room, purge_store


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
class Erasure(Traces):
    """What ``forget`` erases. ``erased`` is false for a preview."""

    models_to_retrain: list[str]
    reports: list[str]
    erased: bool = False


def plan_erasure(store: Store, whom: Whom) -> Erasure:
    """Find the images, with their resized or recompressed copies, and all that holds them."""
    store.require()
    if (intent := store.erasure.pending()) is not None and intent["whom"] == asdict(whom):
        return Erasure(**intent["erasure"])
    ids = {_resolve(store, image) for image in whom.images}
    if whom.dataset is not None:
        require_dataset(store, whom.dataset)
    if whom.patient is not None:
        ids = images_of(store, whom.patient, whom.dataset, whom.issuer, well_known_patient)
    held = read_headers(store, "image_id")["image_id"].combine_chunks()
    ids |= set(held.filter(copies_of(store, pa.array(ids, pa.string()), held)).to_pylist())
    splits = trained_splits(store, ids)
    return Erasure(
        **vars(traces_of(store, ids, whom.patient)),
        models_to_retrain=[row["model"] for row in models.rows(store) if row["split"] in splits],
        reports=reports_showing(store, ids),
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


def _erase(store: Store, erasure: Erasure) -> None:
    mark_forgotten(store, erasure.images)
    for path in erasure.paths:
        if path.startswith(f"{store.root}/"):  # The demo keeps its pictures in the store.
            locations.remove(path)
    erase_mentions(store, erasure, well_known_patient)
    purge_store(store)


def _resolve(store: Store, image: str) -> str:
    """A forgotten id is accepted, and so is the path of a file that the store no longer lists."""
    try:
        return resolve_image(store, image)
    except CxrflowError:
        if (past := past_image(store, image, locations.absolute(image))) is None:
            raise
        return past
