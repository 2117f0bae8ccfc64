import shutil

import pytest
from PIL import Image

import cxrflow
from cxrflow.data.phantoms import draw_phantom

SMALL = {"networks.*.backbone": "resnet18.a1_in1k", "networks.*.size": 128}
QUICK = {"engine": "inline", "audit": False}

EVERY_HEAD = """
decision = "argmax"

[schedules.quick]
phases = [{ epochs = 6, rate = 1e-2, trains = "head", augment = false }]
optimizer = "adam"
batch_size = 8

[networks]
frozen = { backbone = "resnet18.a1_in1k", size = 128 }
tuned = { backbone = "resnet18.a1_in1k", size = 160, schedule = "quick" }

[members.dictionary]
network = "tuned"
head = { kind = "dictionary", sparsity = 10 }

[members.softmax]
network = "tuned"
head = { kind = "softmax" }

[members.logits]
network = "tuned"
encoder = { kind = "logits" }
head = { kind = "svm", C = [3] }

[members.streaming]
network = "frozen"
features = { kind = "statistics" }
head = { kind = "svm", streaming_above = 10 }
weight = 2

[members.words]
network = "frozen"
features = { kind = "map", stride = 8 }
encoder = { kind = "codebook", scales = [1, 2], words = 60, iterations = 5, sample = 5000 }
head = { kind = "svm", C = [3] }
"""


def marked(patient, letter):
    """A healthy chest with an L in one top corner, a T in the other, or no marker."""
    pixels = draw_phantom(patient)
    if letter == "L":
        pixels[6:22, 8:12] = pixels[18:22, 8:20] = 255
    if letter == "T":
        pixels[6:22, 236:240] = pixels[6:10, 230:246] = 255
    return pixels


def write_classes(folder, names, draw, images):
    for patient in range(1, images + 1):
        name = names[patient % len(names)]
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw(patient, name)).save(folder / name / f"{patient:08d}_000.png")
    return folder


@pytest.fixture(scope="session")
def draw_marked():
    return marked


@pytest.fixture(scope="session")
def chests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images") / "chests"
    names = ("normal", "opacity", "effusion")
    return write_classes(folder, names, lambda patient, name: draw_phantom(patient, 0, name), 48)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, chests):
    """A shared store with the models `every-head`, `markers` and, newest, `findings`."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "every-head.toml").write_text(EVERY_HEAD)
    markers = write_classes(folder / "markers", ("L", "T", "none"), marked, 72)
    ws = cxrflow.open(folder / "store", progress=False)
    ws.run(chests, recipe=folder / "every-head.toml", name="every-head", **QUICK)
    ws.run(markers, name="markers", set=SMALL, **QUICK)
    ws.train("chests", name="findings", set=SMALL, **QUICK)
    return ws


@pytest.fixture
def scratch(trained, tmp_path):
    """A copy of that store, to change."""
    return cxrflow.open(shutil.copytree(trained.store.root, tmp_path / "store"), progress=False)


@pytest.fixture
def new_file(tmp_path):
    """A chest with opacities, wider than it is tall, that no store has seen."""
    Image.fromarray(draw_phantom(900, 0, "opacity")).resize((384, 256)).save(tmp_path / "new.png")
    return tmp_path / "new.png"


@pytest.fixture(scope="session")
def split_of(trained):
    def ids(model, part):
        sql = "select image_id, label from splits where model = ? and part = ? order by 1"
        return {r["image_id"]: r["label"] for r in trained.query(sql, [model, part]).to_pylist()}

    return ids
