"""The verbs that look into a store, or take features and models out of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from cxrflow.graph.builtin import KEPT_SIZE
from cxrflow.graph.compute import compute_all
from cxrflow.graph.step import Step
from cxrflow.locations import Location
from cxrflow.options import (
    EXECUTION,
    Device,
    Execution,
    Precision,
    SplitConfig,
    accepts,
    keywords,
    listed,
    split_config_of,
)
from cxrflow.store.catalogue import find_table, read_features
from cxrflow.store.sql.query import query
from cxrflow.tabular import output_path, write_table
from cxrflow.workspace.base import Base

if TYPE_CHECKING:
    from lancedb.table import Table

    from cxrflow.data.layouts.spec import LayoutInfo
    from cxrflow.evaluation.ablate import Ablation
    from cxrflow.exchange.torch_dataset import TorchDataset
    from cxrflow.explain.explanation import Explanation
    from cxrflow.explain.similar import Neighbour
    from cxrflow.models.model import Model


class Reads(Base):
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

    def table(self, name: str) -> Table:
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
    ) -> TorchDataset:
        """For a DataLoader: ``pixels``, feature sets, ``STEP.COLUMN``, ``findings``, ``label``."""
        from cxrflow.data.datasets import require_dataset
        from cxrflow.exchange.selection import select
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
        from cxrflow.models.model import find_model

        return replace(
            find_model(self.store, name), execution=Execution("inline", device, precision)
        )

    def explain(
        self,
        image: Location,
        *,
        model: str,
        label: str | None = None,
        out: Location = "explanation.png",
        device: Device = "auto",
        code: str | Sequence[str] = (),
    ) -> Explanation:
        """Draw a class's heat map, and list the training images that support the prediction."""
        from cxrflow.explain.explanation import explain
        from cxrflow.models import steps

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
    ) -> list[Neighbour]:
        """The stored images nearest to an id or a file; ``where`` filters on labels and images."""
        from cxrflow.explain.similar import similar
        from cxrflow.models import steps

        steps.load_code(code)
        inline = Execution("inline", device)
        return similar(self.store, image, features=features, k=k, where=where, execution=inline)

    def ablate(self, model: str) -> list[Ablation]:
        """Ablate a model's members, networks and scales, from cached features."""
        from cxrflow.evaluation import ablate
        from cxrflow.models.model import find_model

        return ablate.ablate(find_model(self.store, model))

    def show(self, image: Location) -> dict[str, Any]:
        """All that is stored on the image with this id, start of an id, or path."""
        from cxrflow.upkeep import browse

        return browse.show(self.store, image)

    def status(self) -> dict[str, Any]:
        """The store's datasets, feature sets, models and latest runs."""
        from cxrflow.upkeep import browse

        return browse.status(self.store)

    def recipes(self, name: str | None = None) -> list[dict[str, str]]:
        """The name, description and TOML text of each built-in recipe, or of one."""
        from cxrflow.models.recipes.loading import builtin_recipes, load_recipe, recipe_file

        files = builtin_recipes() if name is None else {name: recipe_file(name)}
        return [
            {"name": key, "description": load_recipe(key).description, "toml": file.read_text()}
            for key, file in files.items()
        ]

    def layouts(self) -> list[LayoutInfo]:
        """The built-in layouts: how each published dataset names its files and tables."""
        from cxrflow.data.layouts.spec import list_layouts

        return list_layouts()
