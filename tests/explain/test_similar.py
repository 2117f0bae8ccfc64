import numpy as np
import pytest

import cxrflow
from cxrflow.errors import CxrflowError
from cxrflow.explain import similar as workflow
from cxrflow.options import Execution
from cxrflow.store import neighbours

pytestmark = pytest.mark.slow

BACKBONE = "resnet18.a1_in1k"


def similar(ws, image, **options):
    return workflow.similar(ws.store, image, execution=Execution(), **options)


@pytest.fixture(scope="module")
def ids(trained):
    rows = trained.query("select image_id from labels where dataset = 'chests' order by 1")
    return rows["image_id"].to_pylist()


@pytest.mark.parametrize("features", ["every-head@1/words", "every-head@1/logits"])
def test_neighbours_come_in_order_of_cosine_distance(trained, ids, features):
    vectors = trained.features(features, ids)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    distances = dict(zip(ids[1:], 1 - vectors[1:] @ vectors[0], strict=True))

    found = similar(trained, ids[0], features=features, k=5)

    assert [n.distance for n in found] == pytest.approx(sorted(distances.values())[:5], abs=1e-5)
    assert [n.distance for n in found] == pytest.approx(
        [distances[n.image_id] for n in found], abs=1e-5
    )
    assert all(f"/{n.label}/" in n.path for n in found)


def test_the_default_is_the_newest_models_first_member(trained, ids):
    found = similar(trained, ids[0])
    assert len(found) == 10 and found == similar(trained, ids[0], features="findings@1/svm")


@pytest.mark.parametrize("features", ["findings@1/svm", "every-head@1/words"])
def test_a_new_file_has_the_neighbours_that_it_has_once_stored(scratch, new_file, features):
    before = similar(scratch, new_file, features=features)
    scratch.score(new_file, model=features.partition("/")[0], engine="inline")
    assert similar(scratch, new_file, features=features) == before


def test_a_filter_on_labels_and_images_still_gives_k_rows(trained, new_file):
    found = similar(trained, new_file, k=12, where="label = 'effusion' and width = 256 -- square")
    assert [n.label for n in found] == ["effusion"] * 12
    assert similar(trained, new_file, where="width > 9000") == []


def test_extracted_features_serve_new_files_and_unlabelled_images(chests, new_file, tmp_path):
    ws, files = cxrflow.open(tmp_path / "store", progress=False), sorted(chests.rglob("*.png"))[:2]
    for file in files:
        ws.extract(file, backbone=BACKBONE, engine="inline")

    found = similar(ws, new_file, where="label is null")

    assert {(n.path, n.label) for n in found} == {(str(file), None) for file in files}
    ws.extract(new_file, backbone=BACKBONE, engine="inline")
    assert similar(ws, new_file, where="true") == found

    ws.extract(files[0], backbone="densenet121", engine="inline")
    with pytest.raises(CxrflowError, match=f"several .* densenet121, {BACKBONE}"):
        similar(ws, new_file)


def test_a_large_enough_table_is_indexed_by_the_first_search(scratch, ids, monkeypatch):
    exact = similar(scratch, ids[0])
    for name, value in {"INDEXED_FROM": 40, "_PARTITIONS": 2}.items():
        monkeypatch.setattr(neighbours, name, value)

    assert [n.image_id for n in similar(scratch, ids[0])] == [n.image_id for n in exact]
    table = scratch.store.dataset(scratch.model("findings").manifest.vectors("svm").name)
    assert ["vector"] in [index.field_names for index in table.describe_indices()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "from 1 to 1,000"),
        ({"k": 1001}, "from 1 to 1,000"),
        ({"features": "resnet50"}, "'resnet50' is not stored.*findings@1/svm"),
        ({"where": "colour = 'red'"}, "colour"),
        ({"where": "true); drop view images; select (1"}, "one SELECT"),
    ],
)
def test_a_bad_request_names_its_fault(trained, ids, options, message):
    with pytest.raises(CxrflowError, match=message):
        similar(trained, ids[0], **options)
