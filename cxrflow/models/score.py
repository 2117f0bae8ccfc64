"""Predict the images of a source that a model has not predicted yet."""

from dataclasses import dataclass

import pyarrow.compute as pc

from cxrflow.data.images import counts as count_values
from cxrflow.data.sources.files import Source, identify
from cxrflow.graph.job import Job
from cxrflow.models.extract import Counts, compute_files
from cxrflow.models.model import Model, scores_file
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


def score(job: Job, source: Source, model: Model, out: str | None) -> ScoreResult:
    manifest = model.manifest
    files, counts = compute_files(job, identify(job, source), manifest.stored_steps(), "Scoring")
    predicted = job.store[manifest.predictions().table].find(files["image_id"], PREDICTED)
    table = scores_file(model, files, predicted)
    if out is not None:
        write_table(table, out)
    job.outcome.update(model=model.name)
    labels = count_values(table["label"])
    return ScoreResult(
        **vars(counts),
        model=model.name,
        labels={name: labels.get(name, 0) for name in model.classes},
        seen=len(table.filter(pc.field("part").isin(["train", "validation"]))),
        unfamiliar=pc.sum(table["unfamiliar"], min_count=0).as_py(),
        out=out,
    )
