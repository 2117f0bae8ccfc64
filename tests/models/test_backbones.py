"""A user's backbones through whole jobs."""

import shutil

import numpy as np
import pytest
import torch

import cxrflow
from cxrflow import CxrflowError
from cxrflow.engine.cluster import embedded
from cxrflow.imaging.resizing import resize
from cxrflow.models.recipes.loading import load_recipe
from cxrflow.nets.backbone import load_backbone
from cxrflow.nets.named_code import NAMED_CODE

SOURCE = """
import torch
from torch import nn

import cxrflow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.early = nn.Sequential(nn.Conv2d(1, 6, 4, 4), nn.ReLU())
        self.late = nn.Sequential(nn.Conv2d(6, 12, 3, 2, 1), nn.ReLU())

    def forward(self, images):
        if int(images.sum()) % 2:
            images = 1 - images
        return self.late(self.early(images))


def mine():
    torch.manual_seed(0)
    return cxrflow.Backbone(Net(), name="mine", size=32)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    return tmp_path / "net.py"


@pytest.fixture
def few(phantoms, tmp_path):
    (tmp_path / "few").mkdir()
    for file in sorted(phantoms.rglob("*.png"))[:8]:
        shutil.copy(file, tmp_path / "few")
    return tmp_path / "few"


@torch.no_grad()
def test_a_branching_module_gives_its_own_features_until_it_changes(ws, few, file):
    backbone = load_backbone(f"{file}:mine")
    assert ws.extract(few, backbone=[backbone], precision="fp32").computed == 8
    found = ws.query("select image_id, path from files").to_pydict()
    pixels = np.stack([resize(cxrflow.read_image(path), 32) for path in found["path"]])
    images = (torch.from_numpy(pixels)[:, None] / 255).split(1)
    assert {int(image.sum()) % 2 for image in images} == {0, 1}
    expected = torch.cat([backbone.module(image).mean((2, 3)) for image in images])
    np.testing.assert_allclose(ws.features("mine", found["image_id"]), expected, atol=1e-6)

    file.write_text(f"# A remark.\n{SOURCE}")
    assert ws.extract(few, backbone=f"{file}:mine").computed == 0
    file.write_text(SOURCE.replace("1 - images", "2 - images"))
    assert ws.extract(few, backbone=f"{file}:mine").computed == 8
    assert ws.verify().ok


@pytest.mark.slow
def test_a_bundle_holds_no_code_and_scores_once_that_is_named(ws, phantoms, few, file, tmp_path):
    overrides = {"networks.*.backbone": load_backbone(f"{file}:mine"), "networks.*.size": 32}
    ws.run(phantoms, name="m", set=overrides, engine="inline")
    expected = ws.model("m").predict(sorted(few.iterdir()))["confidence"]
    assert ws.explain(min(few.iterdir()), model="m", out=tmp_path / "heat.png")
    ws.export("m", tmp_path / "m.cxr")
    assert b"net.py" not in (tmp_path / "m.cxr").read_bytes()

    NAMED_CODE.clear()
    other = cxrflow.open(tmp_path / "other", progress=False)
    other.import_(tmp_path / "m.cxr")
    file.write_text(SOURCE.replace("1 - images", "2 - images"))
    load_backbone(f"{file}:mine")
    with pytest.raises(CxrflowError, match=r"--code FILE\.py:NAME"):
        other.score(few, model="m")

    file.write_text(SOURCE.replace("seed(0)", "seed(1)"))  # The weights are the store's.
    load_backbone(f"{file}:mine")
    assert other.score(few, model="m").computed == 8
    found = other.model("m").predict(sorted(few.iterdir()))["confidence"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_module_is_fine_tuned_and_run_on_ray(ws, phantoms, file):
    ws.ingest(phantoms, engine="inline")
    overrides = {"networks.cnn.backbone": f"{file}:mine", "networks.cnn.size": 32}
    overrides["schedules.sgd.phases.0.epochs"] = 1
    embedded.start(gpus=0, cpus=1)
    try:
        ws.train("phantoms", recipe="transfer", set=overrides, engine="ray", audit=False, name="m")
    finally:
        embedded.stop()
    stored = ws.query("from predictions join files using (image_id) order by path").to_pydict()
    here = ws.model("m").predict(stored["path"])
    np.testing.assert_allclose(stored["confidence"], here["confidence"], atol=1e-3)
    assert ws.status()["runs"][0]["engine"] == "ray"


@pytest.mark.slow
def test_a_transformer_serves_a_codebook_the_audit_and_heat_maps(ws, phantoms, tmp_path):
    import timm

    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "vit.pt")
    network = {"backbone": "test_vit", "weights": str(tmp_path / "vit.pt"), "size": 64}
    overrides = {"networks.vgg16": network, "members.words.encoder.words": 8}
    result = ws.run(phantoms, recipe="mbodvw", set=overrides | {"members.words.head.C": [1]})
    assert "border_only" in [check.check for check in result.audit]
    assert ws.explain(min(phantoms.rglob("*.png")), model=result.model, out=tmp_path / "heat.png")


def test_another_size_gets_its_own_name_and_a_condition_picks_images(ws, few, file):
    backbone, first = f"{file}:mine", min(few.iterdir())
    assert list(ws.extract(few, backbone=backbone, size=32).feature_sets) == ["mine"]
    result = ws.extract(few, backbone=backbone, size=48, where=f"path = '{first}'")
    assert (list(result.feature_sets), result.computed, result.cached) == (["mine-48px"], 1, 0)
    with pytest.raises(CxrflowError, match="from 32 to 2048"):
        ws.extract(few, backbone=backbone, size=0)


def test_a_recipe_finds_an_exported_file_beside_it(ws, few, file, tmp_path):
    module = load_backbone(f"{file}:mine").module.early.eval()
    program = torch.export.export(module, (torch.zeros(1, 1, 32, 32),))
    torch.export.save(program, tmp_path / "early.pt2")
    (tmp_path / "mine.toml").write_text(
        '[networks.net]\nbackbone = "early.pt2"\n'
        '[members.svm]\nnetwork = "net"\nhead = { kind = "svm" }'
    )
    backbone = load_recipe(tmp_path / "mine.toml").networks["net"].backbone

    [name] = ws.extract(few, backbone=backbone).feature_sets

    ids = ws.query("select image_id from files")["image_id"].to_pylist()
    assert name.startswith("early-") and ws.features(name, ids).shape == (8, 6)


@pytest.mark.slow
def test_the_dinov2_recipe_reads_three_blocks(ws, phantoms):
    ws.run(phantoms, recipe="dinov2", name="m", set={"networks.vit.size": 42}, audit=False)
    assert ws.model("m").manifest.fitted["svm"].shape == (3 * 2 * 384,)
