import numpy as np
import pytest
from pydicom import Dataset, uid

from cxrflow.imaging.decoding import decode


@pytest.fixture
def shows(dicom):
    def check(expected, *arguments, **elements):
        pixels = decode(dicom(*arguments, **elements)).pixels
        np.testing.assert_allclose(pixels, np.asarray(expected, float), atol=1)

    return check


def table(entries, first=0, order="<"):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 65536, first, 16])
    item.add_new("LUTData", "OW", np.asarray(entries).astype(f"{order}u2").tobytes())
    return [item]


@pytest.mark.parametrize(
    ("photometric", "shape"),
    [("MONOCHROME1", None), ("MONOCHROME1", "INVERSE"), ("MONOCHROME2", "INVERSE")],
)
def test_white_is_zero_is_inverted_once(shows, picture, deep, photometric, shape):
    shows(picture, 4095 - deep, PhotometricInterpretation=photometric, PresentationLUTShape=shape)


def test_the_first_window_applies_after_the_rescale(shows, deep):
    expected = np.clip((2.0 * deep - 1000 - 1000) / 3999, 0, 1) * 255
    window = {"WindowCenter": [3000, 500], "WindowWidth": [4000, 2000]}
    shows(expected, deep, RescaleSlope=2, RescaleIntercept=-1000, **window)


def test_a_negative_slope_reverses_the_levels(shows, picture, deep):
    shows(picture, 4095 - deep, RescaleSlope=-1, RescaleIntercept=0)


def test_a_sigmoid_window_is_followed(shows, deep):
    expected = 255 / (1 + np.exp(-4 * (deep - 2000.0) / 1500))
    shows(expected, deep, WindowCenter=2000, WindowWidth=1500, VOILUTFunction="SIGMOID")


@pytest.mark.parametrize(
    ("centre", "width"),
    [("", ""), (0, 0), (2000, None), (30_000, 400), (40, 100), (32_768, 65_536)],
    ids=["blank", "zero", "half given", "beyond", "nearly beyond", "far too wide"],
)
def test_a_window_that_does_not_show_the_data_is_ignored(shows, picture, deep, centre, width):
    shows(picture, deep, WindowCenter=centre, WindowWidth=width)


def test_the_next_window_stands_in_for_one_that_misses(shows, deep):
    expected = np.clip((deep - 1000.0) / 1999, 0, 1) * 255
    shows(expected, deep, WindowCenter=[30_000, 2000], WindowWidth=[400, 2000])


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_a_voi_table_wins_over_a_window(shows, deep, syntax):
    entries = np.linspace(0, 1, 3001) ** 2 * 65535
    lut = table(entries, first=500, order="<" if syntax.is_little_endian else ">")
    expected = np.clip((deep - 500.0) / 3000, 0, 1) ** 2 * 255
    shows(expected, deep, syntax, VOILUTSequence=lut, WindowCenter=2000, WindowWidth=2000)


def test_a_blank_voi_table_is_ignored(shows, picture, deep):
    shows(picture, deep, VOILUTSequence=[Dataset()])


def test_a_modality_table_is_applied(shows, picture, deep):
    shows(picture, 4095 - deep, ModalityLUTSequence=table(np.arange(4096)[::-1] * 16))


def test_padding_is_black_and_outside_the_range(shows, picture, deep):
    inverted = np.pad(30_000 - deep, 3)
    options = {"BitsStored": 16, "PixelPaddingValue": 0}
    shows(np.pad(picture, 3), inverted, PhotometricInterpretation="MONOCHROME1", **options)


def test_a_padding_range_of_signed_samples_is_black(shows, picture, deep):
    samples = np.pad(deep.astype(np.int16), 3, constant_values=(-9000, -8500))
    options = {"BitsStored": 16, "PixelPaddingValue": -9000, "PixelPaddingRangeLimit": -8000}
    shows(np.pad(picture, 3), samples, **options)
