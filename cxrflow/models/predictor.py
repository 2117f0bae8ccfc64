"""A stored model, used from Python."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.images import ImageSet
from cxrflow.data.sources.files import file_row
from cxrflow.data.splits.seen import SavedFit
from cxrflow.engine.contract import Slot, Stage
from cxrflow.engine.inline import InlineEngine
from cxrflow.errors import CxrflowError
from cxrflow.graph import steps
from cxrflow.graph.compute import BATCH_IMAGES
from cxrflow.graph.stage import StagePlan, outcomes, work_batch
from cxrflow.graph.threads import single_threaded
from cxrflow.hardware import usable_cores
from cxrflow.imaging.formats import MAX_FILE_BYTES
from cxrflow.locations import Location
from cxrflow.models.held_out import saved_fit
from cxrflow.models.manifest import Manifest, settings_of
from cxrflow.models.recipes.spec import Dictionary
from cxrflow.models.score import score_table
from cxrflow.options import Execution
from cxrflow.store.directory import Store
from cxrflow.store.models import find_model


class Model:
    """One version of a model. It loads its networks on first use and keeps them."""

    def __init__(self, store: Store, reference: str, execution: Execution) -> None:
        self._store, self._execution = store, execution
        self._row = find_model(store, reference)
        self.manifest = Manifest.load(store, self._row["manifest"])
        self.name: str = self._row["model"]
        self.classes = self.manifest.classes

    def __repr__(self) -> str:
        return f"<Model {self.name}: {', '.join(self.classes)}>"

    def predict(self, paths: Location | Sequence[Location]) -> pa.Table:
        """The columns that ``score`` writes, a row for each path in order. Nothing is stored."""
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = ImageSet.of([_identify(path) for path in listed])
        by_id, final = files.paths(), self._steps[-1]
        work = work_batch(*by_id.to_pydict().values(), self._steps)
        size = max(1, min(BATCH_IMAGES, -(-len(work) // usable_cores())))
        batches = [work.slice(start, size) for start in range(0, len(work), size)]
        engine = InlineEngine(self._execution.device)
        with single_threaded(self._steps):
            results = list(engine.map(lambda slot: self._stage, batches, wants_gpu=True))

        made = [rows[final.name].cast(final.table.schema) for rows in results if final.name in rows]
        predicted = pa.concat_tables([final.table.schema.empty_table(), *made])
        order = pc.index_in(files["image_id"], predicted["image_id"].combine_chunks())
        refused = {image: error for rows in results for image, error in outcomes(rows) if error}
        files = files.refusing(refused)
        return score_table(self._row, files, predicted.take(order), self._fit)

    def dense_codes(self, member: str, ids: Sequence[str]) -> tuple[list[str], np.ndarray]:
        """The image behind each atom, and the ridge codes (len(ids), atoms) of scored images."""
        members = self.manifest.recipe.members
        names = [name for name, m in members.items() if isinstance(m.head, Dictionary)]
        if member not in names:
            fix = f"Use one of {', '.join(names)}" if names else "Its recipe has none"
            raise CxrflowError(f"{self.name} has no dictionary named {member!r}. {fix}.")
        fitted = self.manifest.fitted[member]
        assert fitted.head is not None and fitted.atoms is not None
        worker = steps.Worker(self._store, *self._execution.on(gpu=True))
        settings = settings_of(members[member].head)
        dictionary = steps.StoredDictionary.load(settings, fitted.head, fitted.atoms, worker)
        vectors = self.manifest.vectors(member).rows(self._store, ids).load()
        codes = dictionary.classifier.dense_code(vectors, dictionary.own_atoms(ids))
        return dictionary.atom_ids.to_pylist(), codes

    @cached_property
    def _steps(self) -> list[steps.Step]:
        return steps.in_order([self.manifest.predictions()])

    @cached_property
    def _stage(self) -> Stage:
        plan = StagePlan(
            self._store,
            self._execution,
            tuple(self._steps),
            frozenset(self._steps[-1:]),
            interactive=True,
        )
        return plan(Slot(gpu=self._execution.device != "cpu", cores=usable_cores()))

    @cached_property
    def _fit(self) -> SavedFit:
        return saved_fit(self._store, self.manifest)


def _identify(location: Location) -> dict[str, Any]:
    path = locations.absolute(location)
    row = file_row(path, Path(path).stat().st_size if Path(path).is_file() else MAX_FILE_BYTES, 0)
    return row or {"path": path, "error": "not an image"}
