import numpy as np
import pytest

from cxrflow.errors import CxrflowError
from cxrflow.heads.calibration import (
    TEMPERATURES,
    fit_temperature,
    fit_with_intercepts,
    probabilities,
)


@pytest.mark.parametrize("temperature", [0.02, 1, 30])
def test_a_planted_temperature_is_recovered(temperature):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((5000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.06)


@pytest.mark.parametrize(("each", "confidence"), [(2, 3 / 4), (98, 0.99)])
def test_confidence_on_separated_rows_grows_with_their_number(each, confidence):
    labels = np.repeat([0, 1, 2], each)
    scores = np.eye(3)[labels]
    result = probabilities(scores, fit_temperature(scores, labels))
    np.testing.assert_allclose(result.max(axis=1), confidence, atol=1e-3)


def test_misleading_scores_give_even_odds_in_the_same_order():
    scores = np.array([[1.0, 0], [0, 1]])
    temperature = fit_temperature(scores, [1, 0])
    result = probabilities(scores, temperature)
    assert temperature <= TEMPERATURES[1] and result.max() < 0.51
    assert result.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("labels", [[0], [0, 2], [-1, 0], ["a", "b"]])
def test_labels_that_do_not_match_the_scores_are_refused(labels):
    with pytest.raises(CxrflowError, match="labels"):
        fit_temperature(np.eye(2), labels)


def test_planted_intercepts_are_recovered_from_rows_drawn_at_another_prevalence():
    rng = np.random.default_rng(0)
    labels, prevalence = np.arange(9000) % 3, np.array([0.8, 0.15, 0.05])
    evidence = np.eye(3)[labels] + rng.standard_normal((9000, 3))  # The log likelihoods.
    shift = np.array([2.0, 0, -1])
    temperature, intercepts = fit_with_intercepts(
        5 * (evidence + shift), labels, prevalence, np.zeros(3)
    )
    assert temperature == pytest.approx(5, rel=0.06)
    assert np.ptp(intercepts + shift * 5 / temperature - np.log(prevalence)) < 0.1


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [0, 0, 0, 0]])
def test_a_class_with_no_held_out_row_can_still_be_called(labels):
    prevalence = np.array([0.6, 0.3, 0.1])
    fitted = fit_with_intercepts(np.eye(3)[labels], labels, prevalence, np.log(prevalence))
    assert (probabilities(np.eye(3), *fitted) / prevalence).argmax(axis=1).tolist() == [0, 1, 2]
