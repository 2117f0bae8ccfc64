import shutil

import pytest
from PIL import Image

import cxrflow
from cxrflow.data.phantoms import draw_phantom

TINY = ["--set", "networks.*.backbone=resnet18.a1_in1k", "--set", "networks.*.size=64"]
PREDICTIONS = "select image_id, label, part, round(confidence, 3) from predictions order by 1"


@pytest.fixture(scope="session")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    for number in range(48):
        (folder / "abc"[number % 3]).mkdir(exist_ok=True)
        Image.fromarray(draw_phantom(500 + number)).save(
            folder / "abc"[number % 3] / f"{number}.png"
        )
    return folder


@pytest.fixture(scope="session")
def undisturbed(trained_store, batch, tmp_path_factory):
    ws = cxrflow.open(
        shutil.copytree(trained_store, tmp_path_factory.mktemp("calm") / "s"), progress=False
    )
    ws.score(batch, model="m")
    return ws.query(PREDICTIONS)


def assert_whole(ws, expected):
    assert ws.query(PREDICTIONS) == expected
    assert ws.verify().problems == []
    assert len(ws.query("from runs where status = 'running'")) == 0
