import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from sklearn.metrics import pairwise

from cxrflow.errors import CxrflowError
from cxrflow.evaluation.audit.checks import (
    LabelledImage,
    duplicate_overlap,
    patient_overlap,
)
from cxrflow.evaluation.audit.fields import identifies
from cxrflow.evaluation.audit.probes import Sample, blank_centre
from cxrflow.evaluation.audit.shortcuts import border_only, metadata_only


def subjects(label, *patients):
    return [LabelledImage((label,), frozenset(ids.split())) for ids in patients]


def sample_of(images, classes=(0, 1, 2), folds=4):
    """Two images a patient."""
    groups = np.arange(images) // 2
    labels, fold = np.array(classes)[groups % len(classes)], groups // len(classes) % folds
    splits = [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in range(folds)]
    return Sample(labels, groups, splits, seed=0)


def features_of(sample, signal, seed=0):
    """Wide features that mostly tell the patient, with some dead ones."""
    rng = np.random.default_rng(seed)
    shared, own = rng.standard_normal((2, len(sample.labels), 300))
    features = shared[sample.groups] + 0.3 * own
    features[:, :30] += signal * rng.standard_normal((3, 30))[sample.labels]
    features[:, 200:] = 1
    return features


def test_a_leaked_patient_fails_even_where_other_ids_are_missing():
    check = patient_overlap(subjects("a", "p71", "p72", ""), subjects("b", "p73 p71", "p74"))
    assert (check.status, check.figure) == ("fail", 0.5)
    assert "p71" not in check.detail + check.advice


def test_separate_patients_pass():
    check = patient_overlap(subjects("a", "1", "2"), subjects("a", "3"))
    assert (check.status, check.figure) == ("pass", 0)


@pytest.mark.parametrize(
    ("train", "test", "detail_part"),
    [
        (subjects("a", "1") + subjects("covid", ""), subjects("a", "2"), "all of covid"),
        (subjects("a", "1", ""), subjects("a", "2"), "1 of 3 images"),
        (subjects("a", ""), subjects("a", ""), "2 of 2 images"),
        (subjects("a", "1"), [], "no test images"),
    ],
)
def test_missing_patients_never_pass(train, test, detail_part):
    check = patient_overlap(train, test)
    assert (check.status, check.figure) == ("not_checked", None)
    assert detail_part in check.detail


@pytest.mark.parametrize(
    ("images", "copies", "verdict"),
    [
        (20, 0, ("pass", 0)),
        (20, 1, ("fail", 0.05)),
        (20, None, ("not_checked", None)),
        (0, 0, ("not_checked", None)),
    ],
)
def test_copies_in_training(images, copies, verdict):
    check = duplicate_overlap(images, copies)
    assert (check.status, check.figure) == verdict


def test_blanking_keeps_a_tenth_at_each_edge_and_leaves_its_input():
    pixels = np.full((2, 100, 100), 9, np.uint8)
    blanked = blank_centre(pixels)
    assert blanked.dtype == np.uint8 and pixels.all()
    assert not blanked[:, 10:90, 10:90].any()
    assert np.count_nonzero(blanked) == 2 * (100**2 - 80**2)


def test_a_border_that_tells_the_class_warns():
    sample = sample_of(120)
    check = border_only(features_of(sample, 2), sample, 0.9)
    assert check.status == "warn" and check.figure > 0.9
    assert all(part in check.detail for part in ("95% CI", "90.0%", "33.3%"))
    assert json.loads(json.dumps(asdict(check))) == asdict(check)


def test_a_shortcut_to_a_rare_class_is_not_drowned():
    sample = sample_of(400, classes=[0] * 9 + [1])
    assert border_only(features_of(sample, 1), sample, 0.9).status == "warn"


@pytest.mark.parametrize("seed", range(8))
def test_a_border_that_tells_only_the_patient_passes(seed):
    sample = sample_of(120)
    assert border_only(features_of(sample, 0, seed), sample, 0.9).status == "pass"


def test_a_weak_signal_warns_only_beside_a_weak_model():
    sample = sample_of(900)
    features = features_of(sample, 0.25)
    assert [border_only(features, sample, score).status for score in (1, 0.55)] == ["pass", "warn"]


@pytest.mark.parametrize(
    ("sample", "model_score"),
    [
        (sample_of(0), 0.9),
        (sample_of(4), 0.9),
        (sample_of(12), 1),
        (sample_of(40, classes=[0]), 1),
        (sample_of(60), 0.4),
    ],
)
def test_a_sample_too_small_to_tell_is_not_checked(sample, model_score):
    assert border_only(features_of(sample, 0), sample, model_score).status == "not_checked"
    fields = {"width": [256] * len(sample.labels)}
    assert metadata_only(fields, sample, model_score).status == "not_checked"


def clutter(sample):
    rng, size = np.random.default_rng(0), len(sample.labels)
    return {
        "file size": rng.integers(10_000, 90_000, size).tolist(),
        "sex": rng.choice(np.array(["F", "M", None]), size).tolist(),
        "format": ["PNG"] * size,
        "manufacturer": [None] * size,
        "study_uid": [f"1.2.{label}.{row}" for row, label in enumerate(sample.labels)],
        # Numbered class by class, as a table that was stacked from three is.
        "Patient ID": [str(n) for n in 1000 * sample.labels + sample.groups],
    }


