"""The figures and tables that only a report on findings has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cxrflow.evaluation.report.charts import Axis, Chart, Series, number_axis
from cxrflow.evaluation.statistics.calibration import BINS, forecasts
from cxrflow.tasks.metrics import Metrics
from cxrflow.tasks.outcomes import Outcomes

MOST_DRAWN = 24
_POSITIVES_IN_A_BIN = 5


@dataclass(frozen=True)
class Counts:
    """Of one finding's known labels."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int

    @property
    def prevalence(self) -> float | None:
        known = sum(vars(self).values())
        return (self.true_positives + self.false_negatives) / known if known else None


@dataclass(frozen=True)
class Forest:
    """For each finding, chance, the lower limit, the value and the upper limit, (4,)."""

    metric: str
    axis: Axis
    rows: dict[str, np.ndarray]


def drawn(outcomes: Outcomes) -> list[int]:
    """The classes that get charts and pictures of their own: all, or the commonest findings."""
    positives = outcomes.masks()[0].sum(axis=0)
    most = None if outcomes.task.exclusive else MOST_DRAWN
    return sorted(np.argsort(-positives, kind="stable")[:most].tolist())


def counts(outcomes: Outcomes) -> dict[str, Counts]:
    positive, called, known = outcomes.masks()
    cells = [
        (side & said).sum(axis=0)
        for side in (positive, known & ~positive)
        for said in (called, ~called)
    ]
    return {
        name: Counts(*row)
        for name, row in zip(outcomes.classes, np.transpose(cells).tolist(), strict=True)
    }


def forests(metrics: Metrics, counted: dict[str, Counts]) -> list[Forest]:
    """Both areas of the findings that have them, in order of ROC AUC."""
    rows = {name: row for name, row in metrics["per_class"].items() if row["roc_auc"] is not None}
    found = []
    for metric in ("roc_auc", "pr_auc") if rows else ():
        places = {}
        for name in sorted(rows, key=lambda name: -rows[name]["roc_auc"]):
            low, high = rows[name]["intervals"][metric]
            chance = 0.5 if metric == "roc_auc" else counted[name].prevalence
            places[name] = np.array([chance, low, rows[name][metric], high])
        least = float(np.min(list(places.values()))) if metric == "roc_auc" else 0
        found.append(Forest(metric, number_axis("", least, 1), places))
    return found


def reliabilities(outcomes: Outcomes, shown: Sequence[int]) -> dict[str, Chart]:
    """A reliability diagram of each finding, on axes that fit its probabilities.

    Bins of equal width would put a rare finding's images all in one, so bins have equal counts.
    """
    wanted, charts = {outcomes.classes[at] for at in shown}, {}
    for forecast in forecasts(outcomes):
        if forecast.finding is None or forecast.finding not in wanted:
            continue
        chance, present = forecast.confidence[forecast.known], forecast.correct[forecast.known]
        size = np.clip(present.sum() // _POSITIVES_IN_A_BIN, 2, BINS)
        bins = np.searchsorted(np.quantile(chance, np.arange(1, size) / size), chance)
        points = np.array(
            [[chance[bins == b].mean(), present[bins == b].mean()] for b in np.unique(bins)]
        )
        top = next(end for end in (0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 0.8, 1) if end >= points.max())
        ticks = {tick: f"{tick:.0%}" for tick in (0, top / 2, top)}
        x, y = (Axis(label, 0, top, ticks) for label in ("Probability", "Observed"))
        curve, diagonal = Series(points, "c0"), Series(np.array([[0, 0], [top, top]]), "guide")
        title = f"Reliability of {forecast.finding}"
        charts[forecast.finding] = Chart(title, x, y, [diagonal, curve], marks=[curve])
    return charts
