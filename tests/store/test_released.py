"""A store of each released format opens whole."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import cxrflow

pytestmark = pytest.mark.slow


@pytest.fixture(params=[1])
def released(request, tmp_path):
    with tarfile.open(Path(__file__).parent / "released" / f"format-{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return cxrflow.open(tmp_path / "store", progress=False)


def test_every_view_has_the_rows_that_were_stored(released, tmp_path):
    for view, expected in json.loads((tmp_path / "views.json").read_text()).items():
        text = json.dumps(released.query(f"from {view} order by all").to_pylist(), default=str)
        rows = json.loads(text.replace(released.store.root, "STORE"))
        assert expected, view
        assert [{column: row[column] for column in expected[0]} for row in rows] == expected
    assert released.verify().ok


def test_its_rows_are_found_and_not_computed_again(released, tmp_path):
    for model in ("m@1", "m@2"):
        result = released.score(tmp_path / "images", model=model)
        assert (result.computed, result.cached, result.refused) == (0, 22, 2)


def test_its_model_and_its_bundle_still_give_the_stored_predictions(released, tmp_path):
    other = cxrflow.open(tmp_path / "other", progress=False)
    other.import_(tmp_path / "m.cxr")
    files = [tmp_path / "images" / f"{number}.png" for number in range(1, 9)]
    for workspace in (released, other):
        for row in workspace.model("m", precision="fp32").predict(files).to_pylist():
            sql = "select probabilities from predictions where model = 'm@2' and image_id = ?"
            stored = released.query(sql, [row["image_id"]])[0][0].as_py()
            np.testing.assert_allclose([row["p_effusion"], row["p_normal"]], stored, atol=0.01)


def test_a_repair_gives_its_rows_checksums_and_changes_none(released):
    views = ["predictions", "codes", "labels", "images", "models", "splits"]
    before = [released.query(f"from {view} order by all") for view in views]
    verdict = released.verify(repair=True)
    assert (verdict.ok, verdict.unchecked) == (True, 0)
    assert [released.query(f"from {view} order by all") for view in views] == before


def test_zeroed_features_are_found_with_no_checksum(released):
    [row] = released.query("from feature_sets where name = 'm@1/atoms'").to_pylist()
    [file] = Path(released.store.root).glob(f"{row['table_name']}.lance/data/*")
    data = file.read_bytes()
    file.write_bytes(data[:3_000] + bytes(2_000) + data[5_000:])
    assert not released.verify().ok
    assert released.verify(repair=True).ok
