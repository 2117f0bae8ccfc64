"""What is known of a dataset's images besides their pixels."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import STATEMENTS, ImageSet, among, look_up, positions
from cxrflow.data.patients import known_patient
from cxrflow.data.spelling import squeeze
from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import TAGS
from cxrflow.store import catalogue
from cxrflow.store import datasets as stored
from cxrflow.store.directory import Store

CONFLICTING = "(conflicting)"

_IMAGE_FIELDS = [
    "width",
    "height",
    "format",
    "bit_depth",
    *(t for t in TAGS if not t.endswith("id")),
]


@dataclass(frozen=True)
class ImageMetadata:
    store: Store
    files: ImageSet
    """In order of path."""

    @classmethod
    def of(cls, store: Store, dataset: str | None) -> "ImageMetadata":
        rows = stored.read_entries(store, pc.field("dataset") == (dataset or ""))
        return cls(store, ImageSet.of(rows.sort_by("path")))

    def asserted(self) -> list[tuple[Any, ...]]:
        """What people can correct about each file, with identical files side by side."""
        ids = self.files["image_id"]
        rows = self.files.rows.take(np.argsort(positions(ids, ids), kind="stable"))
        columns = rows.select(["image_id", *STATEMENTS, "patient_id", "columns"]).to_pydict()
        return list(zip(*columns.values(), strict=True))

    def patients(self, image: str) -> list[str]:
        ids = self.files["patient_id"].filter(pc.equal(self.files["image_id"], image))
        return sorted(filter(known_patient, ids.unique().to_pylist()))

    def paths(self, ids: Sequence[str]) -> pa.Table:
        """image_id and one path of each, by preference a file that has a table row or a label.

        An image that has left the dataset has an empty path, though its pixels may be stored.
        """
        files, wanted = self.files, pa.array(ids, pa.string())
        order = np.lexsort((files.finding_counts() == 0, np.asarray(files["columns"].is_null())))
        best = look_up(files.rows.select(["image_id", "path"]).take(order), "image_id", wanted)
        return pa.table({"image_id": wanted, "path": best["path"].fill_null("")})

    def fields(self, ids: Sequence[str]) -> dict[str, list[Any]]:
        """Size, format, header fields and the label table's other columns; a cell for each id."""
        fields = stored.find_headers(self.store, ids, *_IMAGE_FIELDS).to_pydict()
        wanted, paths = self.paths(ids).columns
        fields["file_size"] = stored.find_files(self.store, paths, "size")["size"].to_pylist()
        cells = self.files.rows.select(["image_id", "columns"]).drop_null()
        tables = defaultdict(list)
        for file in cells.filter(among(cells["image_id"], wanted)).to_pylist():
            tables[file["image_id"]].append(json.loads(file["columns"]))
        rows = [_merged_row(tables[image]) for image in wanted.to_pylist()]
        for name in dict.fromkeys(name for row in rows for name in row):
            clash = name in fields and any(cell is not None for cell in fields[name])
            fields[f"table_{name}" if clash else name] = [row.get(name) for row in rows]
        return {name: cells for name, cells in fields.items() if any(c is not None for c in cells)}

    def columns(self, names: Sequence[str], ids: Sequence[str]) -> dict[str, list[Any]]:
        """The fields or steps' columns with these names, whatever their case or punctuation."""
        fields = self.fields(ids) if names else {}
        known = {squeeze(name): name for name in fields}
        for name in names:
            if squeeze(name) not in known and (cells := self._of_step(name, ids)) is not None:
                fields[name], known[squeeze(name)] = cells, name
            if squeeze(name) not in known:
                raise CxrflowError(
                    f"--by {name}: these images have no such column. "
                    f"Use one of {', '.join(fields)}."
                )
        return {known[squeeze(name)]: fields[known[squeeze(name)]] for name in names}

    def _of_step(self, name: str, ids: Sequence[str]) -> list[Any] | None:
        """The cells of ``COLUMN`` or ``STEP.COLUMN``, null where the step has no value."""
        found = [
            (step, column)
            for step, row in catalogue.named_steps(self.store).items()
            for column in row["columns"]
            if squeeze(name) in (squeeze(column), squeeze(f"{step}.{column}"))
        ]
        if len(found) > 1:
            choices = " or ".join(map(".".join, found))
            raise CxrflowError(f"--by {name}: several steps have this column. Write {choices}.")
        for step, column in found:
            table = self.store.stored_table(catalogue.find_table(self.store, step))
            assert table is not None
            [cells] = table.find(ids, [column])
            if pa.types.is_nested(cells.type) or pa.types.is_fixed_size_binary(cells.type):
                raise CxrflowError(f"--by {name}: this column holds arrays, not numbers or text.")
            return list(cells.to_pylist())
        return None


def _merged_row(rows: Sequence[dict[str, str | None]]) -> dict[str, str | None]:
    """The table rows of identical files as one. An empty cell gives way to a filled one."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _agreed([row.get(name) for row in rows]) for name in names}


def _agreed(cells: list[str | None]) -> str | None:
    values = {text for cell in cells if (text := (cell or "").strip()) and text.lower() != "nan"}
    return CONFLICTING if len(values) > 1 else next(iter(values), None)
