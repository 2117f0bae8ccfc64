import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow import CxrflowError
from cxrflow.data.phantoms import draw_phantom, write_phantoms

pytestmark = pytest.mark.slow

MIXED = """
validation_size = 0.25

[schedules.quick]
phases = [{ epochs = 2, rate = 1e-3, trains = "head" }]
optimizer = "adam"
batch_size = 16

[networks.tuned]
backbone = "resnet18.a1_in1k"
size = 64
schedule = "quick"

[networks.frozen]
backbone = "resnet18.a1_in1k"
size = 64

[members.words]
network = "tuned"
features = { kind = "map", stride = 8 }
encoder = { kind = "codebook", scales = [1, 2], words = 12 }
head = { kind = "svm" }

[members.softmax]
network = "tuned"
head = { kind = "softmax" }

[members.logits]
network = "tuned"
encoder = { kind = "logits" }
head = { kind = "dictionary", sparsity = 2 }

[members.atoms]
network = "frozen"
head = { kind = "dictionary", sparsity = 5 }
weight = 2
"""
QUICK = {"schedules.sgd.phases.0.epochs": 1, "schedules.sgd.phases.0.trains": "head"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, phantoms):
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "mixed.toml").write_text(MIXED)
    ws = cxrflow.open(folder / "store", progress=False)
    return ws, ws.run(phantoms, recipe=folder / "mixed.toml", name="mixed", audit=False)


def value(ws, sql):
    return ws.query(sql)[0][0].as_py()


def parts(ws, model):
    rows = ws.query("select image_id, part from splits where model = ?", [model]).to_pylist()
    return {row["image_id"]: row["part"] for row in rows}


def test_train_score_and_predict_agree_on_every_image(trained, phantoms, tmp_path):
    other = cxrflow.open(tmp_path / "other", progress=False)
    other.import_(trained.export("m", tmp_path / "m.cxr").file)
    other.score(phantoms, model="m")
    sql = "select image_id, label, probabilities, part from predictions order by 1"
    from_train, from_score = trained.query(sql).to_pydict(), other.query(sql).to_pydict()
    predicted = trained.model("m").predict(sorted(phantoms.rglob("*.png"))).sort_by("image_id")
    for column in ("image_id", "label", "part"):
        assert from_train[column] == from_score[column] == predicted[column].to_pylist()
    shares = np.column_stack([predicted[f"p_{name}"] for name in trained.model("m").classes])
    np.testing.assert_allclose(from_train["probabilities"], shares, atol=1e-4)
    np.testing.assert_allclose(from_score["probabilities"], shares, atol=1e-4)


def test_predict_keeps_order_reports_bad_files_and_stores_nothing(trained, tmp_path):
    Image.fromarray(draw_phantom(99)).save(new := tmp_path / "new.png")
    (tmp_path / "bad.png").write_bytes(new.read_bytes()[:500])
    before = trained.store.size()
    rows = (
        trained.model("m")
        .predict([new, tmp_path / "bad.png", tmp_path / "no.png", new])
        .to_pylist()
    )
    assert [row["part"] for row in rows] == ["new", None, None, "new"]
    assert [row["error"] and row["error"].split(":")[0] for row in rows] == [
        None,
        "truncated",
        "unreadable",
        None,
    ]
    assert trained.store.size() == before


def test_the_same_training_returns_the_same_model_and_another_gets_a_version(trained, tiny):
    again = trained.train("phantoms", name="m", set=tiny)
    other = trained.train("phantoms", name="m", set=tiny, seed=1, audit=False)
    assert (again.model, again.reused, other.model, other.reused) == ("m@1", True, "m@2", False)
    assert trained.model("m").name == "m@2"


def test_folds_test_each_image_once_and_keep_patients_whole(trained, tiny):
    result = trained.train("phantoms", name="cv", set=tiny, folds=3, audit=False)
    tested = "from splits where model = 'cv@1' and part = 'test'"
    assert value(trained, f"select count(*) {tested}") == value(
        trained, "select count(*) from images"
    )
    sides = """select count(distinct part) n from splits join patients using (image_id)
               group by model, fold, patient_id"""
    assert value(trained, f"select max(n) from ({sides})") == 1
    accuracies = [fit["metrics"]["accuracy"] for fit in result.fits]
    assert result.metrics["accuracy"] == pytest.approx(np.mean(accuracies))
    stored = """select avg((p.label = l.label)::int)
                from predictions p join labels l using (image_id)
                where model = 'cv@1' and p.part = 'test'"""
    assert value(trained, stored) == pytest.approx(accuracies[0])


def test_no_image_changes_sides_as_a_dataset_grows(ws, tmp_path, tiny):
    for patients in (15, 24):
        write_phantoms(tmp_path / "growing", patients)
        ws.run(tmp_path / "growing", name="g", set=tiny, audit=False)
    before, after = parts(ws, "g@1"), parts(ws, "g@2")
    assert len(after) > len(before)
    assert before.items() <= after.items()


