"""Looking into a store: its contents as a whole, and all that it holds on one image."""

import os
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow.compute as pc

from cxrflow.data.datasets import read_dataset
from cxrflow.data.images import ImageSet, last_of_each
from cxrflow.data.sources.lookup import resolve_image, unknown_image
from cxrflow.data.splits.cohort import usable_findings, usable_labels
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.model import Model, stored_models
from cxrflow.store import models
from cxrflow.store.catalogue import feature_tables
from cxrflow.store.directory import FORMAT_VERSION, Store
from cxrflow.store.splits import read_split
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
        calibrated, created, needs_retraining,
        preprocessing < ? as old_preprocessing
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

    found = rows(_MODELS, PREPROCESSING_VERSION)
    stored = {model.name: model for model in stored_models(store)}
    files = cache(partial(read_dataset, store))
    for row in found:
        model = stored.get(row["model"])
        row["changed_labels"] = _changed_labels(model, files(model.dataset)) if model else 0
        row["operating_points"] = model.manifest.named_points() if model else []
        row["operating_point"] = next(iter(row["operating_points"]), None)
    return {
        "store": store.root,
        "format": FORMAT_VERSION,
        "datasets": rows(_DATASETS),
        "feature_sets": rows("from feature_sets order by name"),
        "steps": rows("from steps order by name"),
        "models": found,
        "names": models.names(store),
        "runs": rows(_RUNS, _RECENT_RUNS),
    }


def _changed_labels(model: Model, files: ImageSet) -> int:
    """The images of its fits that have since got another label, or left the dataset."""
    task, protocol = model.manifest.task, model.manifest.protocol
    then = last_of_each(read_split(model.store, model.manifest.split).drop_null())
    if not len(then) or not len(files):
        return len(then)
    alone = np.arange(len(files.ids))
    if task.exclusive:
        now = usable_labels(files, alone)[0]
    else:
        now = task.labels(usable_findings(files, alone, task.classes, protocol)[0])
    now = now.take(pc.index_in(then["image_id"], files.ids))
    return len(then) - pc.sum(pc.equal(now, then["label"]), min_count=0).as_py()


def show(store: Store, image: str | os.PathLike[str]) -> dict[str, Any]:
    image_id = resolve_image(store, os.fspath(image))

    def rows(view: str, columns: str) -> list[dict[str, Any]]:
        sql = f"select {columns} from {view} where image_id = ? order by all"
        return list(query(store, sql, [image_id]).to_pylist())

    found = {view: rows(view, columns) for view, columns in _ON_ONE_IMAGE.items()}
    facts = rows("images", "* exclude (image_id)")
    if not facts and not found["files"]:
        raise unknown_image(image)
    stored = {name: store.stored_table(table) for name, table in feature_tables(store).items()}
    features = [name for name, table in stored.items() if table and table.row(image_id=image_id)]
    return {
        "image_id": image_id,
        "image": facts[0] if facts else None,
        "features": features,
    } | found
