"""The Python API: every verb of the CLI, on one store."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cxrflow.data import ingest
from cxrflow.data.datasets import require_dataset
from cxrflow.data.ingest import IngestResult
from cxrflow.data.layouts.spec import LayoutInfo, list_layouts
from cxrflow.data.sources.files import Source
from cxrflow.errors import CxrflowError
from cxrflow.evaluation import ablate
from cxrflow.evaluation.ablate import Ablation
from cxrflow.evaluation.evaluate import evaluate
from cxrflow.evaluation.records import Evaluation, TrainResult
from cxrflow.exchange import importing
from cxrflow.exchange.importing import Imported
from cxrflow.exchange.selection import select
from cxrflow.graph.builtin import KEPT_SIZE
from cxrflow.graph.compute import compute_all
from cxrflow.graph.job import Job, running
from cxrflow.graph.stage import WorkerCache
from cxrflow.graph.step import Step
from cxrflow.graph.user.definition import UserStep
from cxrflow.imaging.formats import PREPROCESSING_VERSION
from cxrflow.locations import Location, absolute, is_file, local_copy, write_bytes
from cxrflow.models import bundle, extract, score, steps
from cxrflow.models.bundle import Moved
from cxrflow.models.extract import ExtractResult
from cxrflow.models.model import Model, find_model, stored_models
from cxrflow.models.publishing import ThresholdResult, set_threshold
from cxrflow.models.recipes.loading import builtin_recipes, load_recipe, recipe_file
from cxrflow.models.score import ScoreResult
from cxrflow.models.steps import ComputeResult
from cxrflow.models.training import train
from cxrflow.models.training.resolved import Request, bind
from cxrflow.models.training.train import Trained
from cxrflow.nets.backbone import Backbone
from cxrflow.options import (
    AUDIT,
    EXECUTION,
    LABELS,
    REPORTING,
    TRAINING,
    Device,
    Execution,
    Precision,
    Reporting,
    SplitConfig,
    accepts,
    given_for,
    keywords,
    label_options_of,
    listed,
    reporting_of,
    split_config_of,
)
from cxrflow.progress import Progress
from cxrflow.store.catalogue import check_name, find_table, read_features
from cxrflow.store.directory import Store
from cxrflow.store.models import check_model_name
from cxrflow.store.runs import recorded
from cxrflow.store.sql.query import query
from cxrflow.tabular import output_path, write_table
from cxrflow.upkeep import browse, cleanup
from cxrflow.upkeep.cleanup import Cleaned
from cxrflow.upkeep.forget import Erasure, Whom, finish_erasure, forget, plan_erasure
from cxrflow.upkeep.repair import repair as repair_store
from cxrflow.upkeep.verify import Verdict, verify

if TYPE_CHECKING:
    from lancedb.table import Table

    from cxrflow.commands.submit import Submitted
    from cxrflow.exchange.torch_dataset import TorchDataset
    from cxrflow.explain.explanation import Explanation
    from cxrflow.explain.similar import Neighbour


class Workspace:
    """A store and the jobs that work on it. Get one from ``cxrflow.open``."""

    def __init__(self, store: Location, *, progress: bool = True) -> None:
        self.store = Store(store)
        self._progress = Progress(progress)
        self._cache = WorkerCache()

    def __repr__(self) -> str:
        return f"cxrflow.open({self.store.root!r})"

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
        check_name(name)
        self.store.require()
        with self._job("import-features", {}, {"name": name, "column": column}) as job:
            return importing.import_features(job, name, file, column)

    @accepts(TRAINING, AUDIT, EXECUTION)
    def train(self, dataset: str, **options: Any) -> TrainResult:
        """Fit and test a recipe on a dataset, then predict all of its images."""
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
        if {label is None, sensitivity is None} != {clear}:
            raise CxrflowError("Give both --class and --sensitivity, or else --clear alone.")
        stored = find_model(self.store, model)
        given = {"model": model, "label": label, "sensitivity": sensitivity, "clear": clear or None}
        with self._job("threshold", options, given) as job:
            return set_threshold(job, stored, label, sensitivity)

    def explain(
        self,
        image: Location,
        *,
        model: str,
        label: str | None = None,
        out: Location = "explanation.png",
        device: Device = "auto",
        code: str | Sequence[str] = (),
    ) -> "Explanation":
        """Draw a class's heat map, and list the training images that support the prediction."""
        from cxrflow.explain.explanation import explain

        steps.load_code(code)
        return explain(self.model(model, device=device), image, label, out)

    def similar(
        self,
        image: Location,
        *,
        features: str | None = None,
        k: int = 10,
        where: str | None = None,
        device: Device = "auto",
        code: str | Sequence[str] = (),
    ) -> list["Neighbour"]:
        """The stored images nearest to an id or a file; ``where`` filters on labels and images."""
        from cxrflow.explain.similar import similar

        steps.load_code(code)
        inline = Execution("inline", device)
        return similar(self.store, image, features=features, k=k, where=where, execution=inline)

    def submit(
        self,
        address: str,
        *,
        job_file: Location | None = None,
        arguments: Sequence[str] = (),
        wait: bool = True,
    ) -> "Submitted":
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
        return read_features(self.store, name, listed(ids))

    def table(self, name: str) -> "Table":
        """The LanceDB table of a feature set or a step, to read and to search."""
        return self.store.in_lancedb(find_table(self.store, name))

    @accepts(keywords(SplitConfig, "where", "findings", "uncertain", "blank"), EXECUTION)
    def torch_dataset(
        self,
        dataset: str,
        *,
        columns: str | Sequence[str] = ("pixels", "findings"),
        size: int = KEPT_SIZE,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        **options: Any,
    ) -> "TorchDataset":
        """For a DataLoader: ``pixels``, feature sets, ``STEP.COLUMN``, ``findings``, ``label``."""
        from cxrflow.exchange.torch_dataset import TorchDataset

        def compute(files: pa.Table, lacking: list[Step]) -> None:
            with self._job("extract", options, {"dataset": dataset, "columns": columns}) as job:
                compute_all(job, files, lacking, "Computing")

        require_dataset(self.store, dataset)
        self._finish_erasure()
        protocol = split_config_of(options)
        chosen = select(self.store, dataset, listed(columns), size, protocol, compute)
        return TorchDataset(chosen, transform)

    def model(self, name: str, *, device: Device = "auto", precision: Precision = "auto") -> Model:
        """``NAME@N``, or what was last trained under ``NAME``, for predictions in this process."""
        return replace(
            find_model(self.store, name), execution=Execution("inline", device, precision)
        )

    def ablate(self, model: str) -> list[Ablation]:
        """Ablate a model's members, networks and scales, from cached features."""
        return ablate.ablate(find_model(self.store, model))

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

    def layouts(self) -> list[LayoutInfo]:
        """The built-in layouts: how each published dataset names its files and tables."""
        return list_layouts()

    def verify(self, *, repair: bool = False) -> Verdict:
        """Read the whole store for damage. ``repair`` drops what is damaged and can be rebuilt."""
        if not repair:
            return verify(self.store)
        self.store.require()
        with self._running(Execution("inline"), "repair", {}, exclusive=True) as job:
            return repair_store(job)

    def compact(self, *, purge: bool = False) -> Cleaned:
        """Merge small files and refresh indexes. ``purge`` frees all old versions at once."""
        with self._upkeep("compact", {"purge": purge}, exclusive=purge):
            before = self.store.size()
            if not purge or finish_erasure(self.store) is None:
                cleanup.compact(self.store, purge)
            return Cleaned(before, self.store.size(), [])

    def remove(
        self,
        *,
        model: str | Sequence[str] = (),
        features: str | Sequence[str] = (),
        step: str | Sequence[str] = (),
        pixels: bool = False,
        unused: bool = False,
    ) -> Cleaned:
        """Delete model versions, features, steps, cached pixels, or all that nothing uses."""
        given = {"model": model, "features": features, "pixels": pixels, "unused": unused}
        with self._upkeep("remove", given | {"step": step}, exclusive=True):
            names: list[str] = listed(features)
            names += listed(step)
            before = self.store.size()
            removed = cleanup.remove(self.store, listed(model), names, pixels, unused)
            finish_erasure(self.store)
            return Cleaned(before, self.store.size(), removed)

    def forget(
        self,
        *images: Location,
        patient: str | None = None,
        dataset: str | None = None,
        issuer: str | None = None,
        yes: bool = False,
    ) -> Erasure:
        """Erase images or a patient for good. Without ``yes``, only say what would go."""
        whom = Whom([str(image) for image in images], patient, dataset, issuer)
        if not yes:
            return plan_erasure(self.store, whom)
        # The run's record must not name whom it erased, even in an error.
        with self._upkeep("forget", {}, exclusive=True) as run:
            run["error"] = None
            return forget(self.store, whom)

    def export(self, model: str, file: Location) -> Moved:
        """Write a model as one file, with no path or patient id in it."""
        return bundle.export_model(find_model(self.store, model), file)

    def import_(self, file: Location, *, name: str | None = None) -> Moved:
        """Add an exported model to this store."""
        if name is not None:
            check_model_name(name)
        with local_copy(absolute(file)) as path:
            index = bundle.read_index(path)
            with self._job("import", {}, {"file": file, "name": name}) as job:
                model, threshold_error = bundle.import_model(job, path, index, name)
                return Moved(model.name, str(file), threshold_error)

    def _images(self, source: Location | None, dataset: str | None) -> Source | str:
        if source is not None and dataset is None:
            return Source.find(source)
        if dataset is None or source is not None:
            raise CxrflowError("Give either a SOURCE or the --dataset of one that was ingested.")
        require_dataset(self.store, dataset)
        return dataset

    def _tested(self, job: Job, trained: Trained, options: Mapping[str, Any]) -> TrainResult:
        model = find_model(self.store, trained.model)
        [found] = evaluate(job, [model], None, Reporting(audit=reporting_of(options).audit))
        return TrainResult(
            **vars(trained), metrics=found.metrics, audit=found.audit, report=found.report
        )

    def _upkeep(
        self, command: str, given: Mapping[str, Any], exclusive: bool
    ) -> AbstractContextManager[dict[str, Any]]:
        self.store.require()
        if not exclusive:
            self._finish_erasure()
        return recorded(self.store, command, given, exclusive)

    def _job(
        self, command: str, options: Mapping[str, Any], given: Mapping[str, Any]
    ) -> AbstractContextManager[Job]:
        arguments = {k: v for k, v in {**given, **options}.items() if v is not None}
        steps.load_code(options.get("code") or ())
        self._finish_erasure()
        return self._running(Execution(**given_for(Execution, options)), command, arguments)

    def _running(
        self, execution: Execution, command: str, given: Mapping[str, Any], exclusive: bool = False
    ) -> AbstractContextManager[Job]:
        shared = self._progress, self._cache, self._steps_in_use
        return running(self.store, execution, *shared, command, given, exclusive)

    def _steps_in_use(self) -> list[list[Step]]:
        models = [model.manifest for model in stored_models(self.store)]
        scoring = [m.stored_steps() for m in models if m.preprocessing == PREPROCESSING_VERSION]
        return scoring + [[step] for step in extract.extracted_steps(self.store).values()]

    def _finish_erasure(self) -> None:
        """No job may use images that an interrupted ``forget`` has yet to erase."""
        if self.store.exists() and self.store.erasure.pending() is not None:
            with recorded(self.store, "forget", {}, exclusive=True) as run:
                run["error"] = None
                self._progress.note("Finishing an interrupted `forget`")
                finish_erasure(self.store)
