"""Each figure of the report, laid out from the evaluation. One with nothing to show is empty."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from cxrflow.evaluation.report import geometry
from cxrflow.evaluation.report.charts import Axis, Chart, Series, bare_axis, number_axis, share_axis
from cxrflow.evaluation.report.content import ImageSample
from cxrflow.evaluation.report.findings import drawn
from cxrflow.evaluation.statistics.calibration import forecasts
from cxrflow.tasks.outcomes import Outcomes

# The style sheet has this many colours that stay apart for colour-blind readers. With more
# classes, each gets a small chart of its own.
_COLOURS = 6
_DIAGONAL = Series(np.array([[0, 0], [1, 1]]), "guide")


@dataclass(frozen=True)
class Panel:
    """Charts of the classes in `styles` (class -> style), side by side."""

    styles: dict[str, str]
    charts: list[Chart]


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    images: int


@dataclass(frozen=True)
class Reliability:
    chart: Chart
    bins: list[Bin]


@dataclass(frozen=True)
class LearningCurves:
    network: str
    fits: int
    validated: bool
    phased: bool
    charts: list[Chart]


@dataclass(frozen=True)
class FeatureMap:
    panels: list[Panel]
    explained_variance: float


@dataclass(frozen=True)
class BoxPlot:
    """For each class, its minimum, quartiles and maximum, (5,), in the units of `axis`."""

    axis: Axis
    boxes: dict[str, np.ndarray]


def class_curves(outcomes: Outcomes) -> list[Panel]:
    """ROC and precision-recall curves of each class that has positive and negative images.

    A finding is called by a threshold alone, so its curves have a mark at its operating point.
    """
    positive, _, known = outcomes.masks()
    rates = list(outcomes.counted()["per_class"].values())
    shown = sorted({*outcomes.rankable_classes()} & {*drawn(outcomes)})
    panels = []
    for styles in _panel_styles(shown, outcomes.classes):
        sensitivity = share_axis("Sensitivity")
        roc = Chart("ROC", share_axis("False-positive rate"), sensitivity, [_DIAGONAL])
        precision = Chart("Precision-recall", sensitivity, share_axis("Precision"))
        for index, style in styles.items():
            rows, rate = known[:, index], rates[index]
            ranking = positive[rows, index], outcomes.probabilities[rows, index]
            for chart, curve, axes in (
                (roc, geometry.roc_curve, ("false_positive_rate", "sensitivity")),
                (precision, geometry.precision_recall_curve, ("sensitivity", "precision")),
            ):
                chart.lines.append(Series(curve(*ranking), style))
                point = [rate[name] for name in axes]
                if not outcomes.task.exclusive and None not in point:
                    chart.marks.append(Series(np.array([point]), style))
        panels.append(_panel(styles, outcomes.classes, [roc, precision]))
    return panels


def reliability(outcomes: Outcomes) -> Reliability:
    """The reliability diagram of a single-label task, over the bins that have images."""
    forecast = next(forecasts(outcomes))
    confidence, correct, places = forecast.confidence, forecast.correct, forecast.bins
    members = (places == place for place in np.unique(places))
    bins = [Bin(confidence[m].mean(), correct[m].mean(), int(m.sum())) for m in members]
    curve = Series(np.array([[span.confidence, span.accuracy] for span in bins]), "c0")
    axes = share_axis("Probability of the predicted class"), share_axis("Accuracy")
    return Reliability(Chart("Reliability", *axes, [_DIAGONAL, curve], marks=[curve]), bins)


def training(curves: Sequence[dict[str, Any]]) -> list[LearningCurves]:
    """Loss and accuracy by epoch for each network, with a line for each fit."""
    networks: dict[str, dict[Any, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(curves, key=lambda row: row["epoch"]):
        networks[row["network"]][row["repeat"], row["fold"]].append(row)
    return [_training(network, list(fits.values())) for network, fits in networks.items()]


def feature_map(sample: ImageSample, classes: Sequence[str]) -> FeatureMap | None:
    if len(sample.features) < 3:
        return None
    points, kept = geometry.principal_plane(sample.features)
    if not kept:
        return None
    x, y = bare_axis(points[:, 0]), bare_axis(points[:, 1])
    panels = []
    for styles in _panel_styles(sampled_classes(sample), classes):
        marks = [Series(points[sample.members[:, index]], style) for index, style in styles.items()]
        # The rarest class is drawn last, so that the others do not bury it.
        marks.sort(key=lambda series: -len(series.points))
        others = Series(points[~sample.members[:, list(styles)].any(axis=1)], "others")
        chart = Chart("PCA of the features", x, y, marks=marks, dots=[others])
        panels.append(_panel(styles, classes, [chart]))
    return FeatureMap(panels, kept)


def intensities(sample: ImageSample, classes: Sequence[str]) -> list[BoxPlot]:
    """The distribution, within each class, of the images' mean and standard deviation of grey."""
    if not len(sample.pixels):
        return []
    levels = np.arange(256)
    shares = np.array([np.bincount(p.ravel(), minlength=256) / p.size for p in sample.pixels])
    means = shares @ levels
    deviations = np.sqrt((shares * (levels - means[:, None]) ** 2).sum(axis=1))
    return [
        BoxPlot(
            number_axis(label, values.min(), values.max(), least_step=1),
            {
                classes[index]: np.percentile(
                    values[sample.members[:, index]], [0, 25, 50, 75, 100]
                )
                for index in sampled_classes(sample)
            },
        )
        for label, values in (
            ("Brightness: mean grey level", means),
            ("Contrast: standard deviation of grey", deviations),
        )
    ]