def test_a_large_training_set_gets_the_streaming_head(trained, tiny):
    overrides = tiny | {"members.svm.head.streaming_above": 10}
    result = trained.train("phantoms", name="s", set=overrides, audit=False)
    heads = [
        trained.store.artifacts.arrays(trained.model(m).manifest.fitted["svm"].head) for m in "ms"
    ]
    assert [bool(head["streams"].any()) for head in heads] == [False, True]
    assert result.calibrated
    assert result.metrics["accuracy"] > 0.6


@pytest.mark.parametrize("decision", ["balanced", "argmax"])
def test_the_label_follows_from_the_weighted_member_scores(mixed, decision):
    ws, _ = mixed
    recipe = Path(ws.store.root).with_name("mixed.toml")
    ws = cxrflow.open(shutil.copytree(ws.store.root, recipe.with_name(decision)), progress=False)
    result = ws.train(
        "phantoms", recipe=recipe, name="mixed", set={"decision": decision}, audit=False
    )
    model, fused = ws.model("mixed").manifest, {}
    shift = 0
    if decision == "balanced":
        shift = model.temperature * (model.balance.intercepts - np.log(model.balance.prevalence))
    for row in ws.query("from member_scores where model = ?", [result.model]).to_pylist():
        weight = 2 if row["member"] == "atoms" else 1
        fused[row["image_id"]] = fused.get(row["image_id"], 0) + weight * np.array(row["scores"])
    for row in ws.query("from predictions where model = ?", [result.model]).to_pylist():
        assert row["label"] == result.classes[(fused[row["image_id"]] + shift).argmax()]
    assert result.calibrated
    epochs = "select count(*) from curves where validation_loss is not null and model = ?"
    assert ws.query(epochs, [result.model])[0][0].as_py() == 2


def test_codes_use_training_atoms_and_never_an_images_own(mixed):
    ws, _ = mixed
    train = {image for image, part in parts(ws, "mixed@1").items() if part == "train"}
    codes = ws.query("from codes where member = 'atoms'").to_pylist()
    for row in codes:
        assert set(row["atom_ids"]) <= train - {row["image_id"]}
        assert len(row["atom_ids"]) == len(row["coefficients"]) == 5
    image = min(train)
    atoms, dense = ws.model("mixed").dense_codes("atoms", [image])
    assert set(atoms) == train
    assert dense[0, atoms.index(image)] == 0
    assert np.count_nonzero(dense) == len(train) - 1


def test_ablations_cover_members_networks_and_scales(mixed):
    ws, result = mixed
    rows = {(row.study, *row.parts): row.metrics["accuracy"] for row in ws.ablate("mixed")}
    assert rows["added", "tuned", "frozen"] == result.metrics["accuracy"]
    assert rows["scales", "words 1x1", "words 2x2"] == rows["member", "words"]
    assert {("network", "tuned"), ("scales", "words 1x1")} <= rows.keys()


def test_no_fitted_part_depends_on_a_test_image(phantoms, tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED)
    shutil.copytree(phantoms, tmp_path / "data" / "train")
    manifests = []
    for seed in (1, 2):
        for number, finding in enumerate(["normal", "opacity", "effusion"] * 2):
            file = tmp_path / "data" / "test" / finding / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(draw_phantom(100 + number, 0, finding, seed)).save(file)
        ws = cxrflow.open(tmp_path / f"store{seed}", progress=False)
        model = ws.run(tmp_path / "data", recipe=tmp_path / "mixed.toml", audit=False).model
        manifests.append(ws.model(model).manifest)
    assert manifests[0].split != manifests[1].split
    assert manifests[0].artifacts() == manifests[1].artifacts()
    assert manifests[0].fusion() == manifests[1].fusion()


def test_a_finished_network_is_not_trained_again_and_a_parents_images_count_as_seen(trained, tiny):
    def train(name, seed=0, **more):
        overrides = tiny | QUICK | more
        return trained.train(
            "phantoms", recipe="transfer", name=name, set=overrides, seed=seed, audit=False
        )

    train("parent")
    train("reweighted", **{"members.softmax.weight": 2})
    assert len(trained.store.stored_table("trainings").read()) == 1
    assert not list(Path(trained.store.checkpoints.folder).iterdir())

    child = train("child", seed=3, start_from="parent")
    seen = {image for image, part in parts(trained, "parent@1").items() if part != "test"}
    assert {parts(trained, "child@1")[image] for image in seen} == {"train"}
    assert child.left_out["copy or patient seen by the starting model"] > 0
    with pytest.raises(CxrflowError, match="no fine-tuned network"):
        train("orphan", start_from="m")


def test_a_given_split_is_kept_without_its_leaks(ws, real_data, tiny):
    result = ws.run(real_data / "covid3", set=tiny, audit=False)
    sql = """select distinct contains(path, '/val/')
             from splits join files using (image_id) where part = ?"""
    assert ws.query(sql, ["train"])[0].to_pylist() == [False]
    assert result.fits[0]["images"]["test"] >= 60
    assert sum(result.left_out.values()) >= 6