@pytest.mark.parametrize(
    "cell",
    [
        lambda label, row: 500.0 * label + row,
        lambda label, row: f"{label + row / 1000}" if row % 9 else None,
        lambda label, row: f"ward-{label}-{row // 2 % 21}",
        lambda label, row: f"case-{row}" if label else None,
    ],
    ids=["number", "numeric text with gaps", "many categories", "missing for one class"],
)
def test_the_field_that_gives_the_class_away_is_named(cell):
    sample = sample_of(240)
    telling = [cell(label, row) for row, label in enumerate(sample.labels)]
    check = metadata_only(clutter(sample) | {"origin": telling}, sample, 0.85)
    assert check.status == "warn"
    assert "on its own: origin (" in check.detail
    assert not any(word in check.detail for word in ("sex", "Patient ID", "ward-", "case-"))


def test_unrelated_fields_and_identifiers_pass():
    sample = sample_of(240)
    assert metadata_only(clutter(sample), sample, 0.85).status == "pass"


def test_fields_that_are_the_same_for_all_images_pass_at_chance():
    check = metadata_only({"width": [256] * 120}, sample_of(120), 0.9)
    assert (check.status, check.figure) == ("pass", pytest.approx(1 / 3))


@pytest.mark.parametrize("names", [[], ["manufacturer", "study_uid", "Patient ID"]])
def test_no_usable_field_is_not_checked(names):
    sample = sample_of(120)
    check = metadata_only({name: clutter(sample)[name] for name in names}, sample, 0.9)
    assert (check.status, check.figure) == ("not_checked", None)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: border_only(np.zeros((5, 4)), s, 0.9),
        lambda s: border_only(np.full((60, 4), np.nan), s, 0.9),
        lambda s: border_only(np.zeros((60, 4)), s, 90),
        lambda s: metadata_only({"width": [1]}, s, 0.9),
        lambda s: Sample(s.labels, s.groups, [(np.arange(40), np.arange(30, 60))], 0),
        lambda s: duplicate_overlap(3, 4),
    ],
)
def test_input_that_does_not_fit_is_refused(call):
    with pytest.raises(CxrflowError):
        call(sample_of(60))


def findings_of(images, findings=3):
    """Independent findings, with a fifth of the labels unknown, and a model's AUC for each."""
    rng, sample = np.random.default_rng(1), sample_of(images, folds=2)
    present = (rng.random((images, findings)) < 0.3)[sample.groups]
    labels = np.where(rng.random(present.shape) < 0.2, -1, present)
    return replace(sample, labels=labels), {f"f{at}": 0.9 for at in range(findings)}


def test_each_finding_gets_its_own_verdict_from_one_kernel(monkeypatch):
    sample, scores = findings_of(400)
    features = features_of(replace(sample, labels=(sample.labels[:, 1] == 1).astype(int)), 1)
    kernels = []
    monkeypatch.setattr(
        pairwise,
        "rbf_kernel",
        lambda *a, real=pairwise.rbf_kernel, **k: kernels.append(1) or real(*a, **k),
    )
    check = border_only(features, sample, scores)
    assert [row["status"] for row in check.per_class.values()] == ["pass", "warn", "pass"]
    assert (check.status, len(kernels)) == ("warn", 1)
    assert "It predicts f1 (" in check.detail and "f0" not in check.detail
    assert json.loads(json.dumps(asdict(check))) == asdict(check)


def test_a_field_is_named_for_the_finding_that_it_gives_away():
    sample, scores = findings_of(400)
    # That a label is unknown is no finding, so the field that tells it is no shortcut.
    fields = {
        "view": (sample.labels[:, 2] == 1).tolist(),
        "site": (sample.labels[:, 0] < 0).tolist(),
    }
    rows = metadata_only(fields, sample, scores).per_class
    assert [(row["status"], row["fields"]) for row in rows.values()] == [
        ("pass", []),
        ("pass", []),
        ("warn", ["view"]),
    ]


def test_many_findings_beside_a_weak_model_raise_no_warning_by_luck():
    sample, scores = findings_of(200, findings=40)
    features = np.random.default_rng(0).normal(size=(200, 20))
    assert border_only(features, sample, dict.fromkeys(scores, 0.55)).status == "not_checked"


def test_a_finding_that_cannot_be_probed_keeps_the_check_from_passing():
    sample, scores = findings_of(400)
    sample.labels[:, 0] = sample.labels[:, 0].clip(max=0)
    check = metadata_only({"width": [256] * 400}, sample, scores)
    assert (check.status, check.figure) == ("not_checked", pytest.approx(0.5))
    assert check.detail.endswith("too small to tell for f0.")


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        ("view", lambda patient: "AP" if patient % 2 else "PA", False),
        ("Patient Age", lambda patient: 20 + patient % 45, False),
        ("PatientID", lambda patient: patient % 2, True),
        ("subject", lambda patient: patient, True),
        ("born", lambda patient: 19500000 + patient % 45, True),
        ("surname", lambda patient: f"name {patient % 45}", True),
    ],
)
def test_a_column_identifies_if_its_name_says_so_or_few_patients_share_a_value(
    name, cell, expected
):
    patients = np.arange(120) // 2
    assert identifies(name, [cell(patient) for patient in patients.tolist()], patients) == expected
