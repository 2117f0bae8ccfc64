"""An operating point belongs to a name, and is fitted again for each of its versions."""

import tarfile
from pathlib import Path

import pytest

import cxrflow
from cxrflow.store.tables.table import Table

pytestmark = pytest.mark.slow


@pytest.fixture
def aimed(trained):
    """`m` means `m@2`, which is `m@1` with an operating point."""
    trained.threshold("m", label="opacity", sensitivity=0.9)
    return trained


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "store" / "released" / "format-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return cxrflow.open(tmp_path / "store", progress=False)


def targets(ws):
    points = {row["model"]: row["operating_point"] for row in ws.status()["models"]}
    return {model: point and (point["label"], point["target"]) for model, point in points.items()}


def test_a_repeated_run_keeps_the_threshold_and_makes_no_version(aimed, phantoms, tiny):
    result = aimed.run(phantoms, name="m", set=tiny, audit=False)
    assert (result.model, result.reused, result.operating_point["target"]) == ("m@2", True, 0.9)
    assert aimed.threshold("m", label="opacity", sensitivity=0.9).model == "m@2"
    assert targets(aimed) == {"m@1": None, "m@2": ("opacity", 0.9)}
    assert aimed.score(phantoms, model="m").model == "m@2"


def test_a_retraining_gets_a_threshold_of_its_own_which_clear_drops(aimed, phantoms, tiny):
    def train(name):
        return aimed.train("phantoms", name=name, set=tiny, folds=3, audit=False)

    first, again, elsewhere = train("m"), train("m"), train("other")
    assert (first.model, again.model, again.reused, elsewhere.reused) == ("m@3", "m@3", True, True)
    threshold = first.operating_point["threshold"]
    assert threshold != aimed.model("m@2").manifest.operating_point.threshold
    assert aimed.score(phantoms, model="m").computed == 0
    sql = "select label = 'opacity', probabilities[3] >= ? from predictions where model = 'm@3'"
    called, above = aimed.query(sql, [threshold]).columns
    assert called == above and any(called.to_pylist())
    assert elsewhere.operating_point is None

    cleared = aimed.threshold("m", clear=True)
    assert (cleared.model, cleared.threshold, train("m").model) == ("m@4", None, "m@4")
    assert aimed.model("m").manifest.metrics == aimed.model("other").manifest.metrics
    assert aimed.model("m").manifest.metrics["roc_auc"] == pytest.approx(
        elsewhere.metrics["roc_auc"]
    )
    assert aimed.verify().ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"classes": ["normal", "effusion"]}, "no class"), ({"max_per_class": 6}, "needs 9 held-out")],
)
def test_the_name_stays_where_its_threshold_cannot_be_fitted(aimed, tiny, options, cause):
    result = aimed.train("phantoms", name="m", set=tiny, audit=False, **options)
    assert "m still means m@2" in result.threshold_error and cause in result.threshold_error
    assert (result.model, aimed.status()["names"]) == ("m@3", {"m": "m@2"})
    assert aimed.threshold("m@3", clear=True).model == aimed.model("m").name == "m@3"


def test_the_name_never_means_a_version_without_the_threshold(aimed, tiny, monkeypatch):
    merge, meant = Table._merge, []

    def watched(table, *arguments, **options):
        merge(table, *arguments, **options)
        model = aimed.model("m")
        meant.append((model.name, model.manifest.operating_point is not None))

    monkeypatch.setattr(Table, "_merge", watched)
    aimed.train("phantoms", name="m", set=tiny, seed=1, audit=False)
    assert set(meant) == {("m@2", True), ("m@3", True)}


def test_the_command_line_shows_the_threshold_and_a_name_that_stayed(cli, aimed, tiny):
    store = ["--store", aimed.store.root]
    train = ["train", "--dataset", "phantoms", "--name", "m", "--no-audit", *store]
    train += [word for key, value in tiny.items() for word in ("--set", f"{key}={value}")]
    summary = cli(*train).stdout
    assert "m@2 calls opacity" in summary and ": balanced accuracy" in summary
    assert "m still means m@2" in cli(*train, "--classes", "normal,effusion").stdout
    [row] = [line for line in cli("status", *store).stdout.splitlines() if line.startswith("m@2 ")]
    assert row.split()[1] == "m" and "for sensitivity 0.9" in row
    assert "m now means m@1" in cli("threshold", "m", "--clear", *store).stdout


def test_a_released_store_keeps_its_rule_its_target_and_its_versions(released):
    assert released.model("m").manifest.recipe.decision == "argmax"
    assert released.threshold("m", clear=True).model == "m@1"
    assert released.threshold("m", label="effusion", sensitivity=0.5).model == "m@2"
    assert targets(released) == {"m@1": None, "m@2": ("effusion", 0.5)}


def test_an_import_gets_the_names_threshold_or_leaves_the_name(aimed, tiny, tmp_path):
    def imported(**options):
        aimed.train("phantoms", name="made", set=tiny, audit=False, **options)
        return aimed.import_(aimed.export("made", tmp_path / "made.cxr").file, name="m")

    assert imported(seed=1).model == imported(seed=1).model == "m@3"
    assert targets(aimed)["m@3"] == ("opacity", 0.9)
    refused = imported(classes=["normal", "effusion"])
    assert refused.model == "m@4" and "m still means m@3" in refused.threshold_error
    aimed.remove(model="m@3")
    assert aimed.model("m").name == "m@2"
