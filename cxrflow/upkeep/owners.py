"""Whose each image is: known for as long as the image is held, even once its file is gone."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data import datasets
from cxrflow.data.patients import well_known_patient
from cxrflow.errors import CxrflowError
from cxrflow.store import datasets as stored
from cxrflow.store.directory import Store


def rows_of(rows: pa.Table, ids: set[str]) -> list[dict[str, Any]]:
    return list(rows.filter(pc.is_in(rows["image_id"], pa.array(ids, pa.string()))).to_pylist())


def images_of(store: Store, patient: str, dataset: str | None, issuer: str | None) -> set[str]:
    """A patient's images, by the datasets' entries, past ones too, headers and file names."""
    if dataset is not None:
        datasets.require_dataset(store, dataset)
    current = stored.read_entries(store, None, "dataset", "image_id", "patient_id")
    named = current.filter(current["patient_id"].is_valid()).drop_columns("patient_id")
    unlisted, theirs = stored.read_unlisted(store), pc.field("patient_id") == patient
    past = unlisted.filter(theirs).select(named.column_names)
    # An entry that names a patient now outranks what the same dataset said before.
    past = past.join(named, named.column_names, join_type="left anti").to_pylist()
    entries = current.filter(theirs).to_pylist()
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
    listed |= set(unlisted.filter(pc.field("dataset") != "")["image_id"].to_pylist())
    headers = stored.read_headers(store, "image_id", patient_id=patient).to_pylist()
    files = stored.read_files(store).select(["path", "image_id"]).to_pylist()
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
    rows = stored.read_headers(store, "image_id", "issuer", patient_id=patient).to_pylist()
    issuers = {row["image_id"]: row["issuer"] for row in rows if row["image_id"] in ids}
    if issuer is not None:
        return {image for image in ids if (issuers.get(image) or "") == issuer}
    if len(names := sorted(set(filter(None, issuers.values())))) > 1:
        raise CxrflowError(
            f"{' and '.join(names)} have each issued the patient id {patient}, so these are "
            'different people. Give --issuer, or --issuer "" for the images that name none.'
        )
    return ids
