"""Predict the images of a source that a model has not predicted yet."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.sources.files import ImageFiles, Source, identify
from cxrflow.graph.job import Job
from cxrflow.models.extract import Counts, compute_files
from cxrflow.models.manifest import Manifest
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.models import in_saved_fit, parts_among
from cxrflow.tabular import write_table

PREDICTED = ["label", "confidence", "probabilities", "unfamiliar"]


@dataclass(frozen=True)
class ScoreResult(Counts):
    model: str
    labels: dict[str, int]
    """Files predicted as each class."""
    seen: int
    """Files whose image the model was trained or validated on."""
    unfamiliar: int
    """Files that look unlike the training images."""
    out: str | None


def score(job: Job, source: Source, row: dict[str, Any], out: str | None) -> ScoreResult:
    model = Manifest.load(job.store, row["manifest"])
    files, counts = compute_files(job, identify(job, source), model.stored_steps(), "Scoring")
    predicted = job.store[model.predictions().table].find(files.rows["image_id"], PREDICTED)
    table = score_table(row, files, predicted, parts_of(job.store, row))
    if out is not None:
        write_table(table, out)
    job.outcome.update(model=row["model"])
    labels = {
        count["values"]: count["counts"] for count in table["label"].value_counts().to_pylist()
    }
    return ScoreResult(
        **vars(counts),
        model=row["model"],
        labels={name: labels.get(name, 0) for name in model.classes},
        seen=len(table.filter(pc.field("part").isin(["train", "validation"]))),
        unfamiliar=pc.sum(table["unfamiliar"], min_count=0).as_py(),
        out=out,
    )


def parts_of(store: Store, row: dict[str, Any]) -> pa.Table:
    """image_id and part for the images in a model's own split."""
    return (
        store[schemas.SPLITS]
        .read(in_saved_fit(row["split"]), ["image_id", "part"])
        .combine_chunks()
    )


def score_table(
    row: dict[str, Any], files: ImageFiles, predicted: pa.Table, parts: pa.Table
) -> pa.Table:
    """A row for every file; ``predicted`` runs parallel to ``files``, null where refused."""
    ids = files.rows["image_id"]
    return pa.table(
        {
            "path": files.rows["path"],
            "image_id": ids,
            "model": pa.repeat(row["model"], len(ids)),
            "label": predicted["label"],
            "confidence": predicted["confidence"],
            **{
                f"p_{name}": pc.list_element(predicted["probabilities"], index)
                for index, name in enumerate(row["classes"])
            },
            "part": pc.if_else(predicted["label"].is_valid(), parts_among(parts, ids), None),
            "error": files.rows["error"],
            "unfamiliar": predicted["unfamiliar"],
        }
    )
