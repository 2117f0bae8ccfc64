"""Fit a layout to the given tables and files, and let it select an ordinary label table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import counts
from cxrflow.data.labels.columns import Named, choose_columns, headed, quote
from cxrflow.data.labels.records import LabelTable, label_table
from cxrflow.data.labels.tables import TextTable
from cxrflow.data.layouts.spec import Layout, Signature, builtin_layouts
from cxrflow.data.sources.names import folders_of, names_of, stems_of
from cxrflow.errors import CxrflowError
from cxrflow.store.sql.sandbox import select_text

_ORIGIN = ("table_name", "line")
_MOST_FILES = 0.9
_OTHERWISE = "or leave --layout out (`cxrflow layouts` lists what each needs)"


@dataclass(frozen=True)
class LayoutFit:
    """A layout, with the given tables that stand for each of its own."""

    layout: Layout
    tables: dict[str, list[TextTable]]

    @classmethod
    def of(cls, layout: Layout, given: Sequence[TextTable]) -> "LayoutFit":
        tables: dict[str, list[TextTable]] = {name: [] for name in layout.tables}
        for table in given:
            fitting = [name for name, own in layout.tables.items() if not _misfit(own, table)]
            if fitting:
                tables[max(fitting, key=lambda n: len(layout.tables[n].columns))].append(table)
        return cls(layout, tables)

    @property
    def used(self) -> list[TextTable]:
        return [table for tables in self.tables.values() for table in tables]

    @property
    def missing(self) -> list[str]:
        return [n for n, own in self.layout.tables.items() if own.required and not self.tables[n]]

    def check(self, given: Sequence[TextTable]) -> None:
        for name in self.missing:
            own = self.layout.tables[name]
            causes = [f"{t.path} {cause}" for t in given if (cause := _misfit(own, t))]
            raise CxrflowError(
                f"The layout {self.layout.name} does not fit. It needs a table with the columns "
                f"{quote(own.columns)}, and {'; '.join(causes) or 'none was given'}. "
                f"Give that table with --labels, {_OTHERWISE}."
            )

    def check_files(self, relative: pa.Array) -> None:
        if self.layout.files and len(relative) and not _share(self.layout, relative):
            raise CxrflowError(
                f"The layout {self.layout.name} does not fit. It needs file names that match "
                f"'{self.layout.files.pattern}', and the source has {relative[0].as_py()!r}. "
                f"Give the dataset's own files, {_OTHERWISE}."
            )

    def select(self, relative: pa.Array, named: Named) -> LabelTable:
        layout, names = self.layout, names_of(relative)
        files = {"path": relative, "folder": folders_of(relative), "name": names}
        inputs = {"files": pa.table(files | {"stem": stems_of(names)})}
        inputs |= {name: self._stacked(name) for name in layout.tables}
        try:
            rows = select_text(layout.select, inputs)
        except CxrflowError as error:
            raise CxrflowError(
                f"The SELECT of the layout {layout.name} failed. {error} Correct the layout or "
                "the table, or give --layout none to read the table as it is."
            ) from error
        if not len(rows) or "path" not in map(str.lower, rows.column_names):
            raise CxrflowError(
                f"The layout {layout.name} selects {len(rows):,} rows with the columns "
                f"{quote(rows.column_names)}. It must select a row for each image, with its `path`."
            )
        table = self._as_text(rows)
        roles = {role: role for role in vars(named) if role in table.header}
        given = {role: name for role, name in vars(named).items() if name is not None}
        columns = choose_columns(
            table, Named(**dict.fromkeys(vars(named)) | {"label": ""} | roles | given)
        )
        stated = [table.header[at] for name in layout.findings for at in headed(table.header, name)]
        findings = [name for name in stated if name in columns.others and named.label is None]
        return label_table(table, columns, findings, "boxes" if "boxes" in columns.others else None)

    def _as_text(self, rows: pa.Table) -> TextTable:
        """Without what `*` brings along: the rows' origin, repeated names and absent columns."""
        given = {name for table in self.used for name in table.header}
        kept: dict[str, pa.Array] = {}
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            role = name.lower() in ("path", "label", "patient", "split", "boxes")
            name = name.lower() if role else name
            cells = pc.utf8_trim_whitespace(column.combine_chunks().fill_null(""))
            expected = name in given or name in ("path", "label", *self.layout.findings)
            wanted = expected or pc.any(pc.not_equal(cells, "")).as_py()
            if wanted and name not in kept and name.rstrip("_1234") not in _ORIGIN:
                kept[name] = cells
        files = " and ".join(table.path.name for table in self.used) or "the files"
        source = Path(f"What the layout {self.layout.name} selects from {files}")
        return TextTable(source, list(kept), list(kept.values()), np.arange(len(rows)) + 1)

    def _stacked(self, name: str) -> pa.Table:
        """Its given tables one below the other, under the signature's spelling of each header."""
        own = self.layout.tables[name]
        known = [*own.columns, *own.optional_columns]
        blank = pa.schema(dict.fromkeys([*known, "table_name"], pa.string()) | {"line": pa.int64()})
        parts = []
        for table in self.tables[name]:
            for cause, _ in _strays(own, table):
                raise CxrflowError(
                    f"{table.path} {cause} by the layout {self.layout.name}. Correct that row, or "
                    "give --layout none to read the table as it is."
                )
            spelt = {
                at: n for n in [*self.layout.findings, *known] for at in headed(table.header, n)
            }
            columns: dict[str, pa.Array] = {}
            for at, header in enumerate(table.header):
                columns.setdefault(spelt.get(at, header or f"column {at + 1}"), table.filled(at))
            origin = pa.repeat(table.path.name, len(table)), pa.array(table.lines, pa.int64())
            parts.append(pa.table(columns | dict(zip(_ORIGIN, origin, strict=True))))
        # Stacking would give the other table's images empty cells, which count as negative.
        for finding in set(self.layout.findings) - set(known):
            has = [finding in part.column_names for part in parts]
            if any(has) and not all(has):
                raise CxrflowError(
                    f"{self.tables[name][has.index(False)].path} lacks the column {finding!r}, "
                    "which another table has. Add it, or give --layout none."
                )
        return pa.concat_tables([*parts, blank.empty_table()], promote_options="default")


