import numpy as np
import pytest
from pydicom import Dataset, uid

from cxrflow.imaging.decoding import decode, read_image


@pytest.fixture
def shows(dicom):
    def check(expected, *arguments, **elements):
        pixels = decode(dicom(*arguments, **elements)).pixels
        np.testing.assert_allclose(pixels, np.asarray(expected, float), atol=1)

    return check


def table(entries, first=0, order="<", bits=16):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 65536, first % 65536, bits])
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


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("bits", "centre", "width"), [(12, 128, 256), (12, 110, 200), (12, 512, 1024), (16, 2048, 4096)]
)
def test_a_window_left_from_shallower_data_is_ignored(
    dicom, picture, photometric, bits, centre, width
):
    samples = picture.astype(np.uint16) << bits - 8
    samples[:, :8] = np.random.default_rng(0).integers(1, 200, (48, 8)) << bits - 12
    header = {"BitsStored": bits, "PhotometricInterpretation": photometric}
    windowed = decode(dicom(samples, WindowCenter=centre, WindowWidth=width, **header))
    np.testing.assert_array_equal(windowed.pixels, decode(dicom(samples, **header)).pixels)


@pytest.mark.parametrize("background", [100, 3800])
def test_a_window_may_clip_a_large_noisy_background(shows, picture, background):
    samples = np.random.default_rng(0).normal(background, 20, (120, 100)).astype(np.uint16)
    samples[:48, :40] = 1000 + picture.astype(np.uint16)
    shows(np.clip(samples - 1000.0, 0, 255), samples, WindowCenter=1128, WindowWidth=256)


def test_real_chests_keep_a_tight_window_and_lose_a_stale_one(real_data, dicom, shows):
    paths = sorted((real_data / "nih").rglob("*.jpg"))[:40]
    assert paths
    for path in paths:
        chest = read_image(path).astype(np.uint16) * 16
        shows(decode(dicom(chest)).pixels, chest, WindowCenter=128, WindowWidth=256)
        low, high = np.quantile(chest, [0.25, 0.85]).round()
        tight = np.clip((chest - low) / (high - low - 1), 0, 1) * 255
        shows(tight, chest, WindowCenter=(low + high) / 2, WindowWidth=high - low)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_voi_table_is_scaled_by_its_stated_bits(shows, deep, bits):
    shares = np.linspace(0.25, 0.75, 4096)
    lut = table(np.rint(shares * (2**bits - 1)), bits=bits)
    shows(shares[deep] * 255, deep, VOILUTSequence=lut)


@pytest.mark.parametrize("stated", [0, 8, 16])
def test_a_voi_table_that_misstates_its_bits_still_applies(shows, deep, stated):
    shares = np.linspace(0, 1, 4096) ** 2
    shows(shares[deep] * 255, deep, VOILUTSequence=table(shares * 4095, bits=stated))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    ("kind", "offset", "intercept"),
    [("u2", 0, -1024), ("i2", -1024, 0), ("u2", 40_000, 0), ("i2", 0, 40_000)],
)
def test_a_voi_table_starts_below_zero_or_high_up_as_the_values_do(
    shows, deep, syntax, kind, offset, intercept
):
    shares = np.linspace(0, 1, 4096) ** 2
    header = {"BitsStored": 16, "RescaleSlope": 1, "RescaleIntercept": intercept}
    lut = table(shares * 65535, first=offset + intercept)
    samples = (deep.astype(int) + offset).astype(kind)
    shows(shares[deep] * 255, samples, syntax, VOILUTSequence=lut, **header)


@pytest.mark.parametrize(
    "header",
    [
        {"PhotometricInterpretation": "MONOCHROME1", "PixelIntensityRelationshipSign": 1},
        {"PhotometricInterpretation": "MONOCHROME1", "WindowCenter": 8192, "WindowWidth": 16384},
        {"PixelIntensityRelationshipSign": 1},
        {"PixelIntensityRelationshipSign": -1},
        {
            "PixelIntensityRelationshipSign": 1,
            "PresentationIntentType": None,
            "SOPClassUID": uid.DigitalXRayImageStorageForProcessing,
        },
    ],
)
def test_a_linear_signal_for_processing_shows_its_attenuation(dicom, picture, header):
    signal = np.rint(16_000 * np.exp(-4.5 * (picture / 255))).astype(np.uint16)
    signal = 16_383 - signal if header.get("PixelIntensityRelationshipSign") == -1 else signal
    raw = {"PresentationIntentType": "FOR PROCESSING", "PixelIntensityRelationship": "LIN"}
    pixels = decode(dicom(signal, BitsStored=14, **raw | header)).pixels
    np.testing.assert_allclose(pixels, picture.astype(float), atol=4)


@pytest.mark.parametrize(
    ("intent", "relationship"), [("FOR PRESENTATION", "LIN"), ("FOR PROCESSING", "LOG")]
)
def test_no_logarithm_is_taken_twice(shows, picture, deep, intent, relationship):
    shows(picture, deep, PresentationIntentType=intent, PixelIntensityRelationship=relationship)


def test_a_ct_window_may_show_one_tissue_alone(shows, deep):
    expected = np.clip((deep - 1800.0) / 399, 0, 1) * 255
    shows(expected, deep, Modality="CT", WindowCenter=2000, WindowWidth=400)
