"""Whose each image is: known for as long as the image is held, even once its file is gone."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets
from cxrflow.data.patients import well_known_patient
from cxrflow.errors import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.schemas import TableSpec
from cxrflow.store.tables.table import matching


def remember(store: Store, rows: Iterable[Mapping[str, Any]]) -> None:
    """Keep what rows of ``entries`` or ``files`` say of an image, before they go."""
    kept = [
        {"dataset": "", "patient_id": well_known_patient(row["path"]), **row}
        | {"image_id": row["image_id"] or ""}
        for row in rows
        if row["image_id"] or row.get("patient_id")
    ]
    if kept:
        store[schemas.UNLISTED].upsert(kept)
        store[schemas.UNLISTED].tidy()


def rows_of(store: Store, spec: TableSpec, ids: set[str], *columns: str) -> list[dict[str, Any]]:
    rows = store[spec].read(columns=["image_id", *columns])
    return list(rows.filter(pc.is_in(rows["image_id"], pa.array(ids, pa.string()))).to_pylist())


def images_of(store: Store, patient: str, dataset: str | None, issuer: str | None) -> set[str]:
    """A patient's images, by the datasets' entries, past ones too, headers and file names."""
    if dataset is not None:
        datasets.require_dataset(store, dataset)
    current = store[schemas.ENTRIES].read(columns=["dataset", "image_id", "patient_id"])
    named = current.filter(current["patient_id"].is_valid()).drop_columns("patient_id")
    past = store[schemas.UNLISTED].read(matching(patient_id=patient), named.column_names)
    # An entry that names a patient now outranks what the same dataset said before.
    past = past.join(named, named.column_names, join_type="left anti").to_pylist()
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
    listed = set(current["image_id"].to_pylist())
    listed |= set(store[schemas.UNLISTED].read(~matching(dataset=""))["image_id"].to_pylist())
    headers = store[schemas.IMAGES].read(matching(patient_id=patient), ["image_id"]).to_pylist()
    files = store[schemas.FILES].read(columns=["path", "image_id"]).to_pylist()
    files = [file for file in files if well_known_patient(file["path"]) == patient]
    files += [row for row in past if not row["dataset"]]
    ids |= {row["image_id"] for row in headers + files} - listed
    ids |= {row["image_id"] for row in headers} if dataset is None else set()
    if not (ids := _under_issuer(store, ids - {None, ""}, patient, issuer)):
        raise CxrflowError(
            f"The store has no image of patient {patient!r}; the `patients` view lists the ids."
        )
    return ids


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
