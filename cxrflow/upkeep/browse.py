"""Looking into a store: its contents as a whole, and all that it holds on one image."""

import os
import re
from typing import Any

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import MAX_FILE_BYTES, PREPROCESSING_VERSION
from cxrflow.models.publishing import stored_point
from cxrflow.store.directory import Store
from cxrflow.store.feature_sets import feature_tables
from cxrflow.store.schemas import FORMAT_VERSION, MODEL_NAMES
from cxrflow.store.sql.query import query

_RECENT_RUNS = 10

_DATASETS = """
    select dataset, files, images, patients, coalesce(classes, []) as classes, sources
    from datasets
    left join (select dataset, list(distinct label order by label) as classes
               from labels where len(findings) = 1 group by 1) using (dataset)
    order by 1"""

_MODELS = """
    select model, dataset, recipe, classes, balanced_accuracy, roc_auc, accuracy, macro_f1,
        calibrated, created, needs_retraining, manifest,
        preprocessing < ? as old_preprocessing,
        (select count(distinct s.image_id) from splits s
         where s.model = m.model and s.label is not null and not exists (
            from labels l
            where l.dataset = m.dataset and l.image_id = s.image_id and l.label = s.label
         )) as changed_labels
    from models m order by name, version"""

_RUNS = """
    select run_id, command, status, engine, started, ended, result, error
    from runs order by started desc limit ?"""

_ON_ONE_IMAGE = {
    "files": "path, status, error",
    "labels": "* exclude (image_id)",
    "patients": "dataset, patient_id",
    "splits": "model, repeat, fold, part",
    "left_out": "model, reason",
    "predictions": "* exclude (image_id)",
    "member_scores": "* exclude (image_id)",
    "codes": "* exclude (image_id)",
}


def status(store: Store) -> dict[str, Any]:
    def rows(sql: str, *parameters: object) -> list[dict[str, Any]]:
        return query(store, sql, parameters).to_pylist() if store.exists() else []

    names = store[MODEL_NAMES].read().sort_by("name").to_pylist() if store.exists() else []
    models = rows(_MODELS, PREPROCESSING_VERSION)
    for model in models:
        model["operating_point"] = stored_point(store, model.pop("manifest"))
    return {
        "store": store.root,
        "format": FORMAT_VERSION,
        "datasets": rows(_DATASETS),
        "feature_sets": rows("from feature_sets order by name"),
        "models": models,
        "names": {row["name"]: row["model"] for row in names},
        "runs": rows(_RUNS, _RECENT_RUNS),
    }


def show(store: Store, image: str | os.PathLike[str]) -> dict[str, Any]:
    image_id = resolve_image(store, os.fspath(image))

    def rows(view: str, columns: str) -> list[dict[str, Any]]:
        sql = f"select {columns} from {view} where image_id = ? order by all"
        return list(query(store, sql, [image_id]).to_pylist())

    found = {view: rows(view, columns) for view, columns in _ON_ONE_IMAGE.items()}
    facts = rows("images", "* exclude (image_id)")
    if not facts and not found["files"]:
        raise _unknown(image)
    stored = {name: store.stored_table(table) for name, table in feature_tables(store).items()}
    features = [name for name, table in stored.items() if table and table.row(image_id=image_id)]
    return {
        "image_id": image_id,
        "image": facts[0] if facts else None,
        "features": features,
    } | found


def resolve_image(store: Store, image: str) -> str:
    """The id of a file, of a stored path whose file is gone, or of the start of an id."""
    path = locations.absolute(image)
    if locations.is_file(path):
        return content_hash(locations.read_bytes(path, MAX_FILE_BYTES))
    if re.fullmatch(r"[0-9a-fA-F]{6,64}", image):
        sql = """select image_id from (select image_id from images union select image_id from files)
                 where starts_with(image_id, ?) limit 2"""
        ids = query(store, sql, [image.lower()])["image_id"].to_pylist()
        if len(ids) > 1:
            raise CxrflowError(f"Several image ids start with {image}. Give more of the id.")
    else:
        sql = "select image_id from files where path = ? and image_id is not null"
        ids = query(store, sql, [path])["image_id"].to_pylist()
    if not ids:
        raise _unknown(image)
    return str(ids[0])


def _unknown(image: object) -> CxrflowError:
    return CxrflowError(
        f"The store has no image {image}. Give a file that was ingested, extracted or scored, "
        "or the first 6 or more digits of its id."
    )
