"""Writing result tables to CSV and Parquet files."""

import json
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.errors import CxrflowError
from cxrflow.locations import Location, check_writable, replacing


def output_path(out: Location | None) -> str | None:
    """Check a destination before the work that fills it."""
    if out is not None and Path(out).suffix.lower() not in (".csv", ".parquet"):
        raise CxrflowError(f"Cannot tell the format of {out}. End its name in .csv or .parquet.")
    return None if out is None else check_writable(out)


def write_table(table: pa.Table, location: str) -> None:
    from pyarrow import csv, parquet

    with replacing(location) as file:
        if location.lower().endswith(".parquet"):
            parquet.write_table(table, file)
        else:
            names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
            csv.write_csv(pa.table([_cells(column) for column in table.columns], names), file)


def _as_text(value: object) -> str:
    """The text of a value that JSON has no form for."""
    return value.hex() if isinstance(value, bytes) else str(value)


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    kind = column.type
    if pa.types.is_string(kind):
        return _escape_formulas(column)
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if numeric or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind):
        return column
    as_text = partial(json.dumps, default=_as_text) if pa.types.is_nested(kind) else _as_text
    texts = [None if value is None else as_text(value) for value in column.to_pylist()]
    return _escape_formulas(pa.array(texts, pa.string()))


def _escape_formulas(texts: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return pc.replace_substring_regex(texts, r"^(\s*[=+@-]|[\t\r])", r"'\1")
