import numpy as np
import pytest

from cxrflow.errors import CxrflowError
from cxrflow.tasks.operating_point import OperatingPoint, choose, decide


def draw(rng, per_class):
    truth = np.repeat([0, 1, 2], per_class)
    odds = np.exp(1.5 * np.eye(3)[truth] + rng.standard_normal((len(truth), 3)))
    return truth, (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)


def test_the_recorded_rates_are_those_of_its_decisions():
    truth, chances = draw(np.random.default_rng(0), 100)
    point = choose(truth, chances, 1, 0.95)
    called = decide(chances, point) == 1
    assert point.sensitivity == called[truth == 1].mean() == 0.96
    assert point.specificity == (~called)[truth != 1].mean()


def test_new_images_reach_the_target_on_average():
    rng = np.random.default_rng(0)
    truth, chances = draw(rng, 3000)
    points = [choose(*draw(rng, 29), 2, 0.9) for _ in range(300)]
    reached = [(decide(chances[truth == 2], point) == 2).mean() for point in points]
    assert np.mean(reached) == pytest.approx(0.9, abs=0.015)


def test_below_the_threshold_the_best_other_class_wins():
    chances = np.array([[0.25, 0.7, 0.05], [0.2, 0.1, 0.7], [0.6, 0.1, 0.3]])
    assert decide(chances, OperatingPoint(0, 0.9, 0.25, 0.9, 0.5)).tolist() == [0, 2, 0]
    assert decide(chances, OperatingPoint(0, 0.5, 0.8, 0.5, 0.9)).tolist() == [1, 2, 2]


@pytest.mark.parametrize(("target", "needed"), [(0.9, 9), (0.95, 19), (0.99, 99)])
def test_a_target_needs_enough_positives(target, needed):
    rng = np.random.default_rng(0)
    assert choose(*draw(rng, needed), 0, target).sensitivity == 1
    with pytest.raises(CxrflowError, match=f"needs {needed} held-out"):
        choose(*draw(rng, needed - 1), 0, target)


@pytest.mark.parametrize(
    ("label", "target"), [(0, 0), (0, 1), (0, 95), (0, np.nan), (3, 0.9), (-1, 0.9)]
)
def test_bad_targets_and_classes_are_refused(label, target):
    with pytest.raises(CxrflowError):
        choose(*draw(np.random.default_rng(0), 30), label, target)


def test_a_threshold_needs_negatives():
    truth, chances = draw(np.random.default_rng(0), 30)
    with pytest.raises(CxrflowError, match="another class"):
        choose(truth[:30], chances[:30], 0, 0.9)


def test_prevalence_decides_among_the_classes_that_have_no_threshold():
    probabilities, prevalence = np.array([[0.6, 0.2, 0.2], [0.5, 0.4, 0.1]]), (0.8, 0.1, 0.1)
    point = OperatingPoint(label=1, target=0.9, threshold=0.3, sensitivity=1, specificity=1)
    assert decide(probabilities, point).tolist() == [0, 1]
    assert decide(probabilities, point, prevalence).tolist() == [2, 1]
    assert decide(probabilities[1:], None, prevalence).tolist() == [1]
