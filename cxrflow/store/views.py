"""The SQL views, defined over Lance tables that DuckDB scans in place."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import duckdb

from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.feature_sets import feature_sets
from cxrflow.store.runs import read_runs
from cxrflow.store.schemas import TableSpec

_LABEL_COLUMNS = ("dataset", "image_id", "label", "patient_id", "path", "findings", "part")


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Views:
    """Defines views on a connection one by one, so that a query opens only the tables it needs."""

    def __init__(self, store: Store, connection: duckdb.DuckDBPyConnection) -> None:
        self._store, self._connection = store, connection
        self._definitions: dict[str, Callable[[], str]] = {
            "files": self._files,
            "images": self._images,
            "datasets": self._datasets,
            "labels": self._labels,
            "patients": self._patients,
            "unmatched": lambda: f"from {self._scan(schemas.UNMATCHED)}",
            "copies": self._copies,
            "splits": lambda: self._by_split(schemas.SPLITS),
            "left_out": lambda: self._by_split(schemas.LEFT_OUT),
            "predictions": self._predictions,
            "member_scores": self._member_scores,
            "codes": self._codes,
            "curves": self._curves,
            "feature_sets": lambda: f"from {self._register('feature_sets', feature_sets(store))}",
            "models": self._model_facts,
            "evaluations": self._evaluations,
            "runs": lambda: f"from {self._register('runs', read_runs(store))}",
        }
        self.names = list(self._definitions)

    def define(self, name: str) -> None:
        """Make a view, or a per-image table under its own name, available to queries."""
        if name in self._definitions:
            self._connection.execute(f"create view {name} as {self._definitions[name]()}")
        elif (dataset := self._store.dataset(name)) is not None:
            self._connection.register(name, dataset)

    def _register(self, name: str, rows: object) -> str:
        # Raw tables go in a catalog of their own, so that `show tables` lists the views alone.
        self._connection.execute("attach if not exists ':memory:' as raw; use raw")
        self._connection.from_arrow(rows).create_view(name)
        self._connection.execute("use memory")
        return f"raw.{_identifier(name)}"

    def _scan(self, spec: TableSpec, name: str | None = None) -> str:
        """The SQL name of a stored table; ``spec`` stands in, empty, if it was never written."""
        dataset = self._store.dataset(name or spec.name)
        rows = spec.schema.empty_table() if dataset is None else dataset
        return self._register(name or spec.name, rows)

    def _union(self, spec: TableSpec, tables: Iterable[tuple[dict[str, str], str]]) -> str:
        """Tables of one layout, stacked, each with constant columns in front."""
        return " union all by name ".join(
            f"select {', '.join(f'{_text(v)} as {k}' for k, v in constants.items())}, * "
            f"from {self._scan(spec, name)}"
            for constants, name in tables
        )

    @cached_property
    def _models(self) -> list[dict[str, Any]]:
        return self._store[schemas.MODELS].read().to_pylist()

    def _files(self) -> str:
        return f"""
            select path, f.image_id,
                case when coalesce(f.error, i.error) is not null then 'refused'
                     when i.image_id is null then 'pending' else 'ok' end as status,
                coalesce(f.error, i.error) as error, size
            from {self._scan(schemas.FILES)} f
            left join {self._scan(schemas.IMAGES)} i on f.image_id = i.image_id"""

    def _images(self) -> str:
        return f"""
            select * exclude (signature, error, decoder, preprocessing)
            from {self._scan(schemas.IMAGES)} where error is null"""

    def _datasets(self) -> str:
        return f"""
            select dataset, count(path) as files, count(distinct image_id) as images,
                count(distinct patient_id) as patients, any_value(sources) as sources
            from (select dataset, list(source order by source) as sources
                  from {self._scan(schemas.SOURCES)} group by 1)
            left join {self._scan(schemas.ENTRIES)} using (dataset) group by 1"""

    def _labels(self) -> str:
        sources = self._store[schemas.SOURCES].read(columns=["columns"])["columns"].to_pylist()
        taken, extra = set(_LABEL_COLUMNS), ""
        for header in dict.fromkeys(header for headers in sources for header in headers):
            name = header
            while not name or name.lower() in taken:
                name = f"table_{name}"
            taken.add(name.lower())
            pointer = "/" + header.replace("~", "~0").replace("/", "~1")
            extra += f", json_extract_string(e.columns, {_text(pointer)}) as {_identifier(name)}"
        return f"""
            select dataset, image_id, array_to_string(findings, '|') as label, patient_id, path,
                findings, part {extra}
            from {self._scan(schemas.ENTRIES)} e where len(findings) > 0"""

    def _patients(self) -> str:
        return f"""
            select distinct dataset, image_id, patient_id
            from {self._scan(schemas.ENTRIES)} where patient_id is not null"""

    def _copies(self) -> str:
        return f"""
            select dataset, image_id, copy_id
            from {self._scan(schemas.DATASETS)} join {self._scan(schemas.COPIES)}
                on copies_of = images"""

    def _model_facts(self) -> str:
        return f"""
            select * exclude (trainings, tables, artifacts),
                split in (from {self._scan(schemas.FORGOTTEN_SPLITS)}) as needs_retraining
            from {self._scan(schemas.MODELS)}"""

    def _evaluations(self) -> str:
        return f"""
            select model, dataset, {_text(self._store.root + "/")} || report as report,
                result, created
            from {self._scan(schemas.EVALUATIONS)}"""

    def _by_split(self, spec: TableSpec) -> str:
        return f"""
            select m.model, s.* exclude (split)
            from {self._scan(schemas.MODELS)} m join {self._scan(spec)} s using (split)"""

    def _predictions(self) -> str:
        tables = [
            ({"model": model["model"], "split": model["split"]}, model["predictions_table"])
            for model in self._models
        ]
        stacked = self._union(
            schemas.predictions_table(""), tables or [({"model": "", "split": ""}, "predictions")]
        )
        return f"""
            select model, p.image_id, p.label, confidence, probabilities,
                coalesce(s.part, 'new') as part, unfamiliar, precision
            from ({stacked}) p
            left join (from {self._scan(schemas.SPLITS)} where repeat = 0 and fold = 0) s
                on p.split = s.split and p.image_id = s.image_id"""

    def _members(self, spec: TableSpec, prefix: str = "") -> str:
        tables = [
            ({"model": model["model"], "member": member["member"]}, member["scores_table"])
            for model in self._models
            for member in model["members"]
            if member["scores_table"].startswith(prefix)
        ]
        return self._union(spec, tables or [({"model": "", "member": ""}, spec.name)])

    def _member_scores(self) -> str:
        stacked = self._members(schemas.scores_table(""))
        return f"select model, member, image_id, scores from ({stacked})"

    def _codes(self) -> str:
        spec = schemas.codes_table("")
        return f"""
            select model, member, image_id, atom_ids, coefficients, scores as class_sums
            from ({self._members(spec, prefix=spec.name)})"""

    def _curves(self) -> str:
        return f"""
            select * exclude (training)
            from (select model, unnest(trainings, recursive := true)
                  from {self._scan(schemas.MODELS)})
            join {self._scan(schemas.CURVES)} using (training)"""
