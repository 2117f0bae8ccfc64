import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image

from cxrflow.data.phantoms import lung_mask
from cxrflow.errors import CxrflowError
from cxrflow.graph import builtin
from cxrflow.store import schemas

pytestmark = pytest.mark.slow


@pytest.fixture
def explain(tmp_path):
    def call(ws, image, model="findings", label=None, out=tmp_path / "why.png"):
        return ws.explain(image, model=model, label=label, out=out)

    return call


def erase(ws, ids):
    for table in (schemas.IMAGES, schemas.FILES, builtin.pixels().table, builtin.pixels(128).table):
        ws.store[table].delete(pc.field("image_id").isin(ids))


def versions(ws):
    return {name: ws.store.dataset(name).version for name in ws.store.table_names()}


def test_a_new_file_gets_the_models_own_prediction_and_nothing_is_stored(
    trained, explain, new_file, split_of
):
    before = versions(trained)
    found = explain(trained, new_file)

    [predicted] = trained.model("findings").predict(new_file).to_pylist()
    assert (found.image_id, found.model) == (predicted["image_id"], "findings@1")
    assert (found.label, found.confidence) == (predicted["label"], predicted["confidence"])
    assert found.explained == found.label == "opacity"
    assert lung_mask(900)[int(found.peak[1] * 256), int(found.peak[0] * 256)]
    assert versions(trained) == before
    training = split_of("findings@1", "train")
    assert [(e.kind, e.label) for e in found.evidence] == [
        ("neighbour", training[e.image_id]) for e in found.evidence
    ]


def test_the_picture_shows_the_radiograph_in_its_true_shape(trained, explain, new_file):
    sheet = np.asarray(Image.open(explain(trained, new_file).out))
    radiograph = Image.open(new_file).resize((560, 373), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(sheet[144:517, 32:592], radiograph.convert("RGB"))


def test_neighbours_are_the_nearest_other_training_images(trained, explain, split_of):
    ids = list(split_of("findings@1", "train"))
    vectors = trained.features("findings@1/svm", ids)
    cosines = vectors @ vectors[0] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[0])
    order = np.argsort(-cosines)[1:7]

    found = explain(trained, ids[0][:10])

    assert [e.image_id for e in found.evidence] == [ids[i] for i in order]
    assert [e.weight for e in found.evidence] == pytest.approx(cosines[order], abs=1e-5)
    assert all(f"/{e.label}/" in e.path for e in found.evidence)


def test_a_dictionary_shows_the_atoms_of_the_stored_code(trained, explain, split_of):
    image_id = next(iter(split_of("every-head@1", "train")))
    sql = """select atom_ids, coefficients, label, confidence
             from codes join predictions using (model, image_id) where image_id = ?"""
    [row] = trained.query(sql, [image_id]).to_pylist()
    code = sorted(zip(row["coefficients"], row["atom_ids"], strict=True), reverse=True)

    found = explain(trained, image_id, "every-head")

    assert (found.label, found.confidence) == (row["label"], row["confidence"])
    assert [(e.kind, e.image_id) for e in found.evidence] == [
        ("atom", atom) for coefficient, atom in code[:6] if coefficient > 0
    ]
    assert found.evidence and image_id not in row["atom_ids"]


def test_another_class_changes_the_map_but_not_the_prediction(trained, explain, new_file):
    own, other = explain(trained, new_file), explain(trained, new_file, label="normal")
    assert (other.label, other.explained) == (own.label, "normal")
    assert other.peak != own.peak


def test_an_erased_image_is_passed_over(scratch, explain, new_file):
    first, *others = explain(scratch, new_file).evidence
    erase(scratch, [first.image_id])

    after = explain(scratch, new_file).evidence
    assert after[:5] == others and len(after) == 6


@pytest.mark.parametrize("gone", ["splits where part = 'train'", "images"])
def test_a_model_without_its_training_images_still_has_a_heat_map(scratch, explain, new_file, gone):
    erase(scratch, scratch.query(f"select image_id from {gone}")["image_id"].to_pylist())
    found = explain(scratch, new_file)

    assert found.evidence == []
    assert lung_mask(900)[int(found.peak[1] * 256), int(found.peak[0] * 256)]


def test_no_radiograph_is_ever_overwritten(trained, explain, new_file, chests, tmp_path):
    (tmp_path / "link.png").symlink_to(new_file)
    copy = shutil.copy(new_file, tmp_path / "copy.png")
    for out in (new_file, tmp_path / "link.png", copy, next(chests.rglob("*.png"))):
        before = out.read_bytes()
        with pytest.raises(CxrflowError, match="would replace a radiograph"):
            explain(trained, new_file, out=out)
        assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("label", "out", "message"),
    [
        ("mass", "why.png", "no class 'mass'. Use one of effusion, normal, opacity"),
        (None, "why.jpg", r"in \.png"),
        (None, "absent/why.png", "Cannot write"),
    ],
)
def test_a_bad_request_writes_nothing(trained, explain, new_file, tmp_path, label, out, message):
    with pytest.raises(CxrflowError, match=message):
        explain(trained, new_file, label=label, out=tmp_path / out)
    assert list(tmp_path.iterdir()) == [new_file]
