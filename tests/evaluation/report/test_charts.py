import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrflow.evaluation.report.charts import Chart, Series, number_axis, share_axis

quick = settings(derandomize=True, deadline=None, max_examples=60)


@quick
@given(st.floats(0, 1e4), st.floats(0, 1e4))
def test_a_number_axis_covers_its_range_with_a_few_ticks(low, span):
    axis = number_axis("Loss", low, low + span)
    assert axis.low - 1e-9 <= low <= low + span <= axis.high + 1e-9
    assert 2 <= len(axis.ticks) <= 8


@quick
@given(st.floats(0, 1))
def test_a_share_axis_runs_from_below_the_lowest_share_to_all(lowest):
    axis = share_axis("Accuracy", lowest)
    assert axis.low <= lowest
    assert list(axis.ticks.values())[-1] == "100%"


def test_larger_values_are_drawn_higher_and_further_right():
    chart = Chart("", number_axis("", 0, 10), share_axis("", 0.5))
    points = np.array([[0, 0.5], [2, 0.9], [10, 1]])
    assert chart.positions(Series(points, "c0")) == [[0, 100], [20, 20], [100, 0]]
