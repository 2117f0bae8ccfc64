import json
import os
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtri, softmax
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.summary import by_value, difference, summarise
from cxrflow.tasks.metrics import classification_metrics, mean_metrics
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import MultiClass

EVEN, RARE = (1 / 3, 1 / 3, 1 / 3), (0.1, 0.45, 0.45)
# The table in docs/evaluation.md takes 1,000. Fewer can show only a gross fault, so the bounds on
# coverage give way by the noise that they leave.
TRIALS = int(os.environ.get("CXRFLOW_COVERAGE_TRIALS", 200))
SLACK = 0.03 if TRIALS < 1000 else 0
POPULATION = 200 * TRIALS
SEEDS = range(200_000, 200_000 + TRIALS)


def simulate(seed, images, prior=EVEN, skill=1.8, folds=1, rival=False):
    """A calibrated model. Patients have 1 to 4 images, one class, and half of the noise.

    A rival model has the patients' half of the noise in common with the first.
    """
    rng, size = np.random.default_rng(seed), len(prior)
    groups = np.repeat(np.arange(images), rng.integers(1, 5, images))[:images]
    truth = rng.choice(size, images, p=prior)[groups]
    shared, own = rng.normal(0, np.sqrt(0.5), (2, images, size))
    if rival:
        own = rng.permutation(own)
    evidence = skill * np.eye(size)[truth] + shared[groups] + own
    chances = softmax(skill * evidence + np.log(prior), axis=1)
    names = tuple("abcdefghij"[:size])
    return Outcomes(
        MultiClass(names), truth, chances.argmax(axis=1), chances, groups, groups % folds
    )


def expected(outcomes):
    """Metrics of one fit from scikit-learn: overall, and of the first class."""
    truth, predicted, chances = outcomes.truth, outcomes.predicted, outcomes.probabilities
    members = np.eye(len(outcomes.classes))[truth]
    precision, recall, f1, _ = reference.precision_recall_fscore_support(
        truth, predicted, zero_division=np.nan
    )
    rest = reference.multilabel_confusion_matrix(truth, predicted)[:, 0]
    rates = {
        "sensitivity": recall,
        "precision": precision,
        "f1": f1,
        "specificity": rest[:, 0] / rest.sum(axis=1),
        "false_positive_rate": rest[:, 1] / rest.sum(axis=1),
        "roc_auc": reference.roc_auc_score(members, chances, average=None),
        "pr_auc": reference.average_precision_score(members, chances, average=None),
    }
    overall = {name: np.nanmean(values) for name, values in rates.items()}
    overall["macro_f1"] = overall.pop("f1")
    overall["accuracy"] = reference.accuracy_score(truth, predicted)
    overall["balanced_accuracy"] = reference.balanced_accuracy_score(truth, predicted)
    overall["log_loss"] = reference.log_loss(truth, chances)
    return overall, {name: values[0] for name, values in rates.items()}


def width(summary, metric="accuracy"):
    low, high = summary["intervals"][metric]
    return high - low


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("prior", [EVEN, RARE, (0.3, 0.7)])
@pytest.mark.parametrize("tied", [False, True])
def test_metrics_are_means_over_fits_of_scikit_learns(folds, prior, tied):
    outcomes = simulate(1, 400, prior, folds=folds)
    if tied:
        coarse = np.ceil(outcomes.probabilities * 4)
        outcomes = replace(outcomes, probabilities=coarse / coarse.sum(axis=1, keepdims=True))
    summary = summarise(outcomes)
    fits = [expected(outcomes.take(outcomes.fits == fit)) for fit in range(folds)]
    for level, ours in enumerate((summary, summary["per_class"]["a"])):
        for name in fits[0][level]:
            assert ours[name] == pytest.approx(np.mean([fit[level][name] for fit in fits])), name


def test_calibration_error_is_the_weighted_gap_of_the_reliability_curve():
    outcomes = simulate(2, 500)
    confidence = outcomes.probabilities.max(axis=1)
    seen, claimed = calibration_curve(outcomes.truth == outcomes.predicted, confidence, n_bins=10)
    counts = np.histogram(confidence, 10, (0, 1))[0]
    gap = np.average(np.abs(seen - claimed), weights=counts[counts > 0])
    assert summarise(outcomes)["calibration_error"] == pytest.approx(gap)


def test_calibrated_probabilities_stay_so_when_the_label_is_not_the_likeliest_class():
    outcomes = simulate(0, 20_000, RARE, skill=0.8)
    balanced = replace(outcomes, predicted=(outcomes.probabilities / RARE).argmax(axis=1))
    assert np.mean(balanced.predicted != outcomes.predicted) > 0.2
    assert summarise(balanced)["calibration_error"] < 0.015


