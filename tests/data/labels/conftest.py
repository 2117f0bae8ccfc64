import json

import pytest

from cxrflow.data.images import STATEMENTS, ImageSet
from cxrflow.data.labels.labelling import Labeller, LabelOptions


@pytest.fixture
def labelled(tmp_path):
    """Label paths that need not exist. The result gives any field for all of them."""

    def run(files, *tables, root=None, **options):
        paths, root = [], root or tmp_path / "x"
        for number, table in enumerate(tables):
            name, text = table if isinstance(table, tuple) else (f"t{number}.csv", table)
            (tmp_path / name).write_text(text, encoding="utf-8")
            paths.append(tmp_path / name)
        images = ImageSet.of([{"path": f"{root}/{file}"} for file in files])
        found = Labeller(LabelOptions(paths, **options)).label(str(root), images)
        rows = found.identified().rows.to_pylist()
        for row in rows:
            row["label"] = "|".join(row["findings"])
            row["stated"] = [row[name] for name in STATEMENTS]
            row["columns"] = json.loads(row["columns"] or "{}")
            row["boxes"] = json.loads(row["boxes"] or "[]")
        return Labelled(rows, found)

    return run


class Labelled:
    def __init__(self, rows, found):
        self.rows, self.layout = rows, found.layout and found.layout.name
        self.rows_without_file = found.rows_without_file.to_pylist()

    def __getitem__(self, field):
        return [row[field] if field in row else row["columns"].get(field) for row in self.rows]
