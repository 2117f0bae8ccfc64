import numpy as np
import pytest

from cxrflow.evaluation.statistics.summary import by_value
from cxrflow.evaluation.statistics.units import NO_PATIENT, Units
from cxrflow.tasks.multilabel import MultiLabel
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import MultiClass


def of_one_finding(truth, chances, numbers, fits=None):
    task, rows = MultiLabel(("a",)), np.arange(len(truth))
    truth, chances = np.array(truth)[:, None], np.array(chances)[:, None]
    outcomes = Outcomes(
        task, truth, task.decide(chances), chances, rows, np.array(fits or 0 * rows)
    )
    return outcomes, Units(np.array(numbers), np.array(numbers), task.decide)


@pytest.mark.parametrize(
    ("truth", "expected"),
    [([0, 0], 0), ([0, -1], -1), ([-1, 0], -1), ([1, -1], 1), ([-1, 1], 1), ([0, 1], 1)],
)
def test_a_unit_has_a_finding_if_any_image_does_and_lacks_it_if_all_do(truth, expected):
    outcomes, units = of_one_finding([*truth, 0], [0.9, 0.3, 0.1], [7, 7, 9])
    pooled = units.pool(outcomes)
    assert pooled.truth.tolist() == [[expected], [0]]
    assert pooled.probabilities[:, 0] == pytest.approx([0.6, 0.1])
    assert pooled.predicted.tolist() == [[1], [0]]
    assert outcomes.truth[:, 0].tolist() == [*truth, 0]


def test_each_fit_pools_its_own_rows_and_a_unit_keeps_one_group():
    outcomes, units = of_one_finding([1] * 4, [0.2, 0.4, 0.8, 1.0], [5] * 4, fits=[0, 0, 1, 1])
    pooled = units.pool(outcomes)
    assert pooled.probabilities[:, 0] == pytest.approx([0.3, 0.9])
    assert (pooled.fits.tolist(), pooled.groups.tolist()) == ([0, 1], [0, 0])


def test_only_exclusive_classes_can_disagree():
    task, truth, numbers = MultiClass(("a", "b")), np.array([0, 1, 1, 1]), np.array([3, 3, 4, 4])
    outcomes = Outcomes(task, truth, truth, np.eye(2)[truth], numbers, 0 * truth)
    assert Units(numbers, numbers, task.decide).disagreeing(outcomes).tolist() == [3]
    findings, units = of_one_finding(truth, [0.5] * 4, numbers)
    assert not len(units.disagreeing(findings))


def test_a_subgroup_pools_its_own_images_and_counts_its_patients():
    outcomes, units = of_one_finding([1, 1, 0, 0, 0], [0.9, 0.3, 0.1, 0.2, 0.6], [0, 0, 0, 1, 2])
    units = Units(np.array([0, 0, 0, 1, NO_PATIENT]), units.numbers, units.decide)
    found = by_value(outcomes, ["PA", "PA", "AP", "PA", "PA"], units=units)
    counts = {k: (m["images"], m["patients"], m["without_patient"]) for k, m in found.items()}
    assert counts == {"AP": (1, 1, 0), "PA": (3, 2, 1)}
    assert (found["PA"]["sensitivity"], found["PA"]["specificity"]) == (1, 0.5)
