import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from cxrflow.evaluation.report import figures
from cxrflow.evaluation.report.findings import MOST_DRAWN, counts, reliabilities
from cxrflow.evaluation.report.mistakes import worst_mistakes
from cxrflow.evaluation.report.page import render
from cxrflow.evaluation.statistics.summary import summarise

pytestmark = pytest.mark.slow


def test_the_mean_auc_leads_and_each_finding_has_its_row(findings, sections):
    found, metrics = sections(findings), findings.metrics
    assert " ".join(found) == (
        "headline audit findings scores operating-points subgroups comparisons curves reliability "
        "training ablations map intensities contact-sheet mistakes reproduce"
    )
    assert found["headline"].startswith(f"Mean ROC AUC {metrics['roc_auc']:.3f} 95% CI")
    assert "only 13 of the 14 findings" in found["headline"]
    edema = metrics["per_class"]["Edema"]
    row = "Edema {images} {unknown} unknown {roc_auc:.3f} {0:.3f} to {1:.3f} {pr_auc:.3f}"
    assert row.format(*edema["intervals"]["roc_auc"], **edema) in found["scores"]
    assert re.search(r"Atelectasis [\d.]+ Warning [\d. to]+ by view", found["audit"])
    assert "None of the findings" in found["contact-sheet"]
    for name in ("subgroups", "comparisons", "reliability", "operating-points"):
        assert "Pneumothorax" in found[name]


def test_the_counts_at_an_operating_point_are_of_known_labels(findings):
    truth, called = findings.outcomes.truth[:, 3], findings.outcomes.predicted[:, 3]
    expected = confusion_matrix(truth[truth >= 0], called[truth >= 0], labels=[1, 0])
    assert list(vars(counts(findings.outcomes)["Edema"]).values()) == expected.ravel().tolist()


def test_a_findings_curve_has_its_area_and_passes_its_operating_point(one_finding):
    [panel], [row] = (
        figures.class_curves(one_finding.outcomes),
        one_finding.metrics["per_class"].values(),
    )
    roc = panel.charts[0]
    curve, [point] = roc.lines[1].points, roc.marks[0].points
    assert np.trapezoid(curve[:, 1], curve[:, 0]) == pytest.approx(row["roc_auc"])
    assert point.tolist() == [row["false_positive_rate"], row["sensitivity"]]
    assert np.abs(curve - point).sum(axis=1).min() < 1e-9


def test_a_rare_findings_diagram_fills_its_own_axes(findings):
    [chart] = reliabilities(findings.outcomes, [13]).values()
    points = chart.marks[0].points
    assert len(points) > 1
    assert chart.x.high / 3 < points.max() <= chart.x.high < 0.5


def test_only_the_commonest_of_many_findings_are_drawn(many_findings, sections):
    found = sections(many_findings)
    assert f"the {MOST_DRAWN} commonest" in found["headline"]
    assert (found["curves"].count("sign "), found["scores"].count("sign ")) == (MOST_DRAWN, 30)


@pytest.mark.parametrize("name", ["findings", "one_finding", "hostile_findings"])
def test_the_page_has_no_stray_value_or_markup(request, name):
    page = re.sub(r'src="data:.*?"', "", render(request.getfixturevalue(name)))
    assert not re.search(r"\b(None(?! of)|nan|inf|np\.\w+)\b|<script|<img src=leak", page)


@pytest.mark.parametrize("value", [-1, 0, 1])
def test_a_finding_with_one_side_or_none_still_gets_a_page(one_finding, sections, value):
    outcomes = replace(one_finding.outcomes, truth=np.full((200, 1), value))
    found = sections(replace(one_finding, outcomes=outcomes, metrics=summarise(outcomes)))
    assert "Undefined" in found["headline"]
    assert not {"findings", "curves"} & set(found)


def test_mistakes_are_false_calls_and_misses_of_different_findings(findings):
    outcomes = findings.outcomes
    shown = worst_mistakes(outcomes, 6)
    cells = tuple(np.transpose([(wrong.row, wrong.explained) for wrong in shown]))
    assert outcomes.truth[cells].tolist() == [0, 0, 0, 1, 1, 1]
    assert outcomes.predicted[cells].tolist() == [1, 1, 1, 0, 0, 0]
    assert len(set(cells[1][:3])) == len(set(cells[1][3:])) == 3
    assert shown[0].confidence == outcomes.probabilities[outcomes.truth == 0].max()
    assert (shown[0].truth, shown[3].predicted) == (
        f"no {shown[0].predicted}",
        f"no {shown[3].truth}",
    )


def test_mistakes_of_one_kind_fill_the_places_of_the_other(one_finding):
    outcomes = one_finding.outcomes
    for called in (0, 1):
        shown = worst_mistakes(replace(outcomes, predicted=0 * outcomes.truth + called), 6)
        assert outcomes.truth[[wrong.row for wrong in shown], 0].tolist() == [1 - called] * 6
    assert worst_mistakes(replace(outcomes, predicted=outcomes.truth.clip(0)), 6) == []
