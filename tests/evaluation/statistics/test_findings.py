import json
import os
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.statistics.summary import by_value, difference, summarise
from cxrflow.tasks.multilabel import MultiLabel
from cxrflow.tasks.outcomes import Outcomes

PRIOR = (0.1, 0.25, 0.5)
TRIALS = int(os.environ.get("CXRFLOW_COVERAGE_TRIALS", 150))


def simulate(seed, images, prior=PRIOR, skill=1.2, folds=1, unknown=0.2):
    """A calibrated model. Patients have 1 to 4 images, the same findings and half of the noise."""
    rng, shape = np.random.default_rng(seed), (images, len(prior))
    groups = np.repeat(np.arange(images), rng.integers(1, 5, images))[:images]
    present = (rng.random(shape) < prior)[groups]
    shared, own = rng.normal(0, np.sqrt(0.5), (2, *shape))
    chances = expit(skill * (skill * (present - 0.5) + shared[groups] + own) + logit(prior))
    truth = np.where(rng.random(shape) < unknown, -1, present).astype(np.int8)
    task = MultiLabel(tuple(f"f{at}" for at in range(len(prior))))
    return Outcomes(task, truth, task.decide(chances, (), prior), chances, groups, groups % folds)


def expected(outcomes, at):
    """One finding's metrics from scikit-learn, on the images where it is known."""
    columns = outcomes.truth, outcomes.predicted, outcomes.probabilities
    truth, called, chances = (column[outcomes.truth[:, at] >= 0, at] for column in columns)
    seen, claimed = calibration_curve(truth, chances, n_bins=10)
    counts = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], chances))
    specificity = reference.recall_score(truth, called, pos_label=0)
    return {
        "roc_auc": reference.roc_auc_score(truth, chances),
        "pr_auc": reference.average_precision_score(truth, chances),
        "sensitivity": reference.recall_score(truth, called),
        "specificity": specificity,
        "false_positive_rate": 1 - specificity,
        "precision": reference.precision_score(truth, called),
        "f1": reference.f1_score(truth, called),
        "balanced_accuracy": reference.balanced_accuracy_score(truth, called),
        "one_vs_rest_accuracy": reference.accuracy_score(truth, called),
        "log_loss": reference.log_loss(truth, chances),
        "calibration_error": np.average(np.abs(seen - claimed), weights=counts[counts > 0]),
    }


@pytest.mark.parametrize(
    ("prior", "folds", "tied"), [(PRIOR, 1, False), (PRIOR, 2, True), ((0.3,), 1, False)]
)
def test_each_metric_and_its_mean_are_scikit_learns_on_the_known_labels(prior, folds, tied):
    outcomes = simulate(1, 400, prior, folds=folds)
    if tied:
        outcomes = replace(outcomes, probabilities=(np.floor(outcomes.probabilities * 7) + 0.5) / 7)
    summary = summarise(outcomes)
    fits = [outcomes.take(outcomes.fits == fit) for fit in range(folds)]
    theirs = [[expected(fit, at) for fit in fits] for at in range(len(prior))]
    for name in theirs[0][0]:
        values = [np.mean([fit[name] for fit in finding]) for finding in theirs]
        assert [row[name] for row in summary["per_class"].values()] == pytest.approx(values), name
        assert summary[{"f1": "macro_f1"}.get(name, name)] == pytest.approx(np.mean(values)), name
    assert summary["per_class"]["f0"]["unknown"] == (outcomes.truth[:, 0] < 0).sum()
    assert summary["per_class"]["f0"]["images"] == (outcomes.truth[:, 0] == 1).sum()


def test_accuracy_is_the_exact_match_of_the_images_with_a_known_label():
    outcomes = simulate(0, 300, unknown=0.5)
    labelled = outcomes.take((outcomes.truth >= 0).any(axis=1))
    filled = np.where(labelled.truth < 0, labelled.predicted, labelled.truth)
    assert len(filled) < 300
    assert summarise(outcomes)["accuracy"] == reference.accuracy_score(filled, labelled.predicted)


