"""How often a heat map peaks inside the radiologist's box, on ChestX-ray14's boxed images.

It measures each named model of the store in `CXRFLOW_STORE`, on that model's test images.
`--data` is a folder that holds NIH's `BBox_List_2017.csv`, and `--scale` below 1 takes a share.
"""

import csv
import sys
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pyarrow as pa
from scipy.stats import binomtest

import cxrflow
from benchmarks.bench import Bench, Report
from cxrflow.explain.handle import ImageHandle
from cxrflow.explain.heat import heat_maps, peak
from cxrflow.models.model import Model
from cxrflow.options import Execution

_GRID = 1024
_RENAMED = {"Infiltrate": "Infiltration"}
_TESTED = """select image_id, path from splits join files using (image_id)
             where model = ? and part = 'test' and repeat = 0 and fold = 0"""

Boxes = dict[str, dict[str, np.ndarray]]
"""By finding and then by file name less its suffix: (k, 4) left, top, right and bottom, 0 to 1."""


@dataclass(frozen=True)
class Case:
    finding: str
    image_id: str
    name: str


def pointing(bench: Bench) -> Report:
    ws, boxes = cxrflow.open(progress=False), read_boxes(bench)
    for name in ws.status()["names"].values():
        model = ws.model(name)
        tested = {
            PurePath(r["path"]).stem: r["image_id"] for r in ws.query(_TESTED, [name]).to_pylist()
        }
        cases = []
        for finding in sorted(boxes.keys() & set(model.classes)):
            own = sorted((tested[n], n) for n in boxes[finding] if n in tested)
            cases += [Case(finding, *pair) for pair in own[: bench.scaled(len(own))]]
        if not cases:
            yield f"{name}: no test image has a box for any of its classes"
            continue
        hits = np.zeros((len(cases), 2), bool)
        for row, case, point in zip(hits, cases, _peaks(model, cases), strict=True):
            places = point, mean_place(boxes[case.finding], case.name)
            row[:] = [inside(place, boxes[case.finding][case.name]) for place in places]
        findings = np.array([case.finding for case in cases])
        yield f"{name}, {len({case.image_id for case in cases}):,} images:"
        for finding in np.unique(findings):
            yield _line(finding, hits[findings == finding])
        yield _line("all", hits)


def read_boxes(bench: Bench) -> Boxes:
    if (table := min(bench.data.glob("BBox_List_2017.csv*"), default=None)) is None:
        sys.exit(f"{bench.data} has no BBox_List_2017.csv. Name its folder with --data.")
    with pa.input_stream(table) as file:
        _, *rows = csv.reader(file.read().decode().splitlines())
    boxes: Boxes = {}
    for file, finding, *cells in rows:
        x, y, width, height = map(float, cells[:4])
        own, name = boxes.setdefault(_RENAMED.get(finding, finding), {}), PurePath(file).stem
        corners = np.array([x, y, x + width, y + height]) / _GRID
        own[name] = np.vstack([*own.get(name, ()), corners])
    return boxes


def mean_place(boxes: dict[str, np.ndarray], without: str) -> np.ndarray | None:
    """The mean centre of one finding's boxes on all other images."""
    others = [box for name, own in boxes.items() if name != without for box in own]
    return np.reshape(others, (-1, 2)).mean(axis=0) if others else None


def inside(point: np.ndarray | tuple[float, float] | None, boxes: np.ndarray) -> bool:
    """A blank map has no peak, and misses."""
    return point is not None and bool(
        ((boxes[:, :2] <= point) & (boxes[:, 2:] >= point)).all(1).any()
    )


def _peaks(model: Model, cases: list[Case]) -> list[tuple[float, float] | None]:
    """One call, so that the networks load, and the references pass through them, once."""
    sizes = {fitted.size for fitted in model.manifest.fitted.values()}
    pixels = {
        size: np.stack([ImageHandle(model.store, case.image_id).pixels(size) for case in cases])
        for size in sizes
    }
    labels = [model.classes.index(case.finding) for case in cases]
    return [peak(heat) for heat in heat_maps(model, pixels, labels, Execution("inline"))]


def _line(title: str, hits: np.ndarray) -> str:
    def share(column: np.ndarray) -> str:
        low, high = binomtest(int(column.sum()), len(column)).proportion_ci(method="wilson")
        return f"{column.mean():.0%} ({low:.0%} to {high:.0%})"

    ours, fixed = map(share, hits.T)
    return f"  {title}, {len(hits):,} maps: in the box {ours}; mean place {fixed}"
