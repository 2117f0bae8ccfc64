import pytest

from cxrflow.evaluation.report import wording


@pytest.mark.parametrize(
    ("share", "text"),
    [(0, "0.0%"), (0.0001, "<0.1%"), (0.8734, "87.3%"), (0.9999, ">99.9%"), (1, "100.0%")],
)
def test_rounding_never_hides_the_last_errors(share, text):
    assert wording.percent(share) == text


def test_shares_differ_in_points_and_areas_as_they_are():
    assert wording.change("accuracy", 0.031) == "+3.1"
    assert wording.change("roc_auc", -0.031) == "\N{MINUS SIGN}0.031"


def test_an_undefined_figure_is_a_dash_not_a_zero():
    assert wording.figure("roc_auc", None) == wording.change("f1", None) == "\N{EN DASH}"
