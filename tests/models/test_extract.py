import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import cxrflow
from cxrflow import CxrflowError
from cxrflow.imaging.resizing import resize
from cxrflow.nets.devices import resolve

pytestmark = pytest.mark.slow

SMALL = "resnet18.a1_in1k"
FASTEST = resolve("cpu", "auto")[1]


@pytest.fixture
def few(phantoms, tmp_path):
    (tmp_path / "few").mkdir()
    for file in sorted(phantoms.rglob("*.png"))[:3]:
        shutil.copy(file, tmp_path / "few")
    return tmp_path / "few"


def files(ws):
    return ws.query("select image_id, path from files order by path desc").to_pydict()


def precisions(ws, result):
    [table] = result.feature_sets.values()
    return set(ws.query(f"select precision from {table}")[0].to_pylist())


def test_features_of_real_files_match_plain_timm(ws, real_data):
    result = ws.extract(real_data / "full-size", backbone="resnet50", device="cpu")
    assert precisions(ws, result) == {FASTEST}
    found = files(ws)
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
    grey = np.stack([resize(cxrflow.read_image(path), 224) for path in found["path"]])
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.inference_mode():
        plain = model((torch.from_numpy(grey)[:, None] / 255 - mean) / std)
    stored = torch.from_numpy(ws.features("resnet50", found["image_id"]))
    assert torch.cosine_similarity(plain, stored).min() >= 0.999


def test_only_a_changed_file_is_computed_again(ws, few, phantoms):
    assert ws.extract(few, backbone=SMALL).computed == 3
    one, two, three = sorted(few.iterdir())
    one.rename(few / "moved.png")
    shutil.copy(two, few / "copy.png")
    three.write_bytes(max(phantoms.rglob("*.png")).read_bytes())
    result = ws.extract(few, backbone=SMALL)
    assert (result.computed, result.cached) == (1, 2)


def test_features_do_not_depend_on_what_was_cached(ws, few, tmp_path):
    direct = cxrflow.open(tmp_path / "direct", progress=False)
    direct.extract(few, backbone=SMALL, pixels=False)
    assert not [name for name in direct.store.table_names() if name.startswith("pixels")]
    ws.ingest(few)
    shutil.rmtree(few)
    ws.extract(dataset="few", backbone=SMALL)
    ids = files(ws)["image_id"]
    assert np.array_equal(ws.features(SMALL, ids), direct.features(SMALL, ids))


def test_naming_a_precision_recomputes_rows_made_with_the_other(ws, few):
    result = ws.extract(few, backbone=SMALL, device="cpu", precision=FASTEST)
    if FASTEST != "bf16":  # Then the rows stand for those of another machine that shares the store.
        table = ws.store.stored_table(result.feature_sets[SMALL])
        table.upsert([row | {"precision": "bf16"} for row in table.read().to_pylist()])
    assert precisions(ws, result) == {"bf16"}
    assert ws.extract(few, backbone=SMALL).computed == 0
    result = ws.extract(few, backbone=SMALL, precision="fp32")
    assert (result.computed, precisions(ws, result)) == (3, {"fp32"})
    assert ws.extract(few, backbone=SMALL).computed == 0


def test_local_weights_get_a_name_of_their_own_and_share_one_decode(ws, few, tmp_path):
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "w.pt")
    result = ws.extract(few, backbone=[SMALL, f"{SMALL}={tmp_path / 'w.pt'}"])
    hub, local = result.feature_sets
    ids = files(ws)["image_id"]
    assert (result.computed, hub) == (3, SMALL)
    assert not np.allclose(ws.features(hub, ids), ws.features(local, ids))


def test_a_file_that_went_after_ingest_is_refused_alone(ws, few):
    ws.ingest(few, pixels=False)
    min(few.iterdir()).unlink()
    result = ws.extract(dataset="few", backbone=SMALL)
    assert (result.computed, result.refused) == (2, 1)


def test_unknown_names_and_options_are_errors(trained, phantoms):
    with pytest.raises(CxrflowError, match="m@1/svm"):
        trained.features("resnet", [])
    with pytest.raises(CxrflowError, match="No row is stored"):
        trained.features("m@1/svm", ["0" * 64])
    with pytest.raises(TypeError, match="precison"):
        trained.extract(phantoms, backbone=SMALL, precison="fp32")


def test_a_file_that_kills_the_decoder_costs_that_file_alone(ws, few, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import os, cxrflow.imaging.decoding as module\n"
        "decode = module.decode\n"
        "module.decode = lambda data: os.abort() if data.endswith(b'!') else decode(data)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    (few / "fatal.png").write_bytes(min(few.iterdir()).read_bytes() + b"!")
    for computed in (3, 0):
        result = ws.extract(few, backbone=SMALL)
        [refusal] = result.refusals
        assert (result.computed, Path(refusal["path"]).name) == (computed, "fatal.png")
        assert "crashes" in refusal["error"]
