import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cxrflow.evaluation.report.page import render
from cxrflow.evaluation.statistics.summary import summarise


def with_outcomes(content, **changes):
    outcomes = replace(content.outcomes, **changes)
    return replace(content, outcomes=outcomes, metrics=summarise(outcomes))


def test_the_headline_and_the_audit_come_first(typical, sections):
    assert " ".join(sections(typical)) == (
        "headline audit confusion scores subgroups comparisons curves reliability training "
        "ablations map intensities contact-sheet mistakes reproduce"
    )


def test_sections_with_nothing_to_show_are_left_out(bare, sections):
    assert " ".join(sections(bare)) == (
        "headline confusion scores curves reliability mistakes reproduce"
    )


def test_the_headline_has_the_score_its_interval_and_its_caveats(typical, sections):
    headline, metrics = sections(typical)["headline"], typical.metrics
    leading = "Balanced accuracy {:.1%} 95% CI {:.1%} to {:.1%} "
    leading += "ROC AUC {:.3f} 95% CI {:.3f} to {:.3f} Accuracy"
    names = ("balanced_accuracy", "roc_auc")
    assert headline.startswith(
        leading.format(*(x for name in names for x in (metrics[name], *metrics["intervals"][name])))
    )
    assert f"would get {np.bincount(typical.outcomes.truth).max() / 300:.1%} right" in headline
    assert typical.scope in headline
    assert typical.notes[0] in headline


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        ([], "The audit was skipped"),
        (["pass", "pass"], "The audit found no leak"),
        (["pass", "not_checked"], "The audit is incomplete"),
        (["not_checked", "warn", "pass"], "Read this score with caution"),
        (["warn", "fail"], "Do not rely on this score"),
    ],
)
def test_the_worst_check_decides_the_verdict(bare, typical, statuses, verdict, sections):
    audit = [replace(typical.audit[0], status=status) for status in statuses]
    assert verdict in sections(replace(bare, audit=audit))["headline"]


def test_the_confusion_matrix_has_a_row_for_each_true_class(bare, sections):
    content = with_outcomes(
        bare, truth=np.repeat([0, 1], [30, 10]), predicted=np.repeat([0, 1], [24, 16])
    )
    assert "normal 1 24 80.0% 6 20.0% pneumonia 2 0 10 100.0%" in sections(content)["confusion"]


def test_a_class_with_no_test_image_has_no_sensitivity(crowded, sections):
    assert "Hernia 0 \N{EN DASH}" in sections(crowded)["scores"]


def test_a_difference_is_clear_only_when_its_interval_leaves_out_zero(typical, sections):
    text = sections(typical)["comparisons"].replace("\N{MINUS SIGN}", "-")
    assert "Accuracy +3.1 +0.4 to +5.8 clearly higher" in text
    assert "ROC AUC -0.002 -0.011 to +0.008 no clear difference" in text


def test_a_network_that_adds_errors_is_said_to(typical, sections):
    text = sections(typical)["ablations"]
    assert "25.0% less error" in text
    assert "12.5% more error" in text


def test_no_mistakes_is_said_only_when_there_were_none(bare, sections):
    wrong = (bare.outcomes.truth != bare.outcomes.predicted).sum()
    assert f"made {wrong} mistake" in sections(bare)["mistakes"]
    assert "no mistakes" in sections(with_outcomes(bare, predicted=bare.outcomes.truth))["mistakes"]


def test_a_mistake_without_a_heat_map_is_shown_alone(bare, typical):
    page = render(replace(bare, mistakes=[replace(typical.mistakes[0], overlay=None)]))
    assert page.count("<img") == 1
    assert "heat map" not in page


def test_a_test_of_one_class_and_one_patient_has_no_curves(bare, sections):
    content = with_outcomes(bare, truth=np.zeros(40, int), groups=np.zeros(40, int))
    assert "curves" not in sections(content)
    assert "ROC AUC \N{EN DASH} Undefined" in sections(content)["headline"]
    assert "only 1 of the 2 classes" in sections(content)["headline"]


def test_no_patient_is_named_unless_a_caption_does(typical):
    assert not re.search(r"7,?654,?\d{3}", render(typical))
    captioned = [replace(typical.mistakes[0], caption="scans/a.png, patient-7")]
    assert "scans/a.png, patient-7" in render(replace(typical, mistakes=captioned))


def test_it_says_once_that_it_is_no_medical_device_and_marks_synthetic_images(typical, bare):
    for content in (typical, bare):
        page = render(content)
        assert page.count("not a medical device") == 1
        assert ("Synthetic images" in page) == content.synthetic


def test_a_crowded_report_is_repeatable_under_a_megabyte_and_has_no_stray_values(crowded):
    page = render(crowded)
    assert page == render(crowded)
    assert len(page.encode()) < 1_000_000
    assert not re.search(r"\b(None|nan|inf|np\.\w+)\b", re.sub(r'src="data:.*?"', "", page))


def test_describing_a_report_imports_nothing_heavy():
    code = "import sys, cxrflow.evaluation.report.content; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "PIL", "sklearn", "torch"} & set(loaded)
