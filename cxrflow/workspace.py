"""The Python API: every verb of the CLI, on one store."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.options import (
    IngestOptions,
    JobOptions,
    Location,
    RunOptions,
    TrainOptions,
    check_keywords,
    execution_of,
    label_options_of,
    protocol_of,
)
from cxrflow.progress import Progress
from cxrflow.recipes.loading import builtin_recipes, load_recipe, recipe_file
from cxrflow.store.directory import Store
from cxrflow.store.feature_sets import read_features
from cxrflow.store.models import find_model
from cxrflow.store.sql import query
from cxrflow.tabular import output_path, write_table
from cxrflow.workflows import ablate, browse, extract, ingest, score, train
from cxrflow.workflows.ablate import Ablation
from cxrflow.workflows.blueprint import Request, bind
from cxrflow.workflows.datasets import require_dataset
from cxrflow.workflows.extract import ExtractResult
from cxrflow.workflows.files import Source
from cxrflow.workflows.ingest import IngestResult
from cxrflow.workflows.job import Job, running
from cxrflow.workflows.model import Model
from cxrflow.workflows.score import ScoreResult
from cxrflow.workflows.settings import Device, Execution, Precision
from cxrflow.workflows.train import TrainResult

DEMO_DATASET = "synthetic-phantoms"


class Workspace:
    """A store and the jobs that work on it. Get one from ``cxrflow.open``."""

    def __init__(self, store: Location, *, progress: bool = True) -> None:
        self.store = Store(store)
        self._progress = Progress(progress)

    def __repr__(self) -> str:
        return f"cxrflow.open({str(self.store.root)!r})"

    def demo(
        self, *, recipe: Location = "default", name: str = "demo", **options: Unpack[TrainOptions]
    ) -> TrainResult:
        """``run`` on drawn chest phantoms with planted findings, kept inside the store."""
        from cxrflow.datasets.phantoms import write_phantoms

        check_keywords(options, TrainOptions)
        self.store.create()
        write_phantoms(self.store.root / DEMO_DATASET)
        return self.run(self.store.root / DEMO_DATASET, recipe=recipe, name=name, **options)

    def run(
        self,
        source: Location,
        *,
        recipe: Location = "default",
        name: str | None = None,
        dataset: str | None = None,
        **options: Unpack[RunOptions],
    ) -> TrainResult:
        """``ingest`` and ``train`` in one job."""
        check_keywords(options, RunOptions)
        request, protocol = Request.checked(recipe, options.get("set"), name), protocol_of(options)
        found, labels = Source.find(source), label_options_of(options)
        given = {"source": found.path, "recipe": recipe, "name": name, "dataset": dataset}
        with self._job("run", options, given) as job:
            blueprint = bind(job, request.recipe)
            reset, preview = (
                options.get("reset_labels", False),
                train.preview(job, blueprint, protocol),
            )
            ingested = ingest.ingest(job, found, dataset, labels, reset, preview)
            trained = train.train(job, ingested.dataset, request, blueprint, protocol)
        return replace(trained, ingest=ingested)

    def ingest(
        self, source: Location, *, dataset: str | None = None, **options: Unpack[IngestOptions]
    ) -> IngestResult:
        """Register the images and labels of a folder or file as a dataset."""
        check_keywords(options, IngestOptions)
        found, labels = Source.find(source), label_options_of(options)
        with self._job("ingest", options, {"source": found.path, "dataset": dataset}) as job:
            return ingest.ingest(job, found, dataset, labels, options.get("reset_labels", False))

    def extract(
        self,
        source: Location | None = None,
        *,
        backbone: str | Sequence[str],
        dataset: str | None = None,
        **options: Unpack[JobOptions],
    ) -> ExtractResult:
        """Store each backbone's pooled features for a source, or for an ingested dataset."""
        check_keywords(options, JobOptions)
        images: Source | str
        if source is not None and dataset is None:
            images = Source.find(source)
        elif dataset is not None and source is None:
            require_dataset(self.store, dataset)
            images = dataset
        else:
            raise CxrflowError("Give either a SOURCE or the --dataset of one that was ingested.")
        backbones = [backbone] if isinstance(backbone, str) else list(backbone)
        given = {"source": source, "dataset": dataset, "backbone": backbones}
        with self._job("extract", options, given) as job:
            return extract.extract(job, images, extract.backbone_steps(job, backbones))

    def train(
        self,
        dataset: str,
        *,
        recipe: Location = "default",
        name: str | None = None,
        **options: Unpack[TrainOptions],
    ) -> TrainResult:
        """Fit and test a recipe on a dataset, then predict all of its images."""
        check_keywords(options, TrainOptions)
        request, protocol = Request.checked(recipe, options.get("set"), name), protocol_of(options)
        require_dataset(self.store, dataset)
        with self._job(
            "train", options, {"dataset": dataset, "recipe": recipe, "name": name}
        ) as job:
            return train.train(job, dataset, request, bind(job, request.recipe), protocol)

    def score(
        self,
        source: Location,
        *,
        model: str,
        out: Location | None = None,
        **options: Unpack[JobOptions],
    ) -> ScoreResult:
        """Predict what is new in a source; ``out`` (.csv, .parquet) gets a row for every file."""
        check_keywords(options, JobOptions)
        row, path = find_model(self.store, model), output_path(out)
        found = Source.find(source)
        with self._job("score", options, {"source": found.path, "model": model, "out": out}) as job:
            return score.score(job, found, row, path)

    def query(
        self, sql: str, parameters: Sequence[object] = (), *, out: Location | None = None
    ) -> pa.Table:
        """Run one SELECT over the store's views; each ``?`` takes a parameter."""
        path = output_path(out)
        rows = query(self.store, sql, parameters)
        if path is not None:
            write_table(rows, path)
        return rows

    def features(self, name: str, ids: Sequence[str]) -> np.ndarray:
        """float32 (len(ids), length) from a feature set, in the order of ``ids``."""
        self.store.require()
        return read_features(self.store, name, [ids] if isinstance(ids, str) else ids)

    def model(self, name: str, *, device: Device = "auto", precision: Precision = "auto") -> Model:
        """``NAME@N``, or what was last trained under ``NAME``, for predictions in this process."""
        return Model(self.store, name, Execution("inline", device, precision))

    def ablate(self, model: str) -> list[Ablation]:
        """Test a model's members, networks and scales apart and together, with no network pass."""
        return ablate.ablate(self.store, model)

    def show(self, image: Location) -> dict[str, Any]:
        """All that is stored on the image with this id, start of an id, or path."""
        return browse.show(self.store, image)

    def status(self) -> dict[str, Any]:
        """The store's datasets, feature sets, models and latest runs."""
        return browse.status(self.store)

    def recipes(self, name: str | None = None) -> list[dict[str, str]]:
        """The name, description and TOML text of each built-in recipe, or of one."""
        files = builtin_recipes() if name is None else {name: recipe_file(name)}
        return [
            {"name": key, "description": load_recipe(key).description, "toml": file.read_text()}
            for key, file in files.items()
        ]

    def _job(
        self, command: str, options: Mapping[str, Any], given: Mapping[str, Any]
    ) -> AbstractContextManager[Job]:
        arguments = {k: v for k, v in {**given, **options}.items() if v is not None}
        return running(self.store, execution_of(options), self._progress, command, arguments)
