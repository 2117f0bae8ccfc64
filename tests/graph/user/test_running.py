"""Users' steps in a store: what is computed, when, and what becomes of errors."""

import pickle
import re

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow.data.metadata import ImageMetadata
from cxrflow.graph.step import Worker
from cxrflow.graph.user import definition
from cxrflow.graph.user.records import named_record
from cxrflow.graph.user.running import Program
from cxrflow.store.catalogue import RESERVED

STEPS = """
import cxrflow

GAIN = 2
UNUSED = 1

def scaled(values):
    return values * GAIN

@cxrflow.step(size=8)
def level(pixels):
    return {"mean": scaled(pixels.mean((1, 2)))}

@cxrflow.step(inputs=level)
def bright(level):
    return level["mean"] > 100
"""


@pytest.mark.slow
def test_only_new_images_and_edits_that_matter_are_computed(ws, greys, tmp_path):
    file = tmp_path / "mine.py"

    def computed(name, text=STEPS, *levels):
        file.write_text(text)
        return ws.compute(f"{file}:{name}", greys(*levels)).computed

    def rows():
        sql = "select mean, bright from level join bright using (image_id) order by 1"
        return [tuple(row.values()) for row in ws.query(sql).to_pylist()]

    assert computed("bright", STEPS, 10, 40) == 2
    assert computed("bright", STEPS, 90) == 1
    assert rows() == [(20, False), (80, False), (180, True)]
    assert computed("bright", "# A comment\n" + STEPS.replace("UNUSED = 1", "UNUSED = 2")) == 0

    edited = STEPS.replace("GAIN = 2", "GAIN = 3")
    assert computed("level", edited) == 3
    with pytest.raises(cxrflow.CxrflowError, match="bright was computed from an earlier level"):
        rows()
    assert computed("bright", edited) == 3
    assert rows() == [(30, False), (120, True), (270, True)]

    assert len(ws.remove(unused=True).removed) == 2
    Image.radial_gradient("L").save(greys() / "round.png")
    assert (computed("bright", edited), len(rows())) == (1, 4)
    ws.forget(greys() / "round.png", yes=True)
    assert len(ws.query("from level")) == len(ws.query("from bright")) == 3
    assert ws.verify().ok
    views = set(ws.query("show tables")["name"].to_pylist())
    assert views - RESERVED == {"level", "bright"}
    ws.remove(step="bright")
    assert [step["name"] for step in ws.status()["steps"]] == ["level"]


@pytest.mark.slow
def test_an_image_that_raises_has_its_error_in_its_row_until_it_works(ws, greys, tmp_path):
    allowed, loads = tmp_path / "allowed", tmp_path / "loads"

    @cxrflow.step(size="full", inputs="path")
    class Shape:
        def __init__(self):
            with loads.open("a") as file:
                file.write("x")

        def __call__(self, images, paths):
            if any(image[0, 0] == 20 for image in images) and not allowed.exists():
                raise ValueError("too dark")
            return {"tall": [len(i) for i in images], "file": [p[-6:] for p in paths]}

    @cxrflow.step(inputs=Shape)
    def doubled(shape):
        return 2 * shape["tall"]

    result = ws.compute(doubled, greys(10, 20, 30))
    assert (result.computed, result.refused, loads.read_text()) == (2, 1, "x")
    error = "Shape raised ValueError: too dark"
    assert result.refusals == [{"path": str(greys() / "20.png"), "error": error}]
    sql = """select file, doubled, s.error, d.error as later
             from shape s join doubled d using (image_id) order by 1"""
    assert [tuple(row.values()) for row in ws.query(sql).to_pylist()] == [
        ("10.png", 60, None, None),
        ("30.png", 60, None, None),
        (None, None, error, error),
    ]
    allowed.touch()
    assert ws.compute(doubled).computed == 1
    assert ws.query("from doubled")["error"].to_pylist() == [None] * 3
    assert ws.verify().ok


@pytest.mark.slow
def test_a_step_that_fails_on_everything_stops_early_with_its_traceback(
    ws, greys, tmp_path, monkeypatch
):
    monkeypatch.setattr("cxrflow.graph.sink.FAILURES_TO_STOP", 4)
    (divisor := tmp_path / "divisor").write_text("0")

    @cxrflow.step(size=8)
    def ratio(pixels):
        return [1 / int(divisor.read_text())] * len(pixels)

    message = r"(?s)failed on every image.*in ratio.*ZeroDivisionError"
    with pytest.raises(cxrflow.CxrflowError, match=message):
        ws.compute(ratio, greys(1, 2))
    assert not ws.status()["steps"]
    divisor.write_text("1")
    assert ws.compute(ratio, greys()).computed == 2
    divisor.write_text("0")
    with pytest.raises(cxrflow.CxrflowError, match=message):
        ws.compute(ratio, greys(*range(3, 20)))


@pytest.mark.slow
def test_a_steps_columns_choose_and_group_images(ws, greys):
    @cxrflow.step(size=8)
    def level(pixels):
        return {"mean": pixels.mean((1, 2)), "width": [0] * len(pixels)}

    @cxrflow.step(size=8)
    def other(pixels):
        return pixels[:, 0, 0]

    ws.ingest(greys(10, 20, 30), label="a")
    ws.compute(level, dataset="greys", where="path not like '%/10.png'")
    with pytest.raises(cxrflow.CxrflowError, match="level, which has no row for 1 of"):
        ws.compute(other, dataset="greys", where="mean > 25")
    ws.compute(level)
    ws.compute(other, dataset="greys", where="mean > 25 and level.width = 0 and label = 'a'")
    assert ws.query("from other")["other"].to_pylist() == [30]
    assert ws.compute(other, where="width = 40").computed == 2

    ids = ws.query("from files order by path")["image_id"].to_pylist()
    found = ImageMetadata.of(ws.store, "greys").columns(["mean", "level.width", "width"], ids)
    assert found == {"mean": [10, 20, 30], "level.width": [0] * 3, "width": [40] * 3}


@pytest.mark.slow
def test_code_goes_to_workers_but_never_to_the_store(ws, greys, monkeypatch):
    seen = []

    @cxrflow.step(size=8)
    def counting(pixels):
        seen.append(len(pixels))
        return pixels[:, 0]

    assert ws.compute(counting, greys(1)).feature_sets.keys() == {"counting"}
    assert ws.compute(counting, greys()).computed == 0
    record = named_record(ws.store, "counting")
    sent = pickle.dumps(record.program({}))
    monkeypatch.setattr(definition, "_defined", {})
    worker = Worker(ws.store)
    assert pickle.loads(sent).load(worker)(np.ones((1, 8, 8))).shape == (1, 8)
    with pytest.raises(cxrflow.CxrflowError, match=r"--code FILE\.py:counting"):
        Program(record.name, record.code, False).load(worker)
    assert ws.query("from counting")["vector"].to_pylist() == [[1] * 8]


@pytest.mark.slow
def test_the_command_computes_a_step_without_torch_or_ray(cli, greys, tmp_path):
    (tmp_path / "mine.py").write_text(STEPS)
    done = cli("compute", "mine.py:bright", greys(10, 90), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Step bright: 2 computed, 0 cached" in done.stdout
    assert not re.search(r"\| +(torch|ray)$", done.stderr, re.MULTILINE)
    np.savez(tmp_path / "v.npz", path=["10.png"], vector=[[1.0, 2.0]])
    assert "1 vector of length 2 imported" in cli("import-features", "theirs", "v.npz").stdout
