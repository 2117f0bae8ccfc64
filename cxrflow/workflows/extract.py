"""Store frozen pooled features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import Tap
from cxrflow.store import schemas
from cxrflow.workflows import datasets, steps
from cxrflow.workflows.backbones import feature_shape, stored_backbone
from cxrflow.workflows.compute import compute
from cxrflow.workflows.files import ImageFiles, Source, identify
from cxrflow.workflows.job import Job
from cxrflow.workflows.steps import Step


@dataclass(frozen=True)
class Counts:
    """``computed`` and ``cached`` count distinct images; ``refused`` and ``skipped``, files."""

    computed: int
    cached: int
    refused: int
    skipped: int
    refusals: list[dict[str, str]]


@dataclass(frozen=True)
class ExtractResult(Counts):
    feature_sets: dict[str, str]
    """The table behind each name."""


def backbone_steps(job: Job, backbones: Sequence[str]) -> dict[str, Step]:
    """The pooled features of each ``BACKBONE`` or ``BACKBONE=FILE``, by feature set name."""
    if not backbones:
        raise CxrflowError("Name at least one backbone, such as --backbone resnet50.")
    named = {}
    for text in backbones:
        name, _, file = text.partition("=")
        backbone = stored_backbone(job, name, file or None)
        shape = feature_shape(job.store, backbone.weights, Tap(), backbone.size)
        named[backbone.name] = steps.features(backbone.weights, Tap(), backbone.size, shape)
    return named


def extract(job: Job, images: Source | str, named: Mapping[str, Step]) -> ExtractResult:
    """Extract from a source, or from the dataset of that name."""
    if isinstance(images, Source):
        files = identify(job, images)
    else:
        files = ImageFiles.of_rows(datasets.read_entries(job.store, images))
    tables = {name: step.name for name, step in named.items()}
    known = job.store[schemas.FEATURE_SETS].read().to_pylist()
    rows = [{"name": name, "table_name": table} for name, table in tables.items()]
    job.store[schemas.FEATURE_SETS].upsert([row for row in rows if row not in known])
    _, counts = compute_files(job, files, list(named.values()), "Extracting")
    job.outcome.update(feature_sets=list(tables))
    return ExtractResult(**vars(counts), feature_sets=tables)


def compute_files(
    job: Job, files: ImageFiles, wanted: Sequence[Step], title: str
) -> tuple[ImageFiles, Counts]:
    """Compute ``wanted`` for some files; returns them with their refusals, and the counts."""
    kept = [steps.pixels()] if job.execution.pixels else []
    paths = files.by_id()
    work = compute(job, paths, [*kept, *wanted], title)
    files = files.after(work)
    computed, refused = len(work.computed), files.refused()
    cached = len(paths) - computed - len(work.refused)
    job.outcome.update(computed=computed, cached=cached, refused=len(refused))
    return files, Counts(computed, cached, len(refused), files.skipped, refused)
