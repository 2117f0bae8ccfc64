from dataclasses import replace

import numpy as np
import pytest

from cxrflow.evaluation.report import figures
from cxrflow.evaluation.report.content import ImageSample


def test_each_class_is_drawn_from_its_own_probabilities(typical):
    (panel,) = figures.class_curves(typical.outcomes)
    for chart, metric in zip(panel.charts, ("roc_auc", "pr_auc"), strict=True):
        drawn = {line.style: line.points for line in chart.lines}
        for name, style in panel.styles.items():
            x, y = drawn[style].T
            assert np.trapezoid(y, x) == pytest.approx(typical.metrics["per_class"][name][metric])


@pytest.mark.slow
def test_many_classes_get_a_chart_each_except_one_with_no_test_image(crowded):
    drawn = [list(panel.styles) for panel in figures.class_curves(crowded.outcomes)]
    assert drawn == [[name] for name in crowded.outcomes.classes if name != "Hernia"]


def test_the_reliability_curve_shows_the_reported_calibration_error(typical):
    bins = figures.reliability(typical.outcomes).bins
    gap = sum(span.images * abs(span.accuracy - span.confidence) for span in bins)
    assert gap / typical.metrics["images"] == pytest.approx(typical.metrics["calibration_error"])


def test_each_fit_of_each_network_has_its_own_lines_in_epoch_order(crowded):
    runs = figures.training(crowded.curves[::-1])
    assert [run.fits for run in runs] == [5] * 4
    for chart in (chart for run in runs for chart in run.charts):
        assert [line.points[0, 0] for line in chart.lines[:2]] == [5.5, 10.5]
        assert [line.style for line in chart.lines[2:]] == ["c0"] * 5 + ["c1"] * 5
        assert all(line.points[:, 0].tolist() == list(range(1, 16)) for line in chart.lines[2:])


def test_one_epoch_without_validation_is_a_training_point_alone(typical):
    row = {**typical.curves[0], "validation_loss": None, "validation_accuracy": None}
    (run,) = figures.training([row])
    assert not run.validated
    assert not run.phased
    assert [line.points.tolist() for line in run.charts[0].marks] == [[[1, row["loss"]]]]


def test_boxes_hold_the_quartiles_of_each_classs_brightness_and_contrast(typical):
    sample, classes = typical.sample, typical.outcomes.classes
    for box_plot, measure in zip(
        figures.intensities(sample, classes), (np.mean, np.std), strict=True
    ):
        values = measure(sample.pixels[sample.members[:, 1]], axis=(1, 2))
        expected = np.percentile(values, [0, 25, 50, 75, 100])
        np.testing.assert_allclose(box_plot.boxes[classes[1]], expected)


def test_every_sampled_image_is_on_the_map_under_its_class(typical):
    (panel,) = figures.feature_map(typical.sample, typical.outcomes.classes).panels
    drawn = {series.style: len(series.points) for series in panel.charts[0].marks}
    assert [drawn[s] for s in panel.styles.values()] == typical.sample.members.sum(axis=0).tolist()


def test_features_that_cannot_span_a_plane_give_no_map(typical):
    sample, classes = typical.sample, typical.outcomes.classes
    two = ImageSample(sample.pixels[:2], sample.members[:2], sample.features[:2])
    assert figures.feature_map(two, classes) is None
    for features in (np.ones_like(sample.features), sample.features[:, :0]):
        assert figures.feature_map(replace(sample, features=features), classes) is None
