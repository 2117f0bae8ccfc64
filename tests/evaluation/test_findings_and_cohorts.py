"""Evaluating findings, cohorts and units, through the Python API."""

import csv
import html
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import average_precision_score, roc_auc_score

import cxrflow
from cxrflow import CxrflowError
from cxrflow.cli import listings, summaries
from cxrflow.cli.printing import Output
from cxrflow.data.phantoms import SIZE, draw_phantom
from cxrflow.explain.references import references
from cxrflow.imaging.resizing import resize

pytestmark = pytest.mark.slow
QUICK = {"audit": False, "engine": "inline"}
TESTED = """select image_id, patient_id, probabilities, path from predictions
            join labels using (image_id) where model = 'm@1' and predictions.part = 'test'"""


def drawn(patient, visit):
    """Effusion is in the chest. Marker is a block in a corner, unknown for every ninth image."""
    effusion, marker = patient % 2 == 1 and visit + patient % 8 != 1, patient // 2 % 2 == 1
    pixels = draw_phantom(patient, visit, "effusion" if effusion else "normal").copy()
    if marker:
        pixels[2:24, 2:90] = 255
    return pixels, int(effusion), -1 if (2 * patient + visit) % 9 == 0 else int(marker)


def write_dataset(folder, patients):
    (folder / "images").mkdir(parents=True)
    with (folder / "t.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "patient", "Effusion", "Marker", "view", "surname"])
        for patient, visit in np.ndindex(len(patients), 2):
            patient = patients[patient]
            pixels, *said = drawn(patient, visit)
            Image.fromarray(pixels).save(folder / "images" / f"{patient}-{visit}.png")
            cells = [("PA", "AP")[visit], f"family{patient}x"]
            table.writerow([f"{patient}-{visit}.png", f"who{patient}x", *said, *cells])
    return {"source": folder / "images", "labels": folder / "t.csv"}


@pytest.fixture(scope="module")
def first(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("findings")
    ws = cxrflow.open(folder / "store", progress=False)
    options = {"set": tiny | {"networks.*.size": 128}, "test_size": 0.4, "engine": "inline"}
    return folder, ws.run(**write_dataset(folder, range(60)), name="m", **options)


@pytest.fixture
def ws(first, tmp_path):
    return cxrflow.open(shutil.copytree(first[0] / "store", tmp_path / "store"), progress=False)


def said(describe, result, capsys):
    describe(Output(None, False, {}), result)
    return capsys.readouterr().out


def page_of(result):
    return html.unescape(Path(result.report).read_text())


def rows_of(ws):
    rows = ws.query(TESTED).to_pylist()
    for row in rows:
        row["patient"], row["visit"] = map(int, Path(row["path"]).stem.split("-"))
        row["truth"] = drawn(row["patient"], row["visit"])[1:]
    return rows


def test_the_audit_warns_of_the_finding_that_the_border_gives_away(first, capsys):
    border = next(check for check in first[1].audit if check.check == "border_only")
    assert border.status == border.per_class["Marker"]["status"] == "warn"
    assert border.per_class["Marker"]["figure"] > max(0.95, border.per_class["Effusion"]["figure"])
    text = said(summaries.train, first[1], capsys)
    assert f"Test mean ROC AUC {first[1].metrics['roc_auc']:.3f} (" in text
    assert "It predicts Marker (" in text and "Operating points" in page_of(first[1])


def test_a_patient_is_measured_by_the_mean_of_its_images(ws, capsys):
    result, rows = ws.evaluate("m", per="patient", by="view", **QUICK), rows_of(ws)
    patients = [[r for r in rows if r["patient"] == p] for p in {r["patient"] for r in rows}]
    truth = [max(r["truth"][0] for r in own) for own in patients]
    chances = [np.mean([r["probabilities"][0] for r in own]) for own in patients]
    effusion = result.metrics["per_class"]["Effusion"]
    assert (result.per, result.metrics["images"]) == ("patient", len(patients))
    assert effusion["roc_auc"] == pytest.approx(roc_auc_score(truth, chances))
    assert effusion["pr_auc"] == pytest.approx(average_precision_score(truth, chances))
    assert [m["patients"] for m in result.by_column["view"].values()] == [len(patients)] * 2
    assert "pooled by patient" in said(summaries.evaluate, result, capsys)
    assert "--by view --per patient" in page_of(result)
    with pytest.raises(CxrflowError, match="no image has a known study"):
        ws.evaluate("m", per="study", **QUICK)


def test_a_cohort_is_measured_alone_and_named(ws):
    result = ws.evaluate("m", where="view = 'AP'", **QUICK)
    rows = [r for r in rows_of(ws) if r["visit"] == 1]
    known = [(r["truth"][1], r["probabilities"][1]) for r in rows if r["truth"][1] >= 0]
    assert result.metrics["images"] == result.left_out["outside --where"] == len(rows)
    assert result.metrics["per_class"]["Marker"]["pr_auc"] == pytest.approx(
        average_precision_score(*zip(*known, strict=True))
    )
    assert result.scope.endswith(", where view = 'AP'") and "--where 'view = " in page_of(result)
    trained = ws.query(
        "select min(patient_id) from splits s join labels using (image_id) where s.part = 'train'"
    )
    with pytest.raises(CxrflowError, match=r"selects 2 of .* none of the"):
        ws.evaluate("m", where=f"patient_id = '{trained[0][0]}'", **QUICK)


@pytest.mark.parametrize(
    "where", ["patient_id != 'who7x'", "surname != 'family7x'", "view = 'PA' -- not who7x"]
)
def test_a_condition_that_may_name_someone_is_withheld(ws, where):
    page = page_of(ws.evaluate("m", where=where, **QUICK))
    assert "who7x" not in page and "family7x" not in page and "where (withheld)" in page


def test_a_models_own_cohort_is_in_its_scope_and_compared_by_finding(ws, tiny, capsys):
    where = "surname != 'family7x'"
    trained = ws.train("images", name="b", set=tiny, where=where, test_size=0.4, **QUICK)
    assert "family7x" not in page_of(trained)
    ours, _ = ws.evaluate("b", "m", identify=True, **QUICK)
    assert ours.scope.endswith(f"the model's cohort is where {where}")
    assert list(ours.differences["m@1"]["roc_auc"]["per_class"]) == ["Effusion", "Marker"]
    assert "difference in roc_auc" in said(summaries.evaluate, ours, capsys)


def test_outside_images_beyond_the_cohort_are_never_scored(ws, tmp_path):
    ws.ingest(**write_dataset(tmp_path / "b", range(100, 112)), dataset="b")
    before = len(ws.query("from predictions"))
    result = ws.evaluate("m", dataset="b", where="view = 'PA'", engine="inline")
    assert result.metrics["images"] == len(ws.query("from predictions")) - before == 12
    assert list(result.audit[2].per_class) == ["Effusion", "Marker"]


def test_an_ablation_has_the_models_mean_auc(ws, first, capsys):
    [row] = ws.ablate("m")
    assert row.metrics["roc_auc"] == pytest.approx(first[1].metrics["roc_auc"])
    assert f"{row.metrics['roc_auc']:.3f}" in said(listings.ablations, [row], capsys)


def test_each_finding_has_its_own_heat_map(ws, tmp_path, capsys):
    def explain(pixels, label=None):
        Image.fromarray(pixels).save(tmp_path / "new.png")
        return ws.explain(tmp_path / "new.png", model="m", label=label, out=tmp_path / "why.png")

    both = drawn(203, 0)[0]
    likeliest, marker, effusion = (explain(both, label) for label in (None, "marker", "Effusion"))
    assert likeliest.label == "Effusion|Marker"
    assert likeliest.probability == max(marker.probability, effusion.probability)
    assert marker.peak[0] < 0.45 and marker.peak[1] < 0.2
    away = distance_transform_edt((both.astype(int) - draw_phantom(203))[30:] <= 15)
    assert away[int(effusion.peak[1] * SIZE) - 30, int(effusion.peak[0] * SIZE)] < 0.1 * SIZE

    neither = explain(drawn(200, 0)[0])
    assert neither.label == "" and neither.probability == pytest.approx(
        1 - neither.confidence, abs=1e-7
    )
    assert "predicts no finding" in said(listings.explanation, neither, capsys)


def test_references_are_training_images_known_to_lack_the_finding(ws):
    model, blank = ws.model("m"), {224: np.zeros((224, 224), np.uint8)}
    found, compared = references(model, [blank] * 2, [0, 1], ["", ""])
    sql = "select path from splits join files using (image_id) where part = 'train'"
    truth = {}
    for path in ws.query(sql)["path"].to_pylist():
        pixels, *labels = drawn(*map(int, Path(path).stem.split("-")))
        truth[resize(pixels, 224).tobytes()] = labels
    for finding, own in enumerate(compared):
        assert [truth[found[at][224].tobytes()][finding] for at in own] == [0] * 8


def test_patients_with_several_classes_are_left_out_and_counted(ws, first, tiny, tmp_path, capsys):
    with (tmp_path / "one.csv").open("w") as file:
        file.write("path,patient,label,view\n")
        for patient, visit in np.ndindex(60, 2):
            label = "wet" if drawn(patient, visit)[1] else "dry"
            file.write(f"{patient}-{visit}.png,who{patient}x,{label},PA\n")
    ws.ingest(first[0] / "images", labels=tmp_path / "one.csv", dataset="one")
    ws.train("one", name="one", set=tiny, test_size=0.5, **QUICK)
    result = ws.evaluate("one", per="patient", by="view", **QUICK)
    sql = """select count(distinct s.label) from splits s join labels l using (image_id)
             where model = 'one@1' and dataset = 'one' and s.part = 'test' group by patient_id"""
    classes = ws.query(sql)[0].to_pylist()
    assert result.left_out == {"patients whose images have different classes": classes.count(2)}
    assert (
        result.metrics["images"] == result.by_column["view"]["PA"]["patients"] == classes.count(1)
    )
    assert "patients" in said(summaries.evaluate, result, capsys)
    with pytest.raises(CxrflowError, match="same classes and task"):
        ws.evaluate("one", "m", dataset="one", **QUICK)