class PartlyLabelled(MultiClass):
    """Whether an image of class c also has class a is unknown."""

    def known(self, targets):
        known = super().known(targets)
        known[targets == 2, 0] = False
        return known


def test_an_unknown_label_counts_in_no_metric_of_its_class():
    outcomes = simulate(0, 300, folds=2)
    masked = summarise(replace(outcomes, task=PartlyLabelled(outcomes.classes)))["per_class"]
    for name, rows in (("a", outcomes.truth != 2), ("b", outcomes.truth >= 0)):
        kept = summarise(outcomes.take(rows))["per_class"][name]
        for metric, interval in kept.pop("intervals").items():
            assert masked[name]["intervals"][metric] == pytest.approx(interval, abs=0.02)
        assert {metric: masked[name][metric] for metric in kept} == pytest.approx(kept)


@pytest.mark.parametrize("seed", range(24))
def test_tiny_sets_keep_the_counted_metrics_and_have_an_interval_around_each_value(seed):
    outcomes = simulate(seed, [1, 2, 5, 14][seed % 4], RARE, folds=1 + seed % 3)
    summary = summarise(outcomes)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary == summarise(outcomes)
    fits = [outcomes.take(outcomes.fits == fit) for fit in np.unique(outcomes.fits)]
    counted = mean_metrics([classification_metrics(f.truth, f.predicted, "abc") for f in fits])
    pairs = [(summary["per_class"][name], row) for name, row in counted.pop("per_class").items()]
    for ours, plain in [(summary, counted), *pairs]:
        assert {name: ours[name] for name in plain} == plain
        for name, interval in ours["intervals"].items():
            assert (interval is None) == (ours[name] is None)
            if interval:
                assert 0 <= interval[0] <= ours[name] <= interval[1]
                assert interval[1] <= 1 or name == "log_loss"


def test_a_class_with_no_test_image_has_no_area_and_stays_out_of_the_mean():
    outcomes = simulate(0, 200)
    summary = summarise(outcomes.take(outcomes.truth != 0))
    a, b, c = summary["per_class"].values()
    assert (a["sensitivity"], a["roc_auc"], a["pr_auc"]) == (None, None, None)
    assert summary["roc_auc"] == pytest.approx((b["roc_auc"] + c["roc_auc"]) / 2)


def test_a_set_of_one_class_is_measured_on_that_class_alone():
    outcomes = simulate(0, 300)
    summary = summarise(outcomes.take(outcomes.truth == 0))
    a, b, _ = summary["per_class"].values()
    assert summary["specificity"] is summary["intervals"]["specificity"] is None
    assert b["f1"] is b["precision"] is None and 0 < b["specificity"] < 1
    for mean, rate in (("macro_f1", "f1"), ("one_vs_rest_accuracy",) * 2):
        assert summary[mean] == a[rate]
        assert summary["intervals"][mean] == pytest.approx(a["intervals"][rate], abs=0.01)


def test_a_class_counts_only_in_the_folds_and_subgroups_that_have_it():
    outcomes = simulate(0, 900, folds=3)
    outcomes = outcomes.take((outcomes.truth != 0) | (outcomes.fits == 0))
    summary, parts = summarise(outcomes), by_value(outcomes, outcomes.fits.tolist())
    for fit, part in enumerate(parts.values()):
        own = outcomes.take(outcomes.fits == fit)
        f1 = reference.f1_score(own.truth, own.predicted, labels=np.unique(own.truth), average=None)
        assert part["macro_f1"] == pytest.approx(f1.mean())
    assert summary["macro_f1"] == pytest.approx(np.mean([p["macro_f1"] for p in parts.values()]))
    assert summary["per_class"]["a"]["f1"] == parts["0"]["per_class"]["a"]["f1"]
    assert width(summary, "macro_f1") < 0.12


@pytest.mark.parametrize(
    ("images", "prior", "skill", "folds"),
    [
        (60, EVEN, 1.8, 1),
        (60, EVEN, 3.1, 1),
        (300, RARE, 1.8, 5),
        (200, (0.1,) * 10, 2.5, 1),
        (500, EVEN, 1.8, 1),
    ],
    ids=["small", "nearly perfect", "rare class in folds", "ten classes", "larger"],
)
@pytest.mark.slow
def test_intervals_cover_the_population_value(images, prior, skill, folds):
    overall, first = expected(simulate(0, POPULATION, prior, skill))
    overall["calibration_error"] = 0
    covered = {}
    for seed in SEEDS:
        summary = summarise(simulate(seed, images, prior, skill, folds), TRIALS + seed)
        for mark, ours, true in (("", summary, overall), ("a.", summary["per_class"]["a"], first)):
            for name, value in true.items():
                low, high = ours["intervals"][name]
                covered.setdefault(mark + name, []).append(low <= value <= high)
    coverage = {name: round(float(np.mean(hits)), 3) for name, hits in covered.items()}
    print(f"accuracy {overall['accuracy']:.2f}, coverage {coverage}")
    assert min(coverage.values()) >= 0.93 - SLACK
    assert max(coverage["roc_auc"], coverage["a.roc_auc"]) <= 0.98 + SLACK / 2
    assert np.mean(list(coverage.values())) >= 0.94


