"""The SQL views, defined over Lance tables that DuckDB scans in place."""

import json
from collections.abc import Callable
from functools import cached_property

import duckdb

from cxrflow.store import schemas, step_tables
from cxrflow.store.catalogue import feature_sets, named_tables, step_listing
from cxrflow.store.directory import Store
from cxrflow.store.runs import read_runs
from cxrflow.store.sql import unions
from cxrflow.store.sql.unions import UnionView
from cxrflow.store.tables.spec import TableSpec

_LABEL_COLUMNS = ("dataset", "image_id", "label", "patient_id", "path", "findings", "part")
_BOX = (
    dict.fromkeys(["finding", "reader"], "varchar")
    | dict.fromkeys(["x", "y", "width", "height"], "double")
    | dict.fromkeys(["grid_width", "grid_height"], "bigint")
)


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def identifier(name: str) -> str:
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
            "findings": self._findings,
            "boxes": self._boxes,
            "patients": self._patients,
            "unmatched": lambda: f"from {self._scan(schemas.UNMATCHED)}",
            "copies": self._copies,
            "splits": lambda: self._by_split(schemas.SPLITS),
            "left_out": lambda: self._by_split(schemas.LEFT_OUT),
            "predictions": self._predictions,
            "member_scores": lambda: self._union(unions.member_scores(store)),
            "codes": lambda: self._union(unions.codes(store)),
            "curves": self._curves,
            "feature_sets": lambda: f"from {self._register('feature_sets', feature_sets(store))}",
            "steps": lambda: f"from {self._register('steps', step_listing(store))}",
            "models": self._model_facts,
            "evaluations": self._evaluations,
            "runs": lambda: f"from {self._register('runs', read_runs(store))}",
        }
        self.names = list(self._definitions)

    def define(self, name: str) -> None:
        """Make a view, or a per-image table under its own name, available to queries."""
        if name in self._definitions:
            self._connection.execute(f"create temporary view {name} as {self._definitions[name]()}")
        elif (table := self._store.stored_table(name)) is not None:
            self._connection.execute(f"create temporary view {name} as {self._scan(table.spec)}")

    @cached_property
    def users(self) -> dict[str, str]:
        """The table behind each feature set and step. None hides a built-in view."""
        tables = named_tables(self._store)
        return {name: table for name, table in tables.items() if name.lower() not in self.names}

    def define_users(self, name: str) -> None:
        """A step's view has its errors too, for the images that have no row."""
        table = self._store.stored_table(stored := self.users[name])
        rows = self._scan(table.spec if table else step_tables.step_table(stored))
        if stored.startswith(step_tables.of_user("").name):
            failed = self._scan(step_tables.errors_of(stored))
            rows = f"""from {rows} union all by name
                       select image_id, error from {failed} anti join {rows} using (image_id)"""
        self._connection.execute(f"create or replace temporary view {identifier(name)} as {rows}")

    def _register(self, name: str, rows: object) -> str:
        # Raw tables go in a catalog of their own, so that `show tables` lists the views alone.
        self._connection.execute("use raw")
        self._connection.from_arrow(rows).create_view(name)
        self._connection.execute("use memory")
        return f"raw.{identifier(name)}"

    def _scan(self, spec: TableSpec, name: str | None = None) -> str:
        """A subquery for a stored table, with the columns of ``spec``: null where it lacks one."""
        dataset, empty = self._store.dataset(name or spec.name), spec.schema.empty_table()
        rows = empty if dataset is None else dataset
        columns = [
            identifier(column)
            if column in rows.schema.names
            else f"null::{self._connection.from_arrow(empty.select([column])).types[0]} as {column}"
            for column in spec.schema.names
        ]
        return f"(select {', '.join(columns)} from {self._register(name or spec.name, rows)})"

    def _union(self, view: UnionView, *hidden: str) -> str:
        """`hidden` names further constants. With no table, an empty one gives the columns."""
        names = (*view.constants, *hidden)
        columns = ", ".join(f"{old} as {new}" for new, old in view.columns.items() if old)
        return " union all ".join(
            f"select {', '.join(f'{_text(constants[n])} as {n}' for n in names)}, {columns} "
            f"from {self._scan(view.layout, table)}"
            for constants, table in view.tables or [(dict.fromkeys(names, ""), view.layout.name)]
        )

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
            extra += f", json_extract_string(e.columns, {_text(pointer)}) as {identifier(name)}"
        return f"""
            select dataset, image_id, array_to_string(findings, '|') as label, patient_id, path,
                findings, part {extra}
            from {self._scan(schemas.ENTRIES)} e
            where len(findings) > 0 or len(negative) > 0 or len(uncertain) > 0 or len(blank) > 0"""

    def _findings(self) -> str:
        # Labels that list what is present deny the other findings that such labels name.
        return f"""
            with entries as (
                select dataset, image_id, findings, negative, uncertain
                from {self._scan(schemas.ENTRIES)}),
            listed as (
                select dataset, list(distinct finding) as names
                from entries, unnest(findings) t(finding) where negative is null group by 1),
            stated as (
                select dataset, image_id, findings as positive, uncertain,
                    coalesce(negative, case when len(findings) > 0 then list_filter(
                        names, lambda name: not list_contains(findings, name)) end) as negative
                from entries left join listed using (dataset))
            select distinct dataset, image_id, unnest(names) as finding, value
            from stated unpivot (names for value in (positive, negative, uncertain))"""

    def _boxes(self) -> str:
        # A box with no grid is in the pixels of the original DICOM file, which a copy may not have.
        grids = ", ".join(
            f"coalesce(grid_{side}, case when format = 'DICOM' then i.{side} end) as grid_{side}"
            for side in ("width", "height")
        )
        return f"""
            select dataset, b.image_id, path, finding, x, y, b.width, b.height, {grids}, reader
            from (select dataset, image_id, path,
                      unnest(from_json(boxes, {_text(json.dumps([_BOX]))}), recursive := true)
                  from {self._scan(schemas.ENTRIES)} where boxes is not null) b
            left join {self._scan(schemas.IMAGES)} i using (image_id)"""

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
        # Grouping shows DuckDB that the join adds no rows, so it is dropped if `part` is not read.
        view = unions.predictions(self._store)
        return f"""
            select model, p.image_id, p.label, confidence, probabilities,
                coalesce(s.part, 'new') as part, unfamiliar, precision
            from ({self._union(view, "split")}) p
            left join (select split, image_id, any_value(part) as part
                       from {self._scan(schemas.SPLITS)} where repeat = 0 and fold = 0
                       group by split, image_id) s
                on p.split = s.split and p.image_id = s.image_id"""

    def _curves(self) -> str:
        return f"""
            select * exclude (training)
            from (select model, unnest(trainings, recursive := true)
                  from {self._scan(schemas.MODELS)})
            join {self._scan(schemas.CURVES)} using (training)"""
