import json
import shutil
import zipfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import cxrflow
from cxrflow import CxrflowError
from cxrflow.imaging.resizing import resize
from cxrflow.store import schemas
from cxrflow.store.tables.table import matching

pytestmark = pytest.mark.slow

PATIENT = "Zq-PATIENT-4471"


def kinds(ws):
    return {problem.kind for problem in ws.verify().problems}


def holding(ws, needle):
    files = [file for file in Path(ws.store.root).rglob("*") if file.is_file()]
    return [file for file in files if needle in file.read_bytes() or needle in bytes(file)]


def decoded_text(ws):
    """All that any version of any table holds: compression could hide it from a search of bytes."""
    texts = []
    for name in ws.store.table_names():
        dataset = ws.store.dataset(name)
        text = [f.name for f in dataset.schema if not pa.types.is_fixed_size_binary(f.type)]
        for version in dataset.versions():
            rows = dataset.checkout_version(version["version"]).to_table(text)
            texts.append(json.dumps(rows.to_pylist(), default=str))
    return "".join(texts)


def test_verify_finds_each_kind_of_damage(trained):
    assert trained.verify().ok
    files = trained.store.dataset("files")
    lance.write_dataset(files.head(1), files.uri, mode="append")
    assert kinds(trained) == {"duplicate keys"}
    image = trained.query("select image_id from images")[0][0].as_py()
    trained.store[schemas.IMAGES].delete(matching(image_id=image))
    model = trained.model("m").manifest
    trained.store.artifacts.path(model.familiarity).unlink()
    trained.store.artifacts.path(model.held_out).write_bytes(b"other")
    assert kinds(trained) == {
        "duplicate keys",
        "dangling rows",
        "missing artifact",
        "altered artifact",
    }


def test_altered_weights_are_never_used(trained, phantoms):
    with trained.store.artifacts.path(trained.model("m").manifest.fitted["svm"].weights).open(
        "r+b"
    ) as file:
        file.seek(-4, 2)
        file.write(b"1234")
    with pytest.raises(CxrflowError, match="is altered"):
        trained.model("m").predict(min(phantoms.rglob("*.png")))


@pytest.mark.parametrize("purge", [False, True])
def test_compact_changes_no_row(trained, purge):
    sql = "from predictions join labels using (image_id) order by image_id"
    before = trained.query(sql)
    result = trained.compact(purge=purge)
    assert trained.query(sql) == before
    assert trained.verify().ok
    assert not purge or result.bytes_after < result.bytes_before


def test_removing_a_model_keeps_what_others_use_and_its_number(trained, phantoms, tiny):
    trained.train("phantoms", name="m", set=tiny, seed=1, audit=False)
    with pytest.raises(CxrflowError, match="Name the version"):
        trained.remove(model="m")
    result = trained.remove(model="m@2")
    assert result.bytes_after < result.bytes_before
    assert trained.score(phantoms, model="m").computed == 0
    assert trained.train("phantoms", name="m", set=tiny, seed=2, audit=False).model == "m@3"
    assert trained.verify().ok


def test_removed_caches_and_features_come_back_on_demand(trained, phantoms):
    source = min((phantoms / "normal").iterdir())
    [table] = trained.extract(source, backbone="resnet18.a1_in1k").feature_sets.values()
    trained.remove(features="resnet18.a1_in1k", pixels=True, unused=True)
    assert not [n for n in trained.store.table_names() if n == table or n.startswith("pixels")]
    assert trained.verify().ok
    assert trained.score(phantoms, model="m").computed == 0
    assert trained.extract(source, backbone="resnet18.a1_in1k").computed == 1


