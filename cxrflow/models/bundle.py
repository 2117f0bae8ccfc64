"""A model in one file: a zip of JSON and safetensors, each member named by its own SHA-256."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.graph.job import Job
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.models.manifest import Manifest
from cxrflow.models.model import Model
from cxrflow.models.publishing import publish
from cxrflow.store import splits
from cxrflow.store.erasure.rows import forgotten
from cxrflow.store.models import check_model_name
from cxrflow.store.step_tables import is_imported

_FORMAT = 2
_INDEX = ".json"
_PARTS = pa.schema({"image_id": pa.string(), "part": pa.string()})


class _Version(BaseModel, defer_build=True):
    format: int


class _Index(_Version):
    name: str
    recipe: str
    manifest: Manifest
    parts: dict[str, Literal["train", "validation", "test"]]
    """By image id, so that a prediction can say whether the model saw its image."""
    needs_retraining: bool


@dataclass(frozen=True)
class Moved:
    model: str
    file: str
    threshold_error: str | None = None
    """Why the name's operating point does not fit an imported model, so that the name stayed."""


def export_model(model: Model, file: locations.Location) -> Moved:
    for source in (s for record in model.manifest.steps() for s in record.lineage()):
        if is_imported(source.step().name):
            raise CxrflowError(
                f"{model.name} needs the imported features {source.name}, which only this store "
                "has. To export a model, compute its features with a backbone or a step."
            )
    store, place, fit = model.store, locations.check_writable(file), model.saved_fit.rows
    index = _Index(
        format=_FORMAT,
        name=model.base_name,
        recipe=model.recipe_name,
        manifest=model.manifest.shareable(),
        parts=dict(zip(fit["image_id"].to_pylist(), fit["part"].to_pylist(), strict=True)),
        needs_retraining=splits.needs_retraining(store, model.manifest.split),
    )
    text = index.model_dump_json().encode()
    with locations.replacing(place) as out, zipfile.ZipFile(out, "w") as archive:
        archive.writestr(zipfile.ZipInfo(content_hash(text) + _INDEX), text)
        for digest in model.manifest.artifacts():
            archive.writestr(zipfile.ZipInfo(digest), store.artifacts.read(digest))
    return Moved(model.name, place)


def import_model(job: Job, file: Path, index: _Index, name: str | None) -> tuple[Model, str | None]:
    """Add a bundle that ``read_index`` has checked, as ``publish`` does."""
    # Its own split name keeps these rows apart from those of the store that trained it.
    store, split = job.store, fingerprint("imported", index.manifest.split, index.parts)
    manifest = index.manifest.model_copy(update={"split": split})
    with zipfile.ZipFile(file) as archive:
        for digest in manifest.artifacts():
            store.artifacts.put(archive.read(digest))
    erased = forgotten(store) & index.parts.keys()
    kept = {image: part for image, part in index.parts.items() if image not in erased}
    fit = pa.table([list(kept), list(kept.values())], schema=_PARTS)
    splits.add_split(store, split, {(0, 0): fit}, None)
    if index.needs_retraining or any(index.parts[image] != "test" for image in erased):
        splits.mark_for_retraining(store, {split})
    model = Model(store, manifest, index.recipe, job.run_id, fingerprint(manifest.save(store)))
    return publish(job, model, name or index.name)


def read_index(file: Path) -> _Index:
    """Check the whole bundle, before any of it reaches a store."""
    if not file.is_file():
        raise CxrflowError(f"There is no file {file}. Give one that `cxrflow export` wrote.")
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                # Nothing is compressed, so no member can be larger than the file itself.
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it was repacked")
                if content_hash(archive.read(member)) != member.filename.removesuffix(_INDEX):
                    raise ValueError("a part does not match its hash")
            names = set(archive.namelist())
            [text] = [archive.read(name) for name in names if name.endswith(_INDEX)]
        if (version := _Version.model_validate_json(text).format) > _FORMAT:
            raise CxrflowError(
                f"{file} has bundle format {version}, which is newer than this cxrflow. Upgrade it."
            )
        index = _Index.model_validate_json(text)
        if not names.issuperset(index.manifest.artifacts()):
            raise ValueError("a part is missing")
    except (zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError) as error:
        cause = "its index is not valid" if isinstance(error, ValidationError) else error
        raise CxrflowError(
            f"{file.name} is damaged or is not a model bundle ({cause}). Nothing was imported; "
            "export or copy it again."
        ) from error
    check_model_name(index.name)
    index.manifest.predictions()  # Refuses a model of other preprocessing.
    return index