def test_many_patients_give_the_textbook_interval():
    outcomes = replace(simulate(0, 10_000), groups=np.arange(10_000))
    summary = summarise(outcomes)
    error = np.sqrt(summary["accuracy"] * (1 - summary["accuracy"]) / 10_000)
    assert width(summary) == pytest.approx(2 * 1.96 * error, rel=0.1)


def test_a_perfect_score_on_few_images_is_not_certain():
    summary = summarise(replace(simulate(0, 60, skill=9), groups=np.arange(60)))
    assert summary["accuracy"] == summary["roc_auc"] == 1
    for name in ("accuracy", "balanced_accuracy", "macro_f1", "pr_auc"):
        assert 0.93 < summary["intervals"][name][0] < 0.97
    assert 0.95 < summary["intervals"]["roc_auc"][0] < 0.98


def ranked(positives, negatives, misranked=0):
    """Independent images. The lowest positive lies below `misranked` of the negatives."""
    rows = np.arange(positives + negatives)
    truth = (rows >= negatives).astype(int)
    ranks = np.where(rows == negatives, negatives - misranked - 0.5, rows)
    chances = (ranks + 1) / (len(rows) + 1)
    probabilities = np.stack([1 - chances, chances], axis=1)
    return Outcomes(MultiClass(("a", "b")), truth, truth, probabilities, rows, 0 * rows)


def test_a_perfect_auc_rules_out_what_would_hardly_ever_give_one():
    summary = summarise(ranked(8, 16))
    low, high = summary["intervals"]["roc_auc"]
    assert (summary["roc_auc"], high) == (1, 1)
    assert summary["per_class"]["b"]["intervals"]["roc_auc"] == pytest.approx([low, high])
    assert 0.8 < low < 0.9
    scores = np.random.default_rng(0).normal(size=(20_000, 24))
    positives = scores[:, :8] + np.sqrt(2) * ndtri(low)
    assert np.mean(positives.min(axis=1) > scores[:, 8:].max(axis=1)) < 0.025


def test_the_limit_of_an_auc_does_not_leap_at_a_perfect_score():
    lows = [summarise(ranked(8, 16, wrong))["intervals"]["roc_auc"][0] for wrong in (0, 1, 4, 16)]
    assert lows[0] == pytest.approx(lows[1], abs=0.05)
    assert lows[1] > lows[2] > lows[3]


def test_many_patients_give_delongs_interval():
    outcomes = replace(simulate(0, 4000, (0.3, 0.7), skill=1), groups=np.arange(4000))
    scores, positive = outcomes.probabilities[:, 1], outcomes.truth == 1
    above = scores[positive, None] > scores[~positive]
    error = np.sqrt(sum(above.mean(axis).var() / above.shape[1 - axis] for axis in (0, 1)))
    assert width(summarise(outcomes), "roc_auc") == pytest.approx(2 * 1.96 * error, rel=0.1)


def test_testing_the_same_images_again_does_not_narrow_the_interval():
    once = simulate(0, 150)
    again = replace(once.take(np.tile(np.arange(150), 4)), fits=np.repeat(np.arange(4), 150))
    assert width(summarise(again)) == pytest.approx(width(summarise(once)))


def test_patients_alone_in_their_folds_still_vary():
    truth, predicted = np.tile([0, 1], 10), np.tile([0, 1, 1, 1], 5)
    rows = np.arange(20)
    outcomes = Outcomes(
        MultiClass(("a", "b")), truth, predicted, np.eye(2)[predicted], rows, rows // 2
    )
    assert width(summarise(outcomes)["per_class"]["a"], "sensitivity") > 0.5


