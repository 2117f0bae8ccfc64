import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow import CxrflowError
from cxrflow.data.phantoms import draw_phantom

pytestmark = pytest.mark.slow

FINDINGS = ("normal", "opacity", "effusion")


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def statuses(result):
    return {check.check: check.status for check in result.audit}


@pytest.fixture
def outside(tmp_path):
    """Eighteen new patients, in classes that are named another way."""
    for number in range(18):
        finding = FINDINGS[number % 3]
        name = {"normal": "healthy"}.get(finding, finding.upper())
        save(draw_phantom(200 + number, 0, finding), tmp_path / "outside" / name / f"{number}.png")
    return tmp_path / "outside"


@pytest.mark.parametrize("marked", [False, True])
def test_the_border_probe_warns_only_of_a_class_marker(ws, tmp_path, tiny, marked):
    for patient in range(120):
        pixels = draw_phantom(patient, 0, FINDINGS[patient % 3]).copy()
        if marked and patient % 3:
            pixels[4:22, 4 : 22 if patient % 3 == 1 else 90] = 255
        save(pixels, tmp_path / "data" / FINDINGS[patient % 3] / f"{patient + 1:08}_000.png")
    found = statuses(ws.run(tmp_path / "data", set=tiny, test_size=0.4))
    assert found["border_only"] == ("warn" if marked else "pass")
    assert found["patient_overlap"] == found["duplicate_overlap"] == "pass"


def test_on_real_data_the_border_warns_and_negatives_are_unfamiliar(ws, real_data, tmp_path):
    result = ws.run(real_data / "cd4")
    found = statuses(result)
    assert (found["border_only"], found["patient_overlap"]) == ("warn", "not_checked")

    sql = "select path, unfamiliar from predictions join files using (image_id) where part = 'test'"
    held_out = ws.query(sql).to_pydict()
    for number, path in enumerate(held_out["path"][:20]):
        save(255 - cxrflow.read_image(path), tmp_path / "negatives" / f"{number}.png")
    assert ws.score(tmp_path / "negatives", model="cd4").unfamiliar >= 18
    assert np.mean(held_out["unfamiliar"]) <= 0.05


def test_a_split_by_image_fails_the_patient_check(trained, tiny):
    result = trained.train("phantoms", set=tiny, split_by="image")
    assert statuses(result)["patient_overlap"] == "fail"


def test_leaks_planted_in_a_given_split_are_removed_and_reported(
    ws, phantoms, outside, tmp_path, tiny
):
    train = shutil.copytree(phantoms, tmp_path / "data" / "train")
    test = shutil.copytree(outside, tmp_path / "data" / "test")
    (test / "healthy").rename(test / "normal")
    one, *_, other = sorted((train / "normal").iterdir())
    Image.open(one).resize((180, 180)).save(test / "normal" / "copy.jpg", quality=85)
    save(draw_phantom(300), test / "normal" / f"{other.name[:8]}_009.png")
    result = ws.run(tmp_path / "data", set=tiny)
    left_out = ws.query("select path from left_out join files using (image_id)")[0].to_pylist()
    assert {str(one), str(other)} <= set(left_out)
    assert all("Left out beforehand" in check.detail for check in result.audit[:2])


def test_outside_data_is_mapped_and_stripped_of_what_the_model_saw(trained, outside):
    sql = "select path from splits join files using (image_id) where part = 'train' and label = ?"
    seen = sorted(map(Path, trained.query(sql, ["normal"])[0].to_pylist()))
    shutil.copy(seen[0], outside / "healthy" / "same.png")
    Image.open(seen[1]).resize((180, 180)).save(outside / "healthy" / "copy.jpg", quality=85)
    save(draw_phantom(300), outside / "healthy" / f"{seen[-1].name[:8]}_009.png")
    trained.ingest(outside)
    with pytest.raises(CxrflowError, match="no class for healthy"):
        trained.evaluate("m", dataset="outside")
    result = trained.evaluate("m", dataset="outside", map={"healthy": "normal"}, by="format")
    assert result.left_out == {"trained on": 1, "copy trained on": 1, "patient trained on": 1}
    assert result.metrics["images"] == result.by_column["format"]["PNG"]["images"] == 18
    assert result.metrics["accuracy"] > 0.6


def test_another_sites_patient_numbers_are_reported_not_assumed(trained, outside):
    trained.ingest(outside, patient_pattern=r"(\d+)\.png")
    options = {"dataset": "outside", "map": {"healthy": "normal"}}
    assumed = trained.evaluate("m", **options, same_patients=True, audit=False)
    reported = trained.evaluate("m", **options)
    assert (reported.left_out, statuses(reported)["patient_overlap"]) == ({}, "warn")
    assert assumed.left_out["patient trained on"] > 0


def test_models_are_compared_on_images_that_neither_saw(trained, tiny):
    trained.train("phantoms", name="b", set=tiny, test_size=0.6, audit=False)
    first, second = trained.evaluate("m", "b", audit=False)
    both = "select image_id from splits where part = 'test' group by 1 having count(*) = 2"
    assert first.metrics["images"] == second.metrics["images"] == len(trained.query(both))
    gap = first.differences["b@1"]["accuracy"]
    assert gap["difference"] == pytest.approx(
        first.metrics["accuracy"] - second.metrics["accuracy"]
    )
    assert gap["interval"][0] <= gap["difference"] <= gap["interval"][1]


def test_an_operating_point_is_a_new_version_that_score_applies(trained, outside, tmp_path):
    point = trained.threshold("m", label="Opacity", sensitivity=0.9)
    assert (point.model, point.label) == ("m@2", "opacity")
    assert point.sensitivity >= 0.9
    trained.score(outside, model="m")
    rows = trained.query("from predictions where model = 'm@2'").to_pydict()
    called = np.array(rows["probabilities"])[:, 2] >= point.threshold
    assert called.tolist() == [label == "opacity" for label in rows["label"]]
    assert (
        "chosen on held-out training images"
        in Path(trained.evaluate("m", audit=False).report).read_text()
    )


def test_a_report_names_no_one_unless_asked_and_shows_classes_as_text(ws, tmp_path, tiny):
    for number in range(30):  # The classes look alike, so there are mistakes to show.
        name = ("<script>", "plain")[number % 2]
        save(draw_phantom(number), tmp_path / "data" / name / f"person7654{number}_virus_1.png")
    page = Path(
        ws.run(tmp_path / "data", name="r", set=tiny, test_size=0.5, audit=False).report
    ).read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script>", "person7654", str(tmp_path)))
    assert "person7654" in Path(ws.evaluate("r", identify=True, audit=False).report).read_text()
