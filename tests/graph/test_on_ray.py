"""Every built-in recipe in miniature, on one embedded Ray with two logical GPUs."""

import numpy as np
import pytest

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