@pytest.fixture
def clinic(phantoms, tmp_path):
    """The phantoms with a label table, in which one patient has a folder and a telling id."""
    folder = shutil.copytree(phantoms, tmp_path / "clinic")
    (folder / PATIENT).mkdir()
    rows = ["path,label,patient"]
    for file in sorted(folder.rglob("*.png")):
        label, patient = file.parent.name, f"P{file.name[:8]}"
        if file.name.startswith("00000002"):
            file, patient = file.rename(folder / PATIENT / f"scan{file.name[-5:]}"), PATIENT
        rows.append(f"{file.relative_to(folder)},{label},{patient}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.parametrize("part", ["train", "test"])
def test_after_forget_no_file_holds_the_patient_or_the_pixels(ws, clinic, tmp_path, tiny, part):
    names = sorted(str(file.relative_to(clinic)) for file in clinic.rglob("*.png"))
    tested = [n for n in names if "0000001" in n or (part == "test" and PATIENT in n)]
    (tmp_path / "test.txt").write_text("\n".join(tested))
    (tmp_path / "train.txt").write_text("\n".join(n for n in names if n not in tested))
    lists = {"train_list": tmp_path / "train.txt", "test_list": tmp_path / "test.txt"}
    report = ws.run(
        clinic, name="m", labels=tmp_path / "labels.csv", set=tiny, audit=False, **lists
    ).report
    scans = sorted((clinic / PATIENT).iterdir())
    Image.open(scans[0]).resize((200, 200)).save(tmp_path / "copy.jpg")
    ws.score(tmp_path / "copy.jpg", model="m")
    ws.score(clinic / PATIENT, model="m", out=tmp_path / f"{PATIENT}.csv")
    ws.ingest(clinic / PATIENT)
    row = resize(cxrflow.read_image(scans[0]), 224)[100].tobytes()
    assert holding(ws, row) and holding(ws, PATIENT.encode())

    preview = ws.forget(patient=PATIENT)
    assert (len(preview.images), preview.erased) == (len(scans) + 1, False)
    assert holding(ws, row)
    assert ws.forget(patient=PATIENT, yes=True).images == preview.images
    assert holding(ws, row) == holding(ws, PATIENT.encode()) == []
    assert PATIENT not in decoded_text(ws)
    assert Path(report).exists() == (part == "train")
    assert ws.status()["models"][0]["needs_retraining"] == (part == "train")
    assert ws.verify().ok

    assert ws.ingest(clinic).refused == len(scans)
    assert ws.evaluate("m", audit=False).metrics["images"] > 0
    assert holding(ws, row) == []
    assert PATIENT not in decoded_text(ws)


def test_forget_does_not_guess_between_two_datasets_patients(trained, tmp_path):
    (tmp_path / "site").mkdir()
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    Image.fromarray(noise).save(tmp_path / "site" / "00000002_000.png")
    trained.ingest(tmp_path / "site")
    with pytest.raises(CxrflowError, match="Give --dataset"):
        trained.forget(patient="2")
    assert trained.forget(patient="2", dataset="site").paths == [
        str(tmp_path / "site" / "00000002_000.png")
    ]


def test_a_bundle_holds_no_pickle_or_path(trained, phantoms, tmp_path):
    trained.export("m", tmp_path / "m.cxr")
    with zipfile.ZipFile(tmp_path / "m.cxr") as archive:
        for name in archive.namelist():
            content = archive.read(name)
            assert content[:1] == b"{" or content[8:9] == b"{"  # JSON, or a safetensors header
            assert not any(
                text.encode() in content for text in (str(phantoms), "00000002", trained.store.root)
            )


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "empty"])
def test_a_damaged_bundle_is_refused_whole(trained, tmp_path, damage):
    file = Path(trained.export("m", tmp_path / "m.cxr").file)
    data = bytearray(file.read_bytes())
    if damage == "missing":
        with zipfile.ZipFile(file) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()[:-1]}
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
    else:
        data[len(data) // 2] ^= 1
        file.write_bytes({"truncated": data[:-100], "flipped": data, "empty": b""}[damage])
    with pytest.raises(CxrflowError, match="Nothing was imported"):
        cxrflow.open(tmp_path / "other").import_(file)
    assert not (tmp_path / "other").exists()


def test_an_imported_model_scores_with_no_hub_and_no_cache(trained, phantoms, tmp_path, cli):
    trained.export("m", tmp_path / "m.cxr")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    assert cli.json("import", "m.cxr", "--name", "moved", env=offline)["model"] == "moved@1"
    cli("score", phantoms, "--model", "moved", env=offline)
    other = cxrflow.open(tmp_path / "cxrflow-store", progress=False)
    sql = "select image_id, label, part, unfamiliar from predictions order by 1"
    assert other.query(sql) == trained.query(sql)
    assert other.verify().ok
    with pytest.raises(CxrflowError, match="--dataset"):
        other.evaluate("moved")
