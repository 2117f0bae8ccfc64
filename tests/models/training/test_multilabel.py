"""Several findings an image, through the Python API."""

import csv
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import cxrflow
from cxrflow import CxrflowError

pytestmark = pytest.mark.slow
QUICK = {"audit": False, "engine": "inline"}


def write_table(phantoms, file):
    """Effusion is what was drawn. Odd is unknown for some, and one patient alone has Rare."""
    with file.open("w", newline="") as out:
        table = csv.writer(out)
        table.writerow(["path", "patient", "study_id", "Effusion", "Odd", "Rare", "age"])
        for number, path in enumerate(sorted(phantoms.rglob("*.png"), key=lambda p: p.name)):
            odd = -1 if number % 7 == 0 else "" if number % 4 == 0 else number % 2
            said = [int(path.parent.name == "effusion"), odd, int(number == 0)]
            name = path.relative_to(phantoms)
            table.writerow([name, f"p{number // 2}", number // 2 % 2, *said, 9 + number])
    return file


@pytest.fixture(scope="module")
def first(tmp_path_factory, phantoms, tiny):
    folder = tmp_path_factory.mktemp("multilabel")
    ws, table = (
        cxrflow.open(folder / "store", progress=False),
        write_table(phantoms, folder / "t.csv"),
    )
    return folder, ws.run(phantoms, labels=table, name="m", set=tiny, test_size=0.3, **QUICK)


@pytest.fixture
def ws(first, tmp_path):
    return cxrflow.open(shutil.copytree(first[0] / "store", tmp_path / "store"), progress=False)


def parts(ws, model):
    rows = ws.query("select image_id, part from splits where model = ?", [model]).to_pylist()
    return {row["image_id"]: row["part"] for row in rows}


def test_a_rare_finding_is_named_and_the_others_are_measured_where_known(first, ws):
    result = first[1]
    assert result.classes == ("Effusion", "Odd") and list(result.findings_left_out) == ["Rare"]
    sql = """select probabilities, value from predictions
             left join (from findings where finding = ?) using (image_id) where part = 'test'"""
    for at, name in enumerate(result.classes):
        rows = [r for r in ws.query(sql, [name]).to_pylist() if r["value"] != "uncertain"]
        truth, scores = (
            [r["value"] == "positive" for r in rows],
            [r["probabilities"][at] for r in rows],
        )
        expected = roc_auc_score(truth, scores)
        assert result.metrics["per_class"][name]["roc_auc"] == pytest.approx(expected)
    assert ws.status()["models"][0]["changed_labels"] == 0


def test_each_finding_keeps_its_own_target_through_retraining_and_export(
    ws, phantoms, tiny, tmp_path
):
    low = ws.threshold("m", label="Odd", sensitivity=0.8)
    ws.threshold("m", label="effusion", sensitivity=0.5)
    scores = ws.model("m").predict(sorted(phantoms.rglob("*.png"))).to_pylist()
    assert all(
        ("Odd" in row["label"].split("|")) == (row["p_Odd"] >= low.threshold) for row in scores
    )
    again = ws.train("phantoms", name="m", set=tiny, seed=1, **QUICK)
    assert [(p["label"], p["target"]) for p in again.operating_points] == [
        ("Effusion", 0.5),
        ("Odd", 0.8),
    ]

    other, image = cxrflow.open(tmp_path / "other", progress=False), scores[0]["path"]
    other.import_(ws.export("m", tmp_path / "m.cxr").file)
    theirs, ours = (w.model("m").predict(image).drop_columns("model") for w in (other, ws))
    assert theirs == ours


def test_a_cohort_moves_no_image_and_is_saved_but_not_exported(ws, tiny, tmp_path):
    options = {"set": tiny, "test_size": 0.3, "findings": "effusion", **QUICK}
    result = ws.train("phantoms", name="older", where="age > 20 and patient_id != 'p9'", **options)
    kept, everyone = parts(ws, result.model), parts(ws, "m@1")
    assert result.classes == ("Effusion",) and result.left_out == {"outside --where": 14}
    assert kept.items() < everyone.items() and len(kept) == len(everyone) - 14
    assert "p9" in ws.model("older").manifest.protocol.where
    ws.export("older", tmp_path / "m.cxr")
    assert b"'p9'" not in (tmp_path / "m.cxr").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"findings": ["Efusion"]}, "The findings are: Effusion, Odd, Rare"),
        ({"findings": ["Rare"]}, "Nothing can be learned"),
        ({"where": "agee > 3"}, "agee.*\n.*The columns are .* age"),
        ({"where": "age > 900"}, "selects no image"),
        ({"findings": ["Odd"], "classes": ["a", "b"]}, "one kind"),
    ],
)
def test_a_mistake_is_named_before_any_image_is_decoded(
    first, phantoms, tiny, tmp_path, options, message
):
    ws = cxrflow.open(tmp_path / "new", progress=False)
    with pytest.raises(CxrflowError, match=message):
        ws.run(phantoms, labels=first[0] / "t.csv", set=tiny, **options)
    assert not ws.store.exists() or not len(ws.query("from images"))


def test_a_patients_row_has_the_mean_of_its_images(ws, phantoms, tmp_path):
    result = ws.score(phantoms, model="m", per="patient", out=tmp_path / "patients.parquet")
    sql = """select patient_id, avg(probabilities[1]) as mean, count(*) as images
             from predictions join patients using (image_id) group by 1 order by 1"""
    expected, rows = ws.query(sql), pq.read_table(tmp_path / "patients.parquet")
    assert rows["patient"] == expected["patient_id"] and rows["images"] == expected["images"]
    np.testing.assert_allclose(rows["p_Effusion"], expected["mean"], rtol=1e-5)
    called = sum("Effusion" in label for label in rows["label"].to_pylist())
    assert (result.units, result.labels["Effusion"]) == (len(rows), called)
    assert ws.score(phantoms, model="m", per="study").units == len(rows)


def test_a_network_is_fine_tuned_on_findings(ws, tiny):
    settings = tiny | {"schedules.*.phases": [{"epochs": 1, "rate": 1e-4, "trains": "all"}]}
    result = ws.train("phantoms", name="tuned", recipe="chexnet", set=settings, **QUICK)
    sums = [
        sum(p)
        for p in ws.query("from predictions where model = 'tuned@1'")["probabilities"].to_pylist()
    ]
    assert result.classes == ("Effusion", "Odd") and np.ptp(sums) > 0
