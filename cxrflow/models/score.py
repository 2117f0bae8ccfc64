"""Predict the images of a source that a model has not predicted yet."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import Values, positions, ranks
from cxrflow.data.sources.files import Source, identify
from cxrflow.data.splits.given import PARTS
from cxrflow.data.units import as_ingested, pooled, unit_names
from cxrflow.graph.job import Job
from cxrflow.models.extract import Counts, compute_files
from cxrflow.models.model import Model, scores_file
from cxrflow.options import Unit
from cxrflow.tabular import write_table

PREDICTED = ["label", "confidence", "probabilities", "unfamiliar"]
_PARTS = pa.array([*PARTS, "new"])
"""A unit is in the first of these that any of its images is in."""


@dataclass(frozen=True)
class ScoreResult(Counts):
    model: str
    labels: dict[str, int]
    """The rows of ``out`` that are predicted as each class, or have each finding called."""
    seen: int
    """Files whose image the model was trained or validated on."""
    unfamiliar: int
    """Files that look unlike the training images."""
    out: str | None
    per: Unit
    units: int
    """Files, studies or patients with a prediction."""


def score(job: Job, source: Source, model: Model, out: str | None, per: Unit) -> ScoreResult:
    manifest, task, files = model.manifest, model.manifest.task, identify(job, source)
    if per != "image":
        files, _ = compute_files(job, files, [], "Decoding")
        units = unit_names(job.store, as_ingested(job.store, files, source.holds), per)
    files, counts = compute_files(job, files, manifest.stored_steps(), "Scoring")
    predicted = job.store[manifest.predictions().table].find(files["image_id"], PREDICTED)
    table = scores_file(model, files, predicted)
    rows = table if per == "image" else _pool(model, table, per, units)
    if out is not None:
        write_table(rows, out)
    job.outcome.update(model=model.name)
    called = task.positives(task.targets(rows["label"].drop_null()))
    return ScoreResult(
        **vars(counts),
        model=model.name,
        labels=dict(zip(model.classes, called.sum(axis=0).tolist(), strict=True)),
        seen=len(table.filter(pc.field("part").isin(["train", "validation"]))),
        unfamiliar=pc.sum(table["unfamiliar"], min_count=0).as_py(),
        out=out,
        per=per,
        units=len(called),
    )


def _pool(model: Model, table: pa.Table, per: Unit, units: Values) -> pa.Table:
    """A row for each unit, from the mean probabilities of its distinct images.

    A file with no known unit stands alone under its path, and so does each refused file.
    """
    scored = table["label"].is_valid()
    table = table.add_column(0, per, pc.coalesce(pc.if_else(scored, units, None), table["path"]))
    images = table.filter(scored)
    pairs = ranks(images[per]) * len(images) + ranks(images["image_id"])
    images = images.take(np.unique(pairs, return_index=True)[1])
    names, unit = pc.unique(images[per]).sort(), ranks(images[per])
    columns = [f"p_{name}" for name in model.classes]
    probabilities = pooled(np.column_stack([images[c].to_numpy() for c in columns]), unit)
    task, predicted = model.manifest.task, model.manifest.fusion().predicted(probabilities)
    closest = np.full(len(names), len(_PARTS) - 1)
    np.minimum.at(closest, unit, positions(images["part"], _PARTS))
    rows = {
        per: names,
        "images": np.bincount(unit, minlength=len(names)),
        "model": pa.repeat(model.name, len(names)),
        "label": task.labels(predicted),
        "confidence": task.confidence(probabilities, predicted).astype(np.float32),
        **dict(zip(columns, probabilities.T, strict=True)),
        "part": _PARTS.take(closest),
        "error": pa.nulls(len(names), pa.string()),
        "unfamiliar": images.group_by(per).aggregate([("unfamiliar", "any")]).sort_by(per)[1],
    }
    refused = table.filter(pc.invert(scored)).select([per, "model", "error"])
    return pa.concat_tables([pa.table(rows), refused], promote_options="default")