@pytest.mark.slow
def test_intervals_of_differences_cover_the_population_value():
    def pair(seed, images):
        return simulate(seed, images, skill=2.2), simulate(seed, images, skill=1.8, rival=True)

    better, worse = (expected(outcomes)[0] for outcomes in pair(0, POPULATION))
    covered = {}
    for seed in SEEDS:
        for name, found in difference(*pair(seed, 120), TRIALS + seed).items():
            low, high = found["interval"]
            covered.setdefault(name, []).append(low <= better[name] - worse[name] <= high)
    coverage = {name: round(float(np.mean(hits)), 3) for name, hits in covered.items()}
    print(f"coverage {coverage}")
    assert 0.93 - SLACK / 3 <= min(coverage.values()) <= max(coverage.values()) <= 0.98 + SLACK / 2


def test_pairing_shows_a_gap_that_separate_intervals_hide():
    a, b = simulate(0, 600, skill=1.95), simulate(0, 600, skill=1.8)
    first, second, gaps = summarise(a), summarise(b), difference(a, b)
    assert first["intervals"]["accuracy"][0] < second["intervals"]["accuracy"][1]
    assert gaps["accuracy"]["interval"][0] > 0
    for name, gap in gaps.items():
        assert gap["difference"] == pytest.approx(first[name] - second[name])


@pytest.mark.parametrize(("images", "skill"), [(24, 9), (24, 1.8), (600, 1.8)])
def test_the_same_probabilities_differ_by_exactly_nothing(images, skill):
    outcomes, nothing = simulate(0, images, skill=skill), {"difference": 0, "interval": [0, 0]}
    assert list(difference(outcomes, outcomes).values()) == [nothing] * 4
    gaps = difference(outcomes, replace(outcomes, predicted=0 * outcomes.predicted))
    assert gaps["roc_auc"] == nothing
    assert gaps["accuracy"]["interval"][0] < gaps["accuracy"]["difference"] > 0


@pytest.mark.parametrize("mistakes", [0, 1, 2, 3])
def test_a_few_disagreements_leave_a_difference_open(mistakes):
    best, other = ranked(30, 30), ranked(30, 30, misranked=1)
    other = replace(other, predicted=np.where(np.arange(60) < mistakes, 1, other.predicted))
    for gap in difference(best, other).values():
        assert gap["interval"][0] < 0 < gap["interval"][1]


def test_an_undefined_metric_has_no_difference():
    outcomes = simulate(0, 60)
    one_class = outcomes.take(outcomes.truth == 0)
    assert difference(one_class, one_class)["roc_auc"] == {"difference": None, "interval": None}


def test_models_are_compared_on_the_same_rows_only():
    with pytest.raises(CxrflowError, match="same images"):
        difference(simulate(0, 60), simulate(1, 60))


def test_each_value_of_a_column_is_summarised_with_the_missing_last():
    outcomes = simulate(0, 80)
    found = by_value(outcomes, ["PA", None, " AP", ""] * 20)
    assert {name: row["images"] for name, row in found.items()} == {
        "AP": 20,
        "PA": 20,
        "(missing)": 40,
    }
    assert found["PA"] == summarise(outcomes.take(np.arange(0, 80, 4)))


def test_few_numbers_are_listed_in_order_and_many_are_binned():
    outcomes = simulate(0, 81)
    assert list(by_value(outcomes, ["10", "9", "100"] * 27)) == ["9", "10", "100"]
    found = by_value(outcomes, [*map(str, range(1, 81)), "NaN"])
    assert list(found) == ["1 to 20", "21 to 40", "41 to 60", "61 to 80", "(missing)"]
    assert [row["images"] for row in found.values()] == [20, 20, 20, 20, 1]


def test_a_conflict_is_listed_apart_and_leaves_numbers_numbers():
    found = by_value(simulate(0, 82), [*map(str, range(1, 81)), None, "(conflicting)"])
    assert list(found)[3:] == ["61 to 80", "(conflicting)", "(missing)"]


@pytest.mark.parametrize(
    ("values", "message"), [([f"p{n}" for n in range(60)], "at most 50"), (["x"], "one a row")]
)
def test_unfit_columns_are_refused(values, message):
    with pytest.raises(CxrflowError, match=message):
        by_value(simulate(0, 60), values)


@pytest.mark.parametrize(
    "change",
    [
        {"truth": np.array([0, 3])},
        {"groups": np.array([0])},
        {"fits": np.array([0.0, 1.0])},
        {"probabilities": np.full((2, 3), np.nan)},
        {"probabilities": np.full((2, 2), 0.5)},
        {"task": MultiClass(("a", "a", "b"))},
    ],
)
def test_outcomes_that_do_not_fit_together_are_refused(change):
    with pytest.raises(CxrflowError):
        replace(simulate(0, 2), **change)


def test_no_rows_cannot_be_summarised():
    with pytest.raises(CxrflowError, match="no test images"):
        summarise(simulate(0, 2).take(np.zeros(2, bool)))
