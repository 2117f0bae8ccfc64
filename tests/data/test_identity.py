import pyarrow as pa
import pytest

from cxrflow.data.identity import as_seen_from, with_headers
from cxrflow.data.images import ImageSet
from cxrflow.data.splits.links import link_images


def headers(*columns):
    return [pa.array(column, pa.string()) for column in columns]


def groups(*files):
    """Of (patient id, issuer, study) headers, whose ids the entries have too."""
    rows = [{"image_id": f"{n:03}", "patient_id": file[0]} for n, file in enumerate(files)]
    images = with_headers(ImageSet.of(rows), *headers(*zip(*files, strict=True)))
    return link_images(images, pa.table({})).groups().tolist()


def test_a_study_ties_its_views_and_their_patient():
    files = [(None, None, "1.5"), ("7", None, "1.5"), ("7", None, "1.6"), (None, None, "1.7")]
    assert groups(*files) == [0, 0, 0, 1]


def test_an_id_under_two_issuers_is_two_people_and_with_none_is_either():
    files = [("7", "east", None), ("7", "west", None), ("7", "east", None)]
    assert groups(*files) == [0, 1, 0]
    assert groups(*files, ("7", None, None)) == groups(*files, ("7", "UNKNOWN", None)) == [0] * 4


def test_an_id_from_a_table_is_not_the_issuers():
    images = ImageSet.of([{"image_id": image, "patient_id": "mine"} for image in "ab"])
    assert with_headers(images, *headers(["7", "8"], ["east", "west"], [None, None])) == images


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
    here = ImageSet.of([{"patient_id": "7", "issuer": "east"}, {"patient_id": "8"}])
    ids = [("7", "east"), ("7", "west"), ("7", None), ("8", "east"), ("9", None)]
    foreign = ImageSet.of([{"patient_id": p, "issuer": i, "study_uid": "1.5"} for p, i in ids])
    seen = as_seen_from(here, foreign, pa.array(["9"]))
    assert seen["patient_id"].to_pylist() == ["7", None, None, None, "9"]
    assert set(seen["study_uid"].to_pylist()) == {"1.5"}
