"""Store frozen pooled features."""

from collections.abc import Sequence
from dataclasses import dataclass

from cxrflow.data import datasets
from cxrflow.data.images import ImageSet
from cxrflow.data.sources.files import Source, identify
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.models.backbones import Backbone, stored_backbone
from cxrflow.store import catalogue
from cxrflow.store.directory import Store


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


def extract(job: Job, images: Source | str, backbones: Sequence[str]) -> ExtractResult:
    """Extract from a source or a dataset, with each ``BACKBONE`` or ``BACKBONE=FILE``."""
    if not backbones:
        raise CxrflowError("Name at least one backbone, such as --backbone resnet50.")
    wanted, rows = [], []
    for text in backbones:
        name, _, file = text.partition("=")
        backbone = stored_backbone(job, name, file or None)
        wanted.append(backbone.pooled(job.store))
        rows.append(vars(backbone) | {"table_name": wanted[-1].name})
    if isinstance(images, Source):
        files = identify(job, images)
    else:
        files = datasets.read_dataset(job.store, images)
    catalogue.name_extracted(job.store, rows)
    _, counts = compute_files(job, files, wanted, "Extracting")
    tables = {row["name"]: row["table_name"] for row in rows}
    job.outcome.update(feature_sets=list(tables))
    return ExtractResult(**vars(counts), feature_sets=tables)


def extracted_steps(store: Store) -> dict[str, Step]:
    """The step behind each extracted feature set."""
    rows = catalogue.extracted_sets(store).items()
    return {name: Backbone(name, row["weights"], row["size"]).pooled(store) for name, row in rows}


def compute_files(
    job: Job, files: ImageSet, wanted: Sequence[Step], title: str
) -> tuple[ImageSet, Counts]:
    """Compute ``wanted`` for some files; returns them with their refusals, and the counts."""
    paths = files.paths()
    work = compute(job, paths, wanted, title)
    files = files.refusing(work.refused)
    computed, refused = work.computed, files.refusals()
    cached = len(paths) - computed - len(work.refused)
    job.outcome.update(computed=computed, cached=cached, refused=len(refused))
    return files, Counts(computed, cached, len(refused), files.skipped, refused)
