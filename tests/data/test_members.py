import pytest

from cxrflow.data.members import Member, as_seen_from, with_headers
from cxrflow.data.splits.links import link_images


def groups(*files):
    """Of (patient id, issuer, study) headers, whose ids the entries have too."""
    members = [Member(f"{n:03}", patient_id=file[0]) for n, file in enumerate(files)]
    members = with_headers(members, *zip(*files, strict=True))
    return link_images(members, []).groups().tolist()


def test_a_study_ties_its_views_and_their_patient():
    files = [(None, None, "1.5"), ("7", None, "1.5"), ("7", None, "1.6"), (None, None, "1.7")]
    assert groups(*files) == [0, 0, 0, 1]


def test_an_id_under_two_issuers_is_two_people_and_with_none_is_either():
    files = [("7", "east", None), ("7", "west", None), ("7", "east", None)]
    assert groups(*files) == [0, 1, 0]
    assert groups(*files, ("7", None, None)) == groups(*files, ("7", "UNKNOWN", None)) == [0] * 4


def test_an_id_from_a_table_is_not_the_issuers():
    members = [Member("a", patient_id="mine"), Member("b", patient_id="mine")]
    assert with_headers(members, ["7", "8"], ["east", "west"], [None, None]) == members


@pytest.mark.parametrize(
    "files",
    [
        [(None, None, "1.2.3")] * 6,
        [(None, None, "1.2.3")] * 17 + [(None, None, "1.9")],
        [(patient, None, "1.2.3") for patient in "abc"] + [(None, None, "1.9")],
        [(None, None, "0.0.0")] * 2 + [(None, None, "anonymous")] * 2,
    ],
    ids=["every file", "too many images", "too many patients", "no UID"],
)
def test_a_placeholder_is_no_study(files):
    assert groups(*files) == list(range(len(files)))


def test_another_datasets_id_counts_under_the_same_issuer_or_when_shared():
    here = [Member("a", patient_id="7", issuer="east"), Member("b", patient_id="8")]
    ids = [("7", "east"), ("7", "west"), ("7", None), ("8", "east"), ("9", None)]
    foreign = [Member("x", (), patient, None, issuer, "1.5") for patient, issuer in ids]
    seen = as_seen_from(here, foreign, {"9"})
    assert [member.patient_id for member in seen] == ["7", None, None, None, "9"]
    assert {member.study_uid for member in seen} == {"1.5"}
