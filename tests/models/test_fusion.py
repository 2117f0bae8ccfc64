"""The decision rule: classes count equally, and probabilities keep the real prevalence."""

import csv
import gzip
import shutil

import numpy as np
import pytest

from cxrflow.heads import KernelSVM
from cxrflow.models.fusion import Fusion
from cxrflow.models.recipes.loading import builtin_recipes, load_recipe
from cxrflow.tasks.task import MultiClass

pytestmark = pytest.mark.slow


def draw(rng, rows, prevalence):
    """Overlapping Gaussian classes, with more noise than signal."""
    labels = rng.choice(len(prevalence), rows, p=prevalence)
    return rng.standard_normal((rows, 20)) + 1.3 * np.eye(20)[labels], labels


@pytest.mark.parametrize("prevalence", [(0.94, 0.06), (0.8, 0.15, 0.05)])
@pytest.mark.parametrize("streaming_above", [20_000, 1])
def test_a_rare_class_is_called_and_keeps_its_prevalence(prevalence, streaming_above):
    rng, classes = np.random.default_rng(0), len(prevalence)
    (X, y), (new, truth) = draw(rng, 1200, prevalence), draw(rng, 6000, prevalence)
    head = KernelSVM(streaming_above=streaming_above, landmarks=200, balanced=True).fit(X, y)
    seen = np.bincount(y) / len(y)
    fusion = Fusion.of(load_recipe("default"), MultiClass(tuple("abc"[:classes])), seen)
    fusion = fusion.calibrated(head.held_out_.scores, y[head.held_out_.rows])
    labels, probabilities = fusion.decide(head.class_scores(new))
    assert min((labels[truth == c] == c).mean() for c in range(classes)) > 0.6
    np.testing.assert_allclose(probabilities.mean(axis=0), seen, atol=0.015)


@pytest.mark.parametrize(
    ("class_weights", "label", "rare"), [(False, 1, 0.3), (True, 0, 0.03 / (0.03 + 0.63))]
)
def test_an_uncalibrated_softmax_counts_the_prevalence_once(class_weights, label, rare):
    overrides = {"decision": "balanced", "schedules.sgd.class_weights": class_weights}
    fusion = Fusion.of(
        load_recipe("transfer", overrides), MultiClass(("common", "rare")), (0.9, 0.1)
    )
    labels, probabilities = fusion.decide(fusion.logits([np.array([[0.7, 0.3]])]))
    assert (labels[0], probabilities[0, 1]) == (label, pytest.approx(rare))


def test_only_the_published_recipes_decide_by_the_largest_score():
    balanced = [name for name in builtin_recipes() if load_recipe(name).balanced]
    assert balanced == ["chexnet", "default", "dinov2"]


def test_a_fine_tuned_dictionary_holds_out_images_to_be_balanced():
    assert load_recipe("augmented-ensemble").validation_share is None
    assert load_recipe("augmented-ensemble", {"decision": "balanced"}).validation_share == 0.1


def test_every_result_follows_the_one_rule(ws, phantoms, tmp_path, tiny):
    data = shutil.copytree(phantoms, tmp_path / "data")
    for number, file in enumerate(sorted(data.rglob("*.png"))):
        if number % 3:  # Labels that are mostly one class, and that no model can tell for sure.
            file.rename(data / "normal" / file.name)
    result = ws.run(data, name="m", set=tiny, split_by="image", test_size=0.4, audit=False)
    rows = ws.query("""select p.*, l.label as truth
                       from predictions p join labels l using (image_id)""").to_pydict()
    said, truth = ([result.classes.index(c) for c in rows[key]] for key in ("label", "truth"))
    said, truth, probabilities = np.array(said), np.array(truth), np.array(rows["probabilities"])
    test = np.array(rows["part"]) == "test"

    assert (said == (probabilities / np.bincount(truth[~test])).argmax(axis=1)).all()
    assert (said != probabilities.argmax(axis=1))[test].any()
    assert rows["confidence"] == probabilities[np.arange(len(said)), said].tolist()
    confusion = np.bincount(3 * truth[test] + said[test], minlength=9).reshape(3, 3).tolist()
    for metrics in (result.metrics, result.fits[0]["metrics"], ws.ablate("m")[0].metrics):
        assert metrics["confusion"] == confusion
        assert metrics["roc_auc"] == pytest.approx(result.metrics["roc_auc"])
    [listed] = ws.status()["models"]
    for name in ("balanced_accuracy", "roc_auc"):
        assert listed[name] == pytest.approx(result.metrics[name])

    ws.threshold("m", label="effusion", sensitivity=0.2)
    sql = "select label from predictions where model = 'm@2' and part = 'test'"
    stored = ws.query(sql)[0].to_pylist()
    called = np.sum(ws.evaluate("m", audit=False).metrics["confusion"], axis=0)
    assert called.tolist() == [stored.count(name) for name in result.classes]


def test_effusion_is_called_on_real_radiographs(ws, real_data, tmp_path):
    with gzip.open(real_data / "tables" / "Data_Entry_2017_v2020.csv.gz", "rt") as table:
        findings = {row["Image Index"][:-4]: row["Finding Labels"] for row in csv.DictReader(table)}
    for name in sorted((real_data / "nih" / "train_val_list.txt").read_text().split())[::5]:
        file = (real_data / "nih" / "images" / name).with_suffix(".jpg")
        folder = tmp_path / "nih" / ("effusion" if "Effusion" in findings[file.stem] else "other")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    metrics = ws.run(tmp_path / "nih", folds=5, audit=False).metrics
    effusion = metrics["per_class"]["effusion"]
    assert effusion["images"] < 0.15 * metrics["images"]
    assert min(effusion["sensitivity"], effusion["specificity"]) >= 0.6
