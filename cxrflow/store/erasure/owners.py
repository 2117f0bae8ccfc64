"""Whose each image is: known for as long as the image is held, even once its file is gone."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.erasure.rows import ids_in, rows_of
from cxrflow.store.tables.table import matching

PatientInPath = Callable[[str], str | None]


@dataclass(frozen=True)
class Traces:
    """Some images, and the text that stands for them."""

    images: list[str]
    paths: list[str]
    datasets: list[str]
    patients: list[str]
    """Those who have no other image."""


def images_of(
    store: Store, patient: str, dataset: str | None, issuer: str | None, named: PatientInPath
) -> set[str]:
    """A patient's images, by the datasets' entries, past ones too, headers and file names."""
    current = store[schemas.ENTRIES].read(columns=["dataset", "image_id", "patient_id"])
    owned = current.filter(current["patient_id"].is_valid()).drop_columns("patient_id")
    past = store[schemas.UNLISTED].read(matching(patient_id=patient), owned.column_names)
    # An entry that names a patient now outranks what the same dataset said before.
    past = past.join(owned, owned.column_names, join_type="left anti").to_pylist()
    entries = current.filter(matching(patient_id=patient)).to_pylist()
    entries += [row for row in past if row["dataset"]]
    holders = sorted({entry["dataset"] for entry in entries})
    if dataset is None and len(holders) > 1:
        raise CxrflowError(
            f"The datasets {', '.join(holders)} each have a patient {patient}, who may be "
            "different people. Give --dataset, once for each that is meant."
        )
    ids = {e["image_id"] for e in entries if dataset in (None, e["dataset"])}

    # Images that were only scored or extracted are in no dataset, but can still name a patient.
    listed = ids_in(store, schemas.ENTRIES) | ids_in(store, schemas.UNLISTED, ~matching(dataset=""))
    headers = ids_in(store, schemas.IMAGES, matching(patient_id=patient))
    files = store[schemas.FILES].read(columns=["path", "image_id"]).to_pylist()
    files = [f for f in files if named(f["path"]) == patient] + [
        r for r in past if not r["dataset"]
    ]
    ids |= (headers | {row["image_id"] for row in files}) - listed
    ids |= headers if dataset is None else set()
    if not (ids := _under_issuer(store, ids - {None, ""}, patient, issuer)):
        raise CxrflowError(
            f"The store has no image of patient {patient!r}; the `patients` view lists the ids."
        )
    return ids


def past_image(store: Store, image: str, path: str) -> str | None:
    """A forgotten id, or the image that was at a path which the store no longer lists."""
    row = store[schemas.FORGOTTEN].row(image_id=image) or store[schemas.UNLISTED].row(path=path)
    return (row and row["image_id"]) or None


def traces_of(store: Store, ids: set[str], patient: str | None) -> Traces:
    entries = [
        row
        for spec in (schemas.ENTRIES, schemas.UNLISTED)
        for row in rows_of(store, spec, ids, "dataset", "path", "patient_id")
    ]
    headers = rows_of(store, schemas.IMAGES, ids, "patient_id")
    named = {row["patient_id"] for row in entries + headers} | {patient}
    holders = {row["dataset"] for row in entries} - {""}
    remaining = store[schemas.ENTRIES].read(~pc.field("image_id").isin(sorted(ids)), ["patient_id"])
    refused = store[schemas.UNLISTED].read(matching(image_id="")).to_pylist()
    entries += [r for r in refused if r["patient_id"] == patient and r["dataset"] in holders]
    paths = {row["path"] for row in entries + rows_of(store, schemas.FILES, ids, "path")}
    gone = filter(None, named - set(remaining["patient_id"].unique().to_pylist()))
    return Traces(sorted(ids), sorted(paths), sorted(holders), sorted(gone))


def _under_issuer(store: Store, ids: set[str], patient: str, issuer: str | None) -> set[str]:
    rows = rows_of(store, schemas.IMAGES, ids, "patient_id", "issuer")
    issuers = {row["image_id"]: row["issuer"] for row in rows if row["patient_id"] == patient}
    if issuer is not None:
        return {image for image in ids if (issuers.get(image) or "") == issuer}
    if len(names := sorted(set(filter(None, issuers.values())))) > 1:
        raise CxrflowError(
            f"{' and '.join(names)} have each issued the patient id {patient}, so these are "
            'different people. Give --issuer, or --issuer "" for the images that name none.'
        )
    return ids
