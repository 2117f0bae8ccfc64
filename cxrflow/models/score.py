"""Predict the images of a source that a model has not predicted yet."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import ImageSet
from cxrflow.data.images import counts as count_values
from cxrflow.data.sources.files import Source, identify
from cxrflow.data.splits.seen import SavedFit
from cxrflow.graph.job import Job
from cxrflow.models.extract import Counts, compute_files
from cxrflow.models.held_out import saved_fit
from cxrflow.models.manifest import Manifest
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
    predicted = job.store[model.predictions().table].find(files["image_id"], PREDICTED)
    table = score_table(row, files, predicted, saved_fit(job.store, model))
    if out is not None:
        write_table(table, out)
    job.outcome.update(model=row["model"])
    labels = count_values(table["label"])
    return ScoreResult(
        **vars(counts),
        model=row["model"],
        labels={name: labels.get(name, 0) for name in model.classes},
        seen=len(table.filter(pc.field("part").isin(["train", "validation"]))),
        unfamiliar=pc.sum(table["unfamiliar"], min_count=0).as_py(),
        out=out,
    )


def score_table(
    row: dict[str, Any], files: ImageSet, predicted: pa.Table, fit: SavedFit
) -> pa.Table:
    """A row for every file; ``predicted`` runs parallel to ``files``, null where refused."""
    ids = files["image_id"]
    parts = fit.find(ids)["part"].fill_null("new")
    return pa.table(
        {
            "path": files["path"],
            "image_id": ids,
            "model": pa.repeat(row["model"], len(ids)),
            "label": predicted["label"],
            "confidence": predicted["confidence"],
            **{
                f"p_{name}": pc.list_element(predicted["probabilities"], index)
                for index, name in enumerate(row["classes"])
            },
            "part": pc.if_else(predicted["label"].is_valid(), parts, None),
            "error": files["error"],
            "unfamiliar": predicted["unfamiliar"],
        }
    )
