import pytest

from cxrflow.data import patients
from cxrflow.data.labels.patterns import PathPattern
from cxrflow.errors import CxrflowError


@pytest.mark.parametrize(
    ("path", "patient"),
    [
        ("00000061_012.png", "61"),
        ("00030800_000.jpg", "30800"),
        ("train/patient00001/study2/view1_frontal.jpg", "patient00001"),
        ("files/p10/p10000032/s50414267/02aa804e.jpg", "10000032"),
        ("person97_virus_180.jpeg", "person97"),
        ("IM-0115-0001.jpeg", "IM-0115"),
        ("NORMAL2-IM-0115-0001-0002.jpeg", "NORMAL2-IM-0115"),
        ("BACTERIA-1135262-0002.jpeg", "kermany-1135262"),
        ("20200128_001.png", None),
        ("Normal-12.png", None),
        ("NORMAL-12.png", None),
    ],
)
def test_public_datasets_name_their_patients(path, patient):
    assert patients.well_known_patient(f"/data/{path}") == patient


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        " ",
        "Anonymous",
        "ANON",
        "unknown",
        "N/A",
        "-",
        "000",
        "DUMMY",
        "Dummy_ID",
        "Test^Patient",
    ],
)
def test_placeholders_are_unknown_patients(text):
    assert patients.header_patient(text) is None


@pytest.mark.parametrize("text", ["0", "00123", "ANON17", "DUMMY17", "患者1"])
def test_real_ids_are_kept_as_written(text):
    assert patients.known_patient(f" {text} ") == text


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [
        ("^([^_]+)_", ["P1", None]),
        (r"P\d", ["P1", None]),
        (r"(P)(?P<patient>\d)", ["1", None]),
        ("/([^/]+)/", ["ann", "bob"]),
    ],
)
def test_a_pattern_reads_names_or_else_paths(pattern, ids):
    paths = ["no_finding/ann/P1_a.png", "no_finding/bob/b.png"]
    assert PathPattern.of("patient", pattern).find(paths) == ids


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "not a regular"), ("(a)(b)", "2 groups"), ("z", "finds no patient")],
)
def test_a_useless_pattern_is_an_error(pattern, cause):
    with pytest.raises(CxrflowError, match=f"--patient-pattern.*{cause}"):
        PathPattern.of("patient", pattern).find(["a.png"])


def test_a_lesser_source_takes_the_spelling_of_a_better_one():
    table, headers = ["123", None, None, None], ["00123", "00123", "00456", None]
    assert patients.reconcile([table, headers]) == ["123", "123", "00456", None]


def test_an_id_shared_by_several_patients_joins_none_of_them():
    assert patients.reconcile([["a", "b", None], ["x", "x", "x"]]) == ["a", "b", "x"]
