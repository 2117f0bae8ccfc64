"""What is known of a dataset's images besides their pixels."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cxrflow.data.patients import known_patient
from cxrflow.data.spelling import squeeze
from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.columns import agreed
from cxrflow.imaging.formats import TAGS
from cxrflow.store import schemas
from cxrflow.store.directory import Store
from cxrflow.store.tables.table import matching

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
    entries: dict[str, list[dict[str, Any]]]
    """For each image id, the entries of all its identical files, in order of path."""
    patients: dict[str, frozenset[str]]

    @classmethod
    def of(cls, store: Store, dataset: str | None) -> "ImageMetadata":
        rows = (
            store[schemas.ENTRIES].read(matching(dataset=dataset or "")).sort_by("path").to_pylist()
        )
        entries: dict[str, list[dict[str, Any]]] = defaultdict(list)
        patients: dict[str, frozenset[str]] = defaultdict(frozenset)
        for row in rows:
            entries[row["image_id"]].append(row)
            if known_patient(row["patient_id"]):
                patients[row["image_id"]] |= {row["patient_id"]}
        return cls(store, dict(entries), dict(patients))

    def paths(self, ids: Sequence[str]) -> dict[str, str]:
        """One file of each image, by preference one that has a table row or a label.

        An image that has left the dataset has no path, though its pixels may be stored.
        """
        return {
            image: max(self.entries[image], key=_described)["path"] if image in self.entries else ""
            for image in ids
        }

    def fields(self, ids: Sequence[str]) -> dict[str, list[Any]]:
        """Size, format, header fields and the label table's other columns; a cell for each id."""
        fields = self.store[schemas.IMAGES].find(ids, _IMAGE_FIELDS).to_pydict()
        paths = self.paths(ids)
        files = self.store[schemas.FILES].find([paths[image] for image in ids], ["size"])
        fields["file_size"] = files["size"].to_pylist()
        rows = [_merged_row(self.entries.get(image, [])) for image in ids]
        for name in dict.fromkeys(name for row in rows for name in row):
            clash = name in fields and any(cell is not None for cell in fields[name])
            fields[f"table_{name}" if clash else name] = [row.get(name) for row in rows]
        return {name: cells for name, cells in fields.items() if any(c is not None for c in cells)}

    def columns(self, names: Sequence[str], ids: Sequence[str]) -> dict[str, list[Any]]:
        """The fields with these names, whatever their case or punctuation."""
        fields = self.fields(ids) if names else {}
        known = {squeeze(name): name for name in fields}
        for name in names:
            if squeeze(name) not in known:
                raise CxrflowError(
                    f"--by {name}: these images have no such column. "
                    f"Use one of {', '.join(fields)}."
                )
        return {known[squeeze(name)]: fields[known[squeeze(name)]] for name in names}


def _described(entry: dict[str, Any]) -> tuple[bool, bool]:
    return bool(entry["columns"]), bool(entry["findings"])


def _merged_row(entries: Sequence[dict[str, Any]]) -> dict[str, str | None]:
    """The table rows of identical files as one. An empty cell gives way to a filled one."""
    rows = [json.loads(entry["columns"] or "{}") for entry in entries]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: agreed([row.get(name) for row in rows]) for name in names}
