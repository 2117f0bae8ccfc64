"""Looking into a store: its contents as a whole, and all that it holds on one image."""

import os
from typing import Any

from cxrflow.explain.handle import resolve_image, unknown_image
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.models.model import stored_models
from cxrflow.store import models
from cxrflow.store.catalogue import feature_tables
from cxrflow.store.directory import FORMAT_VERSION, Store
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

    found = rows(_MODELS, PREPROCESSING_VERSION)
    points = {model.name: model.manifest.named_point() for model in stored_models(store)}
    return {
        "store": store.root,
        "format": FORMAT_VERSION,
        "datasets": rows(_DATASETS),
        "feature_sets": rows("from feature_sets order by name"),
        "models": [row | {"operating_point": points.get(row["model"])} for row in found],
        "names": models.names(store),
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
        raise unknown_image(image)
    stored = {name: store.stored_table(table) for name, table in feature_tables(store).items()}
    features = [name for name, table in stored.items() if table and table.row(image_id=image_id)]
    return {
        "image_id": image_id,
        "image": facts[0] if facts else None,
        "features": features,
    } | found
