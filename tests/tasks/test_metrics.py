import json

import numpy as np
import pytest
from sklearn import metrics as reference

from cxrflow.errors import CxrflowError
from cxrflow.tasks.metrics import classification_metrics, mean_metrics

CLASSES = ("a", "b", "c", "d")


def measure(truth, predicted, classes=CLASSES):
    return classification_metrics(np.array(truth, int), np.array(predicted, int), classes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(12))
def test_metrics_equal_scikit_learns_also_when_classes_are_absent(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.integers(0, 4, (2, [3, 6, 200][seed % 3]))
    ours, labels = measure(truth, predicted), range(4)
    assert json.loads(json.dumps(ours, allow_nan=False)) == ours
    assert ours["accuracy"] == pytest.approx(reference.accuracy_score(truth, predicted))
    tested = np.isin(labels, truth)
    macro_f1 = reference.f1_score(truth, predicted, labels=np.unique(truth), average="macro")
    assert ours["macro_f1"] == pytest.approx(macro_f1)
    balanced = reference.balanced_accuracy_score(truth, predicted)
    assert ours["balanced_accuracy"] == ours["sensitivity"] == pytest.approx(balanced)
    assert ours["confusion"] == reference.confusion_matrix(truth, predicted, labels=labels).tolist()

    scores = reference.precision_recall_fscore_support(
        truth, predicted, labels=labels, zero_division=np.nan
    )
    expected = dict(zip(("precision", "sensitivity", "f1", "images"), scores, strict=True))
    for name in ("precision", "f1"):
        expected[name][~tested] = np.nan
    expected["specificity"] = [
        reference.recall_score(truth != c, predicted != c, zero_division=np.nan) for c in labels
    ]
    expected["one_vs_rest_accuracy"] = [
        reference.accuracy_score(truth == c, predicted == c) for c in labels
    ]
    for name, values in expected.items():
        np.testing.assert_allclose(
            np.array([ours["per_class"][c][name] for c in CLASSES], float), values
        )
    for name in ("specificity", "precision", "one_vs_rest_accuracy"):
        values = [v for v in np.array(expected[name])[tested] if not np.isnan(v)]
        assert ours[name] == (pytest.approx(np.mean(values)) if values else None)


def test_no_images_give_no_rates():
    result = measure([], [])
    assert (result["images"], result["accuracy"], result["macro_f1"]) == (0, None, None)


def test_narrow_integers_do_not_overflow():
    labels = np.arange(20, dtype=np.uint8)
    assert classification_metrics(labels, labels, [str(n) for n in labels])["accuracy"] == 1


@pytest.mark.parametrize("predicted", [[0], [0, 4], [0, -1]])
def test_predictions_that_do_not_fit_are_refused(predicted):
    with pytest.raises(CxrflowError, match="Metrics need"):
        measure([0, 1], predicted)


def test_rates_are_averaged_where_defined_and_counts_are_summed():
    fits = [measure([0, 1, 1, 1], [0, 1, 1, 1], "ab"), measure([0, 0], [0, 1], "ab")]
    mean = mean_metrics(fits)
    assert mean.keys() == fits[0].keys() | {"accuracy_sd"}
    assert (mean["images"], mean["accuracy"], mean["confusion"]) == (6, 0.75, [[2, 1], [0, 3]])
    assert mean["accuracy_sd"] == pytest.approx(np.std([1, 0.5], ddof=1))
    assert [row["sensitivity"] for row in mean["per_class"].values()] == [0.75, 1]
    assert [row["images"] for row in mean["per_class"].values()] == [3, 3]


def test_the_mean_of_one_fit_is_that_fit_with_no_spread():
    fit = measure([0, 1, 2], [0, 1, 1])
    assert mean_metrics([fit]) == fit | {"accuracy_sd": None}


@pytest.mark.parametrize("class_lists", [[], ["ab", "ba"]])
def test_only_like_fits_are_averaged(class_lists):
    with pytest.raises(CxrflowError, match="same classes"):
        mean_metrics([measure([0], [0], classes) for classes in class_lists])
