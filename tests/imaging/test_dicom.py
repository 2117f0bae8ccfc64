import zlib

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid

from cxrflow.imaging.decoding import RefusedImage, decode, read_image
from cxrflow.imaging.formats import TAGS
from cxrflow.imaging.resizing import resize


def test_only_the_allowed_tags_are_kept(dicom, deep):
    allowed = {
        "PatientID": "00123",
        "StudyInstanceUID": "1.2.9",
        "SOPInstanceUID": "1.2.3",
        "ViewPosition": "PA",
        "Modality": "CR",
        "BodyPartExamined": "CHEST",
        "PatientAge": "061Y",
        "PatientSex": "F",
        "Manufacturer": "Röntgen 社",
        "IssuerOfPatientID": "St Mary",
    }
    private = {"PatientName": "Doe^Jane", "PatientBirthDate": "19600101"}
    data = dicom(deep, SpecificCharacterSet="ISO_IR 192", **allowed, **private)
    assert decode(data).tags == dict(zip(TAGS, allowed.values(), strict=True))


def test_blank_tags_are_left_out(dicom, deep):
    assert decode(dicom(deep, PatientID="  ", PatientSex="")).tags == {"instance_uid": "1.2.3"}


def test_a_bad_header_value_is_quoted_nowhere(dicom, deep, recwarn, caplog):
    data = dicom(deep, StudyInstanceUID="1.2.3456", NumberOfFrames="12345678")
    with pytest.raises(RefusedImage, match=r"^unreadable") as refusal:
        decode(data.replace(b"12345678", b"Doe^Jane"))
    assert "Doe" not in str(refusal.value)
    assert refusal.value.__suppress_context__
    decode(dicom(deep, StudyInstanceUID="1.2.3456").replace(b"1.2.3456", b"Doe^Jane"))
    assert not recwarn.list and not caplog.records


def test_a_header_without_pixels_is_refused(dicom, deep, cause):
    assert cause(dicom(deep, PixelData=None)) == cause(dicom(deep, PixelData=b"")) == "no pixels"
    assert cause(dicom(deep, PixelData=None, ViewCodeSequence=[Dataset()])) == "no pixels"


def test_a_header_cut_inside_an_element_is_truncated(dicom, deep, cause):
    data = dicom(deep, PatientID="0123456789")
    at = data.index(b"0123456789") + 4
    assert cause(data[:at]) == cause(data[:at] + bytes(10_000)) == "truncated"


def test_too_few_pixels_for_the_stated_size_are_truncated(dicom, deep, cause):
    assert cause(dicom(deep, Rows=49)) == "truncated"


@pytest.mark.parametrize("stated", [2, None])
def test_two_frames_are_refused_whether_or_not_they_are_stated(dicom, deep, cause, stated):
    assert cause(dicom(deep, NumberOfFrames=stated, PixelData=deep.tobytes() * 2)) == "multi-frame"


def test_a_frame_of_another_size_than_the_header_is_refused(dicom, deep, cause):
    frame = imagecodecs.jpegls_encode(deep[:20])
    assert cause(dicom(deep, uid.JPEGLSLossless, frame)) == "unreadable"


def test_a_deflated_file_is_held_to_the_limit_once_inflated(dicom, deep, cause):
    data = dicom(deep, uid.DeflatedExplicitVRLittleEndian)
    meta = data[: 144 + int.from_bytes(data[140:144], "little")]
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    mebibyte = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    assert cause(meta + mebibyte * 10_000) == "too large"


def test_an_unsupported_compression_is_named(dicom, deep):
    with pytest.raises(RefusedImage, match=r"^unreadable: MPEG2"):
        decode(dicom(deep, uid.MPEG2MPML, b"video data"))


def test_lossy_overshoot_of_the_stored_bits_stays_white(dicom, deep):
    samples = deep // 4 + 10
    frame = imagecodecs.jpeg8_encode(samples, level=100, bitspersample=12)
    pixels = decode(dicom(samples, uid.JPEGExtended12Bit, frame, BitsStored=10)).pixels
    assert pixels[samples > 1023].min() > 250


def test_real_chests_have_a_spine_brighter_than_the_lungs(real_data):
    for path in [real_data / "dicom/RG1_J2KI", *(real_data / "dicom").glob("*.dcm")]:
        chest = resize(read_image(path), 100)
        assert chest[30:50, 47:53].mean() > chest[30:50, 30:38].mean() + 30


def test_one_real_leg_reads_alike_in_four_compressions(real_data):
    legs = [resize(read_image(path), 400) for path in (real_data / "dicom").glob("RG3_*")]
    assert len(legs) == 4
    for leg in legs:
        assert leg[280:320, 190:210].mean() > leg[280:320, 110:130].mean() + 80
        assert np.abs(leg.astype(int) - legs[0]).mean() < 1