def fit_to_tables(given: Sequence[TextTable]) -> LayoutFit | None:
    """The built-in layout that reads the most of these tables, if any has those that it needs."""
    fits = [LayoutFit.of(layout, given) for layout in builtin_layouts().values()]
    whole = [fit for fit in fits if fit.used and not fit.missing]
    return max(whole, key=lambda fit: len(fit.used), default=None)


def fit_to_files(relative: pa.Array) -> LayoutFit | None:
    """The built-in layout that needs no table, and that nearly all of these files are named by."""
    sample = relative[:: max(1, len(relative) // 1000)]
    alone = (LayoutFit.of(layout, []) for layout in builtin_layouts().values() if layout.files)
    return next(
        (f for f in alone if not f.missing and _share(f.layout, sample) >= _MOST_FILES), None
    )


def _share(layout: Layout, relative: pa.Array) -> float:
    assert layout.files is not None
    fitting = sum(map(bool, map(layout.files.fullmatch, names_of(relative).to_pylist())))
    return fitting / max(1, len(relative))


def _misfit(signature: Signature, table: TextTable) -> str | None:
    """Why a table is not of this signature."""
    if lacking := [name for name in signature.columns if not headed(table.header, name)]:
        return f"lacks {quote(lacking)} among {quote(table.header, 8)}"
    for cause, most in _strays(signature, table):
        if most:
            return cause
    return None


def _strays(signature: Signature, table: TextTable) -> Iterator[tuple[str, bool]]:
    """The first cell of each column that has not the expected form, and whether most have not."""
    for name, form in signature.cells.items():
        for at in headed(table.header, name):
            cells = counts(table.filled(at).drop_null())
            if strays := [cell for cell in cells if not form.fullmatch(cell)]:
                line = table.lines[pc.index(table.columns[at], strays[0]).as_py()]
                yield (
                    f"has {strays[0][:60]!r} under {name!r} on line {line}, where "
                    f"'{form.pattern}' is expected",
                    2 * sum(cells[cell] for cell in strays) >= sum(cells.values()),
                )
