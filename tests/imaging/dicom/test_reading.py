import io
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import generate_frames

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


@pytest.mark.slow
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


LOSSLESS = {
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
    uid.JPEG2000: partial(imagecodecs.jpeg2k_encode, codecformat="jp2", reversible=True),
    uid.HTJ2KLossless: partial(imagecodecs.htj2k_encode, reversible=True),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, predictor=1),
}


@pytest.mark.parametrize("padding", [bytes(16), bytes(5001), b"\xff" * 32, b"padding " * 4])
@pytest.mark.parametrize("syntax", LOSSLESS)
def test_a_whole_frame_may_be_padded_and_a_cut_one_may_not(dicom, picture, cause, syntax, padding):
    frame = LOSSLESS[syntax](picture)
    np.testing.assert_array_equal(decode(dicom(picture, syntax, frame + padding)).pixels, picture)
    assert cause(dicom(picture, syntax, frame[:-40] + padding)) == "truncated"


@pytest.mark.parametrize("zeros", [2, 16, 5000])
def test_zeros_after_a_run_length_frame_are_ignored(dicom, deep, picture, zeros):
    [frame] = generate_frames(dcmread(io.BytesIO(dicom(deep, uid.RLELossless))).PixelData)
    pixels = decode(dicom(deep, uid.RLELossless, frame + bytes(zeros))).pixels
    np.testing.assert_array_equal(pixels, picture)


def test_an_end_marker_in_a_jpeg_2000_comment_is_not_the_end(dicom, picture, saved, cause):
    frame = saved(picture, "JPEG2000", no_jp2=True, comment=b"ab").replace(b"ab", b"\xff\xd9", 1)
    assert cause(dicom(picture, uid.JPEG2000Lossless, frame[:-40] + bytes(40))) == "truncated"


@pytest.mark.parametrize("shape", [(3, 3), (3, 5), (5, 3), (6, 7)])
def test_three_rows_or_columns_are_not_taken_for_channels(dicom, saved, shape):
    rgb = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    planes = np.moveaxis(rgb, -1, 0).copy()
    files = [
        dicom(rgb),
        dicom(rgb, PlanarConfiguration=1, PixelData=planes.tobytes()),
        dicom(rgb, uid.RLELossless),
        dicom(rgb, uid.JPEG2000Lossless, saved(rgb, "JPEG2000", no_jp2=True)),
        dicom(rgb, uid.JPEGLSLossless, imagecodecs.jpegls_encode(rgb)),
        saved(rgb, "TIFF"),
        imagecodecs.tiff_encode(planes, photometric="rgb", planarconfig="separate"),
    ]
    expected = decode(saved(rgb, "PNG")).pixels.tolist()
    assert [decode(file).pixels.tolist() for file in files] == [expected] * len(files)
