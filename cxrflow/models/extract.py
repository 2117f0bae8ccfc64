"""Store frozen pooled features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cxrflow.data.conditions import meeting_among, stored_files
from cxrflow.data.images import ImageSet, among
from cxrflow.data.sources.files import Source, identify
from cxrflow.errors import CxrflowError
from cxrflow.graph.compute import compute
from cxrflow.graph.job import Job
from cxrflow.graph.step import Step
from cxrflow.models.backbones import StoredBackbone, stored_backbone
from cxrflow.nets.backbone import Backbone, backbone_path
from cxrflow.nets.specs import SIZES, is_size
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


def extract(
    job: Job,
    images: Source | str,
    backbones: Sequence[str | Backbone],
    size: int | None = None,
    where: str | None = None,
) -> ExtractResult:
    """Extract from a source or a dataset. A backbone's text may be ``NAME=FILE``."""
    if not backbones:
        raise CxrflowError("Name at least one backbone, such as --backbone resnet50.")
    if size is not None and not is_size(size):
        raise CxrflowError(f"--size is {SIZES}, not {size!r}.")
    chosen: dict[str, StoredBackbone] = {}
    for given in backbones:
        backbone = _sized(job, given, size)
        if chosen.setdefault(backbone.name, backbone) != backbone:
            raise CxrflowError(f"Two backbones are named {backbone.name}. Give each its own name.")
    wanted = {name: backbone.pooled(job.store) for name, backbone in chosen.items()}
    files = chosen_files(job, images, where)
    tables = {name: step.name for name, step in wanted.items()}
    rows = [vars(chosen[name]) | {"table_name": table} for name, table in tables.items()]
    catalogue.name_extracted(job.store, rows)
    _, counts = compute_files(job, files, list(wanted.values()), "Extracting")
    job.outcome.update(feature_sets=list(tables))
    return ExtractResult(**vars(counts), feature_sets=tables)


def _sized(job: Job, given: str | Backbone, size: int | None) -> StoredBackbone:
    """Features at another size than the backbone's own get a name of their own."""
    file = None
    if isinstance(given, str) and backbone_path(given) is None:
        given, _, file = given.partition("=")
    backbone = stored_backbone(job, given, file or None)
    if size is None or size == backbone.size:
        return backbone
    return replace(backbone, name=f"{backbone.name}-{size}px", size=size)


def chosen_files(job: Job, images: Source | str | None, where: str | None) -> ImageSet:
    """The files of a source, of a dataset, or else of the whole store, that meet a condition."""
    files = identify(job, images) if isinstance(images, Source) else stored_files(job.store, images)
    return files if where is None else _meeting(job, files, where)


def _meeting(job: Job, files: ImageSet, where: str) -> ImageSet:
    """The files that meet a condition, and those that could not be read to tell."""
    meeting_among(job.store, files, where)  # A mistake in it shows before the decoding.
    files = files.refusing(compute(job, files.paths(), [], "Decoding").refused)
    met = among(files["image_id"], meeting_among(job.store, files, where))
    return files.filter(met | np.asarray(files["error"].is_valid()))


def extracted_steps(store: Store) -> dict[str, Step]:
    """The step behind each extracted feature set."""
    return {
        name: StoredBackbone(name, row["weights"], row["size"]).pooled(store)
        for name, row in catalogue.extracted_sets(store).items()
    }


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
