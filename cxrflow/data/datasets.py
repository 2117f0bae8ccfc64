"""Datasets in the store: their names, their files and the copies among them."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cxrflow.data.members import Member, with_headers
from cxrflow.data.patients import known_patient
from cxrflow.data.splits.links import Links, link_images, number_pictures
from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.hashing import fingerprint
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching


def default_name(store: Store, source: str) -> str:
    """The source's own name, with a number added if another source has taken it."""
    taken = store[schemas.DATASETS].read().to_pydict()
    owners = dict(zip(taken["dataset"], taken["source"], strict=True))
    base = Path(source).name or "root"
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if owners.get(name, source) == source)


def claim_name(store: Store, source: str, name: str | None) -> str:
    """Register a dataset. Only a name that the user chose can be shared by several sources."""
    while True:
        row = {"dataset": name or default_name(store, source), "source": source}
        owner = store[schemas.DATASETS].claim(row)
        if name or owner["source"] == source:
            return str(owner["dataset"])


def require_dataset(store: Store, dataset: str) -> None:
    store.require()
    known = store[schemas.DATASETS].read()["dataset"].to_pylist()
    if dataset not in known:
        listing = f"Use one of {', '.join(sorted(known))}, or add" if known else "Add"
        raise CxrflowError(
            f"There is no dataset {dataset!r}. {listing} one with `cxrflow ingest FOLDER`."
        )


def read_entries(store: Store, dataset: str | None) -> list[dict[str, Any]]:
    columns = ["path", "image_id", "findings", "patient_id", "part"]
    return store[schemas.ENTRIES].read(matching(dataset=dataset or ""), columns).to_pylist()


def as_members(entries: list[dict[str, Any]]) -> list[Member]:
    """Stored entries may hold an id that was not known for a placeholder when they were made."""
    known = {text: known_patient(text) for text in {entry["patient_id"] for entry in entries}}
    return [
        Member(e["image_id"], tuple(e["findings"]), known[e["patient_id"]], e["part"])
        for e in entries
    ]


def identified(store: Store, members: Sequence[Member]) -> list[Member]:
    """The files of one dataset, with the issuers and studies that their headers give."""
    columns = ["patient_id", "issuer", "study_uid"]
    headers = store[schemas.IMAGES].find([member.image_id for member in members], columns)
    return with_headers(members, *(headers[column].to_pylist() for column in columns))


def members_among(store: Store, images: set[str], entries: list[dict[str, Any]]) -> list[Member]:
    """``images`` as identified files of the dataset with ``entries``, which some may have left."""
    members = as_members(entries)
    members += map(Member, sorted(images - {member.image_id for member in members}))
    return [member for member in identified(store, members) if member.image_id in images]


def link_members(store: Store, members: Sequence[Member]) -> Links:
    """Link files that may be of several datasets, with a fresh search for copies."""
    ids = decoded(store, sorted({member.image_id for member in members}))
    return link_images(members, copies_among(store, ids))


def paths_by_id(entries: list[dict[str, Any]]) -> dict[str, str]:
    return {entry["image_id"]: entry["path"] for entry in entries}


def decoded(store: Store, ids: list[str]) -> list[str]:
    """Those of ``ids`` whose picture this store has seen, as an imported model's may not be."""
    known = store[schemas.IMAGES].find(ids, ["width"])["width"].is_valid().to_pylist()
    return list(itertools.compress(ids, known))


def pictures_among(store: Store, ids: set[str]) -> dict[str, int]:
    """A number for each image that its copies share."""
    ordered = sorted(ids)
    pictures = number_pictures(ordered, copies_among(store, decoded(store, ordered)))
    return dict(zip(ordered, pictures.tolist(), strict=True))


def copies_among(store: Store, ids: list[str]) -> list[tuple[str, str]]:
    from cxrflow.data.copies import find_copies

    pairs = find_copies(steps.IMAGES.rows(store, ids).load())
    return [(ids[first], ids[second]) for first, second in pairs.tolist()]


def dataset_copies(store: Store, dataset: str, members: list[Member]) -> list[tuple[str, str]]:
    """Pairs of images that are one picture, searched for again only when the images change."""
    ids = sorted({member.image_id for member in members})
    row = store[schemas.DATASETS].row(dataset=dataset)
    assert row is not None
    images, table = fingerprint(ids), store[schemas.COPIES]
    if row["copies_of"] == images:
        stored = table.read(matching(images=images)).to_pylist()
        return sorted((pair["image_id"], pair["copy_id"]) for pair in stored)
    pairs = sorted(copies_among(store, ids))
    table.insert([{"images": images, "image_id": a, "copy_id": b} for a, b in pairs])
    store[schemas.DATASETS].upsert([row | {"copies_of": images}])
    table.tidy()
    return pairs
