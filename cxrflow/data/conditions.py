"""Picking images by a SQL condition on their labels, table columns, headers and steps."""

import io
import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from cxrflow.data.datasets import decoded
from cxrflow.data.images import ImageSet
from cxrflow.errors import CxrflowError
from cxrflow.store import catalogue
from cxrflow.store.datasets import read_entries, read_files
from cxrflow.store.directory import Store
from cxrflow.store.sql.query import in_duckdb, mentions


def meeting(store: Store, dataset: str | None, where: str) -> pa.Array:
    """The ids of the images of a dataset, or else of the whole store, that meet ``where``."""
    return meeting_among(store, stored_files(store, dataset), where)


def stored_files(store: Store, dataset: str | None) -> ImageSet:
    """Those of a dataset, or else of the whole store, with all that a condition can read."""
    rows = read_entries(store, None if dataset is None else pc.field("dataset") == dataset)
    files = ImageSet.of(rows)
    if dataset is None:
        others = read_files(store, pc.field("image_id").is_valid())
        files += ImageSet.of(others.filter(pc.invert(pc.is_in(others["path"], rows["path"]))))
    return files


def meeting_among(store: Store, files: ImageSet, where: str) -> pa.Array:
    """The ids of the images with a file that meets ``where``. It is an error if none does.

    An image that is not decoded yet has no header, and is given the benefit of the doubt.
    """
    rows = _columns(files)
    headers = in_duckdb(store, "from images limit 0").column_names
    own = {name.lower() for name in rows.column_names}
    shown = ["image_id", *(name for name in headers if name not in own)]
    steps = _steps_in(store, where, own | set(shown))
    joined = f"cohort left join (select {', '.join(shown)} from images) using (image_id)"
    joined += "".join(f' left join "{name}" using (image_id)' for name in steps)
    # The line break ends any comment that the condition ends with.
    sql = f"select distinct image_id from {joined} where ({where}\n)"
    try:
        ids = in_duckdb(store, sql, given={"cohort": rows})["image_id"].combine_chunks()
    except CxrflowError as error:
        cause = str(error).partition("\n")[0].removeprefix("The query failed. ")
        names = ", ".join(map(_quoted, [*rows.column_names, *shown[1:]]))
        raise CxrflowError(f"--where failed. {cause}\nThe columns are {names}.") from error
    for name in steps:
        sql = f"""select distinct image_id from {joined}
                  where ({where}\n) is null and "{name}".image_id is null"""
        undecided = in_duckdb(store, sql, given={"cohort": rows})["image_id"]
        if count := int(decoded(store, undecided).sum()):
            raise CxrflowError(
                f"--where reads {name}, which has no row for {count:,} of these images. Compute "
                f"it for them, or add `and {_quoted(name)}.image_id is not null`."
            )
    on_headers = any(name in where.lower() for name in shown[1:])
    if not len(ids) and (not on_headers or decoded(store, files.ids).all()):
        raise CxrflowError(
            f"--where {where} selects no image of {len(files.ids):,}. Compare text in single "
            'quotes and in its own case; `cxrflow query "from labels"` shows the values.'
        )
    return ids


def _steps_in(store: Store, where: str, taken: set[str]) -> list[str]:
    """The steps that a condition names, or whose column it names where nothing else has it."""
    code = re.sub(r"'[^']*'", "''", where)
    steps = catalogue.named_steps(store)
    # A column that follows its step's name does not call for other steps that have it.
    alone = re.sub(r'\.\s*"?\w+', "", code)
    named = [
        name
        for name, row in steps.items()
        if (mentions(code, name) and (name.lower() not in taken or f"{name}." in code))
        or any(mentions(alone, c) and c.lower() not in taken for c in row["columns"])
    ]
    for name in named:
        catalogue.require_current(store, name)
    return named


def table_columns(files: ImageSet) -> pa.Table:
    """The label tables' other columns, as text, with a row for each file."""
    if files["columns"].null_count == len(files):
        return pa.table({})
    lines = "\n".join(files["columns"].fill_null("{}").to_pylist()).encode()
    options = pyarrow.json.ReadOptions(block_size=min(len(lines), 1 << 30))
    names = pyarrow.json.read_json(io.BytesIO(lines), options).column_names
    # Without a schema, text that looks like a date would become one.
    as_text = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(names, pa.string())))
    return pyarrow.json.read_json(io.BytesIO(lines), options, as_text)


def _columns(files: ImageSet) -> pa.Table:
    """As in the ``labels`` view, but a table's column of numbers compares as numbers."""
    rows = files.rows.select(["image_id", "path", "patient_id", "part", "findings"])
    rows = rows.append_column("label", pc.binary_join(files["findings"], "|"))
    others = table_columns(files)
    for name, cells in zip(others.column_names, others.columns, strict=True):
        while not name or name.lower() in map(str.lower, rows.column_names):
            name = f"table_{name}"
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.float64())
        rows = rows.append_column(name, cells)
    return rows


def _quoted(name: str) -> str:
    return name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