def sampled_classes(sample: ImageSample) -> list[int]:
    return np.flatnonzero(sample.members.any(axis=0)).tolist()


def _panel_styles(shown: list[int], classes: Sequence[str]) -> list[dict[int, str]]:
    if len(classes) <= _COLOURS and shown:
        return [{index: f"c{index}" for index in shown}]
    return [{index: "c0"} for index in shown]


def _panel(styles: dict[int, str], classes: Sequence[str], charts: list[Chart]) -> Panel:
    return Panel({classes[index]: style for index, style in styles.items()}, charts)


def _training(network: str, fits: list[list[dict[str, Any]]]) -> LearningCurves:
    epochs = number_axis("Epoch", 0, max(fit[-1]["epoch"] for fit in fits), least_step=1)
    losses, accuracies = _epoch_lines(fits, "loss"), _epoch_lines(fits, "accuracy")
    loss = number_axis("Loss", 0, max((line.points[:, 1].max() for line in losses), default=1))
    accuracy = share_axis("Accuracy", min((a.points[:, 1].min() for a in accuracies), default=0))
    # Early stopping can end a phase at another epoch in each fit; only shared ends are drawn.
    changes = set.intersection(
        *({b["epoch"] - 0.5 for a, b in pairwise(fit) if a["phase"] != b["phase"]} for fit in fits)
    )
    charts = []
    for y, lines in ((loss, losses), (accuracy, accuracies)):
        guides = [Series(np.array([[x, y.low], [x, y.high]]), "guide") for x in sorted(changes)]
        lone = [line for line in lines if len(line.points) == 1]
        charts.append(Chart(f"{y.label} of {network}", epochs, y, guides + lines, marks=lone))
    validated = any(line.style == "c1" for line in losses + accuracies)
    return LearningCurves(network, len(fits), validated, bool(changes), charts)


def _epoch_lines(fits: list[list[dict[str, Any]]], measure: str) -> list[Series]:
    lines = []
    for key, style in ((measure, "c0"), (f"validation_{measure}", "c1")):
        for fit in fits:
            points = np.array([[row["epoch"], row[key]] for row in fit], dtype=float)
            if (known := np.isfinite(points[:, 1])).any():
                lines.append(Series(points[known], style))
    return lines
