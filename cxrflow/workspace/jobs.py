"""The verbs that compute and store."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cxrflow.errors import CxrflowError
from cxrflow.graph.job import Job
from cxrflow.locations import Location, is_file, write_bytes
from cxrflow.options import (
    AUDIT,
    EXECUTION,
    LABELS,
    REPORTING,
    TRAINING,
    Reporting,
    accepts,
    keywords,
    label_options_of,
    listed,
    reporting_of,
)
from cxrflow.store.catalogue import check_name
from cxrflow.tabular import output_path
from cxrflow.workspace.base import Base

if TYPE_CHECKING:
    from cxrflow.commands.submit import Submitted
    from cxrflow.data.ingest import IngestResult
    from cxrflow.data.sources.files import Source
    from cxrflow.evaluation.records import Evaluation, TrainResult
    from cxrflow.exchange.importing import Imported
    from cxrflow.graph.user.definition import UserStep
    from cxrflow.models.extract import ExtractResult
    from cxrflow.models.publishing import ThresholdResult
    from cxrflow.models.score import ScoreResult
    from cxrflow.models.steps import ComputeResult
    from cxrflow.models.training.train import Trained
    from cxrflow.nets.backbone import Backbone


class Jobs(Base):
    @accepts(TRAINING, AUDIT, EXECUTION)
    def demo(self, *, name: str = "demo", **options: Any) -> TrainResult:
        """``run`` on synthetic chest phantoms with planted findings, kept inside the store."""
        from cxrflow.data.phantoms import DEMO_DATASET, write_phantoms

        self.store.create()
        folder = f"{self.store.root}/{DEMO_DATASET}"
        with tempfile.TemporaryDirectory() as drawn:
            write_phantoms(Path(drawn))
            for file in Path(drawn).rglob("*.png"):
                if not is_file(place := f"{folder}/{file.relative_to(drawn)}"):
                    write_bytes(place, file.read_bytes())
        return self.run(folder, name=name, **options)

    @accepts(TRAINING, AUDIT, LABELS, EXECUTION)
    def run(self, source: Location, *, dataset: str | None = None, **options: Any) -> TrainResult:
        """``ingest`` and ``train`` in one job."""
        from cxrflow.data import ingest
        from cxrflow.data.sources.files import Source
        from cxrflow.models.training import train
        from cxrflow.models.training.resolved import Request, bind

        request = Request.checked(options)
        found, labels = Source.find(source), label_options_of(options)
        given = {"source": found.path, "recipe": request.recipe_name, "dataset": dataset}
        with self._job("run", options, given) as job:
            resolved = bind(job, request.recipe)
            scan = ingest.scan(job, found, dataset, labels, options.get("reset_labels", False))
            ingested = ingest.register(job, scan, train.preview(job, request, resolved, scan))
            trained = train.train(job, ingested.dataset, request, resolved)
            return replace(self._tested(job, trained, options), ingest=ingested)

    @accepts(LABELS, EXECUTION)
    def ingest(
        self, source: Location, *, dataset: str | None = None, **options: Any
    ) -> IngestResult:
        """Register the images and labels of a folder or file as a dataset."""
        from cxrflow.data import ingest
        from cxrflow.data.sources.files import Source

        found, labels = Source.find(source), label_options_of(options)
        with self._job("ingest", options, {"source": found.path, "dataset": dataset}) as job:
            scan = ingest.scan(job, found, dataset, labels, options.get("reset_labels", False))
            return ingest.register(job, scan)

    @accepts(EXECUTION)
    def extract(
        self,
        source: Location | None = None,
        *,
        backbone: str | Backbone | Sequence[str | Backbone],
        dataset: str | None = None,
        size: int | None = None,
        where: str | None = None,
        **options: Any,
    ) -> ExtractResult:
        """Store each backbone's pooled features for a source, or for an ingested dataset."""
        from cxrflow.models import extract

        images = self._images(source, dataset)
        backbones: list[Any] = listed(backbone)
        names = [getattr(given, "name", given) for given in backbones]
        given = {"source": source, "dataset": dataset, "backbone": names}
        with self._job("extract", options, given | {"size": size, "where": where}) as job:
            return extract.extract(job, images, backbones, size, where)

    @accepts(EXECUTION)
    def compute(
        self,
        step: UserStep | str,
        source: Location | None = None,
        *,
        dataset: str | None = None,
        where: str | None = None,
        **options: Any,
    ) -> ComputeResult:
        """Run a step, or ``FILE.py:NAME``, on a source, a dataset, or else every stored image."""
        from cxrflow.models import steps

        chosen, images = steps.given_step(step), None
        if source is None and dataset is None:
            self.store.require()
        else:
            images = self._images(source, dataset)
        given = {"step": chosen.name, "source": source, "dataset": dataset, "where": where}
        with self._job("compute", options, given) as job:
            return steps.compute_step(job, chosen, images, where)

    def import_features(self, name: str, file: Any, *, column: str | None = None) -> Imported:
        """Add vectors by ``image_id`` or ``path``, from Parquet, .npz, a table or a dict."""
        from cxrflow.exchange import importing

        check_name(name)
        self.store.require()
        with self._job("import-features", {}, {"name": name, "column": column}) as job:
            return importing.import_features(job, name, file, column)

    @accepts(TRAINING, AUDIT, EXECUTION)
    def train(self, dataset: str, **options: Any) -> TrainResult:
        """Fit and test a recipe on a dataset, then predict all of its images."""
        from cxrflow.data.datasets import require_dataset
        from cxrflow.models.training import train
        from cxrflow.models.training.resolved import Request, bind

        request = Request.checked(options)
        require_dataset(self.store, dataset)
        with self._job(
            "train", options, {"dataset": dataset, "recipe": request.recipe_name}
        ) as job:
            trained = train.train(job, dataset, request, bind(job, request.recipe))
            return self._tested(job, trained, options)

    @accepts(keywords(Reporting, "per"), EXECUTION)
    def score(
        self, source: Location, *, model: str, out: Location | None = None, **options: Any
    ) -> ScoreResult:
        """Predict what is new in a source; ``out`` (.csv, .parquet) gets a row for every file."""
        from cxrflow.data.sources.files import Source
        from cxrflow.models import score
        from cxrflow.models.model import find_model

        stored, path = find_model(self.store, model), output_path(out)
        found, per = Source.find(source), reporting_of(options).per
        with self._job("score", options, {"source": found.path, "model": model, "out": out}) as job:
            return score.score(job, found, stored, path, per)

    @accepts(REPORTING, AUDIT, EXECUTION)
    def evaluate(
        self, model: str, *others: str, dataset: str | None = None, **options: Any
    ) -> Evaluation | list[Evaluation]:
        """Metrics, audit and report: on a model's own test set, or on a dataset's unseen images.

        Several models are compared on the images that none has seen, and give a list.
        """
        from cxrflow.evaluation.evaluate import evaluate
        from cxrflow.models.model import find_model

        models = [find_model(self.store, name) for name in (model, *others)]
        with self._job("evaluate", options, {"model": [model, *others], "dataset": dataset}) as job:
            results = evaluate(job, models, dataset, reporting_of(options))
        return results if others else results[0]

    @accepts(EXECUTION)
    def threshold(
        self,
        model: str,
        *,
        label: str | None = None,
        sensitivity: float | None = None,
        clear: bool = False,
        **options: Any,
    ) -> ThresholdResult:
        """Set a model name's operating point to a target sensitivity, or ``clear`` it."""
        from cxrflow.models.model import find_model
        from cxrflow.models.publishing import set_threshold

        if {label is None, sensitivity is None} != {clear}:
            raise CxrflowError("Give both --class and --sensitivity, or else --clear alone.")
        stored = find_model(self.store, model)
        given = {"model": model, "label": label, "sensitivity": sensitivity, "clear": clear or None}
        with self._job("threshold", options, given) as job:
            return set_threshold(job, stored, label, sensitivity)

    def submit(
        self,
        address: str,
        *,
        job_file: Location | None = None,
        arguments: Sequence[str] = (),
        wait: bool = True,
    ) -> Submitted:
        """Run a job file, or a command's arguments, on a Ray cluster against this store."""
        from cxrflow.commands.submit import submit

        return submit(
            address,
            job_file=job_file,
            arguments=arguments,
            wait=wait,
            store=self.store.root,
            log=self._progress.note,
        )

    def _images(self, source: Location | None, dataset: str | None) -> Source | str:
        from cxrflow.data.datasets import require_dataset
        from cxrflow.data.sources.files import Source

        if source is not None and dataset is None:
            return Source.find(source)
        if dataset is None or source is not None:
            raise CxrflowError("Give either a SOURCE or the --dataset of one that was ingested.")
        require_dataset(self.store, dataset)
        return dataset

    def _tested(self, job: Job, trained: Trained, options: Mapping[str, Any]) -> TrainResult:
        from cxrflow.evaluation.evaluate import evaluate
        from cxrflow.evaluation.records import TrainResult
        from cxrflow.models.model import find_model

        model = find_model(self.store, trained.model)
        [found] = evaluate(job, [model], None, Reporting(audit=reporting_of(options).audit))
        return TrainResult(
            **vars(trained), metrics=found.metrics, audit=found.audit, report=found.report
        )