def test_what_is_said_of_an_unknown_label_changes_no_figure():
    outcomes = simulate(0, 200)
    unknown = outcomes.truth < 0
    other = replace(
        outcomes,
        predicted=np.where(unknown, 1 - outcomes.predicted, outcomes.predicted),
        probabilities=np.where(unknown, 1.0, outcomes.probabilities),
    )
    assert summarise(other) == summarise(outcomes)


@pytest.mark.parametrize("seed", range(20))
def test_tiny_sets_have_an_interval_around_each_defined_value(seed):
    unknown = [0, 0.3, 0.6, 0.9, 1][seed % 5]
    outcomes = simulate(seed, [1, 2, 5, 14][seed % 4], folds=1 + seed % 3, unknown=unknown)
    summary = summarise(outcomes)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    json.dumps(
        difference(outcomes, replace(outcomes, predicted=0 * outcomes.truth)), allow_nan=False
    )
    for row in (summary, *summary["per_class"].values()):
        for name, interval in row["intervals"].items():
            assert (interval is None) == (row[name] is None), name
            assert not interval or 0 <= interval[0] <= row[name] <= interval[1]


def test_a_finding_with_one_side_alone_stays_out_of_the_mean():
    outcomes = simulate(0, 300)
    summary = summarise(outcomes.take(outcomes.truth[:, 0] != 1))
    absent, *rest = summary["per_class"].values()
    for name in ("roc_auc", "pr_auc", "balanced_accuracy"):
        assert absent[name] is None
        assert summary[name] == pytest.approx(np.mean([row[name] for row in rest]))


@pytest.mark.slow
def test_intervals_cover_the_population_value():
    population = simulate(0, 400 * TRIALS)
    findings = [expected(population, at) | {"calibration_error": 0} for at in range(len(PRIOR))]
    covered = {}
    for seed in range(1, TRIALS + 1):
        summary = summarise(simulate(seed, 300), seed)
        for name, value in findings[0].items():
            low, high = summary["per_class"]["f0"]["intervals"][name]
            covered.setdefault(f"f0.{name}", []).append(low <= value <= high)
            low, high = summary["intervals"][{"f1": "macro_f1"}.get(name, name)]
            covered.setdefault(name, []).append(low <= np.mean([f[name] for f in findings]) <= high)
    coverage = {name: round(float(np.mean(hits)), 3) for name, hits in covered.items()}
    print(coverage)
    assert min(coverage.values()) >= 0.9
    assert np.mean(list(coverage.values())) >= 0.94


def test_models_are_compared_on_each_finding():
    better = simulate(0, 800, skill=2)
    chances = better.probabilities.copy()
    chances[:, 1] = simulate(0, 800, skill=0.5).probabilities[:, 1]
    worse = replace(better, probabilities=chances)
    gaps, first, second = difference(better, worse), summarise(better), summarise(worse)
    assert list(gaps) == ["roc_auc", "pr_auc", "balanced_accuracy", "macro_f1"]
    for name in ("roc_auc", "pr_auc"):
        assert gaps[name]["difference"] == pytest.approx(first[name] - second[name])
        same, changed, _ = gaps[name]["per_class"].values()
        assert same["interval"][0] < same["difference"] == 0 < changed["interval"][0]
        assert changed["difference"] == pytest.approx(3 * gaps[name]["difference"])


def test_a_subgroup_is_summarised_like_the_whole():
    outcomes = simulate(0, 80)
    assert by_value(outcomes, ["PA", "AP"] * 40)["PA"] == summarise(
        outcomes.take(np.arange(0, 80, 2))
    )


@pytest.mark.parametrize("truth", [np.zeros(2, int), np.zeros((2, 2), int), np.full((2, 3), 2)])
def test_targets_of_another_form_are_refused(truth):
    with pytest.raises(CxrflowError, match="targets"):
        replace(simulate(0, 2), truth=truth)
