"""Recipes on users' steps and imported features, with the two examples."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow.graph.user import definition
from cxrflow.models.model import find_model

EXAMPLES = Path(__file__).parents[3] / "examples"
HEAD = {"kind": "linear"}
FEW = {"max_per_class": 6, "max_test_per_class": 2}

pytestmark = pytest.mark.slow


def test_members_take_a_steps_vectors_and_imported_ones(ws, phantoms, tmp_path):
    ws.ingest(phantoms)
    labelled = ws.query("select distinct image_id, label from labels").to_pydict()
    classes = np.unique(labelled["label"], return_inverse=True)[1]
    vectors = np.eye(classes.max() + 1)[classes]
    ws.import_features("theirs", {"image_id": labelled["image_id"], "vector": vectors})
    members = {
        "exposure": {"step": f"{EXAMPLES}/exposure.py:exposure", "head": HEAD, "weight": 0.01},
        "theirs": {"step": "theirs", "head": HEAD},
    }
    result = ws.train("phantoms", set={"networks": {}, "members": members})
    assert result.metrics["accuracy"] == 1

    [row] = ws.query("from exposure join files using (image_id) limit 1").to_pylist()
    assert row["mean"] == pytest.approx(np.mean(Image.open(row["path"]).convert("L")), abs=1)
    assert sum(row["vector"]) == pytest.approx(1)
    Image.open(row["path"]).rotate(90).save(tmp_path / "new.png")
    [refusal] = ws.score(tmp_path / "new.png", model=result.model).refusals
    assert "theirs has no vector for it" in refusal["error"]
    ws.import_features("theirs", {"path": [tmp_path / "new.png"], "vector": vectors[:1]})
    assert ws.score(tmp_path / "new.png", model=result.model).labels[labelled["label"][0]] == 1
    with pytest.raises(cxrflow.CxrflowError, match="would get no new vectors"):
        ws.remove(features="theirs")
    with pytest.raises(cxrflow.CxrflowError, match="only this store"):
        ws.export(result.model, tmp_path / "m.zip")


def test_a_network_takes_a_crop_to_the_lungs(ws, phantoms, tiny, tmp_path, monkeypatch):
    source = shutil.copytree(phantoms, tmp_path / "phantoms")
    mask = np.zeros((100, 100), np.uint8)
    mask[23:47, 53:] = 255
    (source / "masks").mkdir()
    for file in (files := sorted(phantoms.rglob("*.png"))):
        Image.fromarray(mask).save(source / "masks" / f"{file.stem}_mask.png")
    result = ws.run(source, recipe=EXAMPLES / "lungs.toml", set=tiny, audit=False, **FEW)

    [row] = ws.query("from lung_crop join files using (image_id) limit 1").to_pylist()
    with Image.open(row["path"]) as image:
        width, height = image.size
        box = width / 2, height / 5, width, height / 2
        expected = np.asarray(image.convert("L").resize((224, 224), box=box), float)
    assert np.abs(np.frombuffer(row["pixels"], np.uint8) - expected.ravel()).mean() < 3
    whole, lungs = (ws.features(f"{result.model}/{m}", row["image_id"]) for m in ("whole", "lungs"))
    assert not np.allclose(whole, lungs)
    assert str(EXAMPLES) not in find_model(ws.store, result.model).manifest.model_dump_json()

    ws.export(result.model, tmp_path / "m.zip")
    monkeypatch.setattr(definition, "_defined", {})
    other = cxrflow.open(tmp_path / "other", progress=False)
    model, file = other.import_(tmp_path / "m.zip").model, source / files[0].relative_to(phantoms)
    with pytest.raises(cxrflow.CxrflowError, match=r"--code FILE\.py:lung_mask"):
        other.score(file, model=model)
    assert other.score(file, model=model, code=f"{EXAMPLES}/lungs.py:lung_crop").computed == 1
    sql = "select confidence from predictions join files using (image_id) where path = ?"
    here, there = (w.query(sql, [str(file)])[0][0].as_py() for w in (ws, other))
    assert here == pytest.approx(there, abs=1e-3)


def test_a_network_is_fine_tuned_on_a_steps_picture(ws, phantoms, tmp_path):
    @cxrflow.step(size=64)
    def top(pixels):
        return pixels[:, :32]

    overrides = {"networks.cnn.backbone": "resnet18.a1_in1k", "networks.cnn.size": 32}
    overrides |= {"networks.cnn.step": top, "schedules.sgd.phases.0.epochs": 1}
    with pytest.raises(cxrflow.CxrflowError, match="top gives no picture"):
        ws.run(phantoms, recipe="transfer", set=overrides, **FEW)

    @cxrflow.step(size=64)
    def top(pixels):
        return {"pixels": pixels[:, :32]}

    overrides["networks.cnn.step"] = top
    model = ws.train("phantoms", recipe="transfer", set=overrides, **FEW).model
    file = min(phantoms.rglob("*.png"))
    pixels = np.array(Image.open(file))
    pixels[160:] = 0
    Image.fromarray(pixels).save(tmp_path / "half.png")
    whole, half = ws.model(model).predict([file, tmp_path / "half.png"])["confidence"].to_pylist()
    assert whole == pytest.approx(half, abs=1e-5)
    assert ws.explain(file, model=model, out=tmp_path / "why.png").peak is None


def test_a_step_takes_features_that_were_extracted_at_a_size_for_a_cohort(ws, phantoms):
    name, where = "resnet18.a1_in1k-32px", "path like '%/normal/%'"
    done = ws.extract(phantoms, backbone="resnet18.a1_in1k", size=32, where=where)
    assert done.computed == len(list((phantoms / "normal").iterdir()))

    @cxrflow.step(inputs=name)
    def largest(vectors):
        return vectors.max(axis=1)

    assert ws.compute(largest, where=where).computed == done.computed
    rows = ws.query(f'from largest join "{name}" using (image_id)').to_pydict()
    assert rows["largest"] == [max(vector) for vector in rows["vector"]]
    assert len(rows["largest"]) == len(ws.table(name)) == done.computed
