import pytest
from pydicom import uid

from cxrflow.imaging.formats import HEAD_BYTES, is_image


def test_content_is_recognised_under_any_name(encodings):
    missed = [name for name, data in encodings.items() if not is_image("IM01", data[:HEAD_BYTES])]
    assert not missed


@pytest.mark.parametrize("name", ["a.png", "b.JPEG", "c.dcm", "d.heic"])
def test_a_name_that_claims_an_image_counts_whatever_it_holds(name):
    assert is_image(name, b"") and is_image(name, b"<html>")


@pytest.mark.parametrize(
    "head",
    [b"", b"BMI,age\n23.5,61\n24.0,70\n", b"<?xml?>", b"%PDF-1.7", b"\x08\0\0\0", b"RIFF1234WAVE"],
)
def test_clutter_is_not_an_image(head):
    assert not is_image("notes", head)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        uid.MediaStorageDirectoryStorage,
        uid.BasicTextSRStorage,
        uid.GrayscaleSoftcopyPresentationStateStorage,
        uid.EncapsulatedPDFStorage,
        uid.RawDataStorage,
    ],
)
def test_dicom_objects_that_are_not_pictures_are_clutter(dicom, deep, kind, bare):
    data = dicom(deep, bare=bare, SOPClassUID=kind, PixelData=None)
    assert not is_image("report.dcm", data[:HEAD_BYTES])


def test_real_clutter_adds_nothing(real_data):
    paths = [path for path in (real_data / "encodings/clutter").glob("[!._]*") if path.is_file()]
    assert len(paths) == 5
    assert not [path for path in paths if is_image(path.name, path.read_bytes()[:HEAD_BYTES])]
