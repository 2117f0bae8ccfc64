"""Every built-in recipe in miniature, on one embedded Ray with two logical GPUs."""

import os

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow.engine.cluster import embedded

pytestmark = pytest.mark.slow

MINIATURES = {
    "default": {},
    "mbodvw": {"members.words.features.stride": 8, "members.words.encoder.words": 16},
    "transfer": {"schedules.sgd.phases.0.epochs": 1},
    "augmented-ensemble": {"schedules.adam.phases.*.epochs": 1},
}


@pytest.fixture(scope="module", autouse=True)
def ray():
    embedded.start(gpus=2, cpus=2)
    yield
    embedded.stop()


@pytest.mark.parametrize("recipe", MINIATURES)
def test_a_recipe_runs_on_ray_and_predicts_as_it_does_in_process(recipe, tmp_path, phantoms, tiny):
    ws = cxrflow.open(tmp_path / "store", progress=False)
    ws.ingest(phantoms, engine="inline")
    overrides = tiny | MINIATURES[recipe]
    result = ws.train(
        "phantoms", recipe=recipe, set=overrides, engine="ray", max_per_class=6, audit=False
    )
    stored = ws.query("from predictions join files using (image_id) order by path").to_pydict()
    here = ws.model(result.model).predict(stored["path"])
    assert stored["label"] == here["label"].to_pylist()
    np.testing.assert_allclose(stored["confidence"], here["confidence"], atol=1e-3)
    assert len(stored["path"]) == len(list(phantoms.rglob("*.png")))
    assert ws.status()["runs"][0]["engine"] == "ray"
    assert ws.verify().ok


@pytest.mark.slow
def test_a_users_class_runs_on_ray_as_it_does_in_process(ws, phantoms):
    @cxrflow.step(size="full")
    class Corner:
        def __call__(self, images):
            return {"level": [i[9, 9] for i in images], "process": [os.getpid()] * len(images)}

    ws.compute(Corner, phantoms / "normal", engine="ray")
    rows = ws.query("from Corner join files using (image_id)").to_pydict()
    assert rows["level"] == [np.asarray(Image.open(path))[9, 9] for path in rows["path"]]
    assert len(rows["path"]) == len(list((phantoms / "normal").iterdir()))
    assert os.getpid() not in rows["process"]
