import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile

from cxrflow.imaging.decoding import RefusedImage, decode, read_image
from cxrflow.imaging.formats import MAX_FILE_BYTES

CAUSES = ("empty", "truncated", "not an image", "no pixels", "multi-frame", "flat", "too large")
LOSSY = ("jpeg", "lossy")


def outcome(data):
    try:
        return decode(data).pixels
    except RefusedImage as refusal:
        return str(refusal).partition(":")[0]


def test_every_encoding_gives_the_picture(encodings, picture, subtests):
    for name, data in encodings.items():
        with subtests.test(name):
            decoded = decode(data)
            assert decoded.format == name.split()[0].upper()
            assert decoded.pixels.dtype == np.uint8
            assert decoded.pixels.flags.c_contiguous and decoded.pixels.flags.writeable
            tolerance = 4 if any(word in name for word in LOSSY) else 0
            np.testing.assert_allclose(decoded.pixels, picture.astype(int), atol=tolerance)


def test_bit_depth_is_that_of_the_file(encodings):
    depths = {"png": 8, "png deep rgb": 16, "jpeg 12": 12, "tiff float": 32, "dicom": 12}
    assert {name: decode(encodings[name]).bit_depth for name in depths} == depths


def test_eight_bit_levels_are_not_stretched(picture, saved, dicom):
    dim = picture // 4 + 50
    for data in (saved(dim, "PNG"), saved(dim, "TIFF"), dicom(dim)):
        np.testing.assert_array_equal(decode(data).pixels, dim)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP"])
def test_one_bit_pictures_are_black_and_white(picture, saved, kind):
    np.testing.assert_array_equal(decode(saved(picture > 99, kind)).pixels, (picture > 99) * 255)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PNG", "L", {}),
        ("JPEG", "L", {"quality": 100}),
        ("WEBP", "L", {"lossless": True}),
        ("TIFF", "L", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "L", {"compression": "jpeg", "quality": 100}),
    ],
)
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(picture, saved, kind, mode, options, orientation):
    turns = Image.Transpose
    undo = [turns.FLIP_LEFT_RIGHT, turns.ROTATE_180, turns.FLIP_TOP_BOTTOM, turns.TRANSPOSE]
    undo += [turns.ROTATE_90, turns.TRANSVERSE, turns.ROTATE_270]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(picture).transpose(undo[orientation - 2])
    pixels = decode(saved(stored.convert(mode), kind, exif=exif, **options)).pixels
    np.testing.assert_allclose(pixels, picture.astype(int), atol=4)


def test_a_broken_exif_block_does_not_cost_the_picture(picture, saved):
    assert decode(saved(picture, "JPEG", exif=b"Exif\0\0nonsense")).pixels.shape == picture.shape


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_transparent_pixels_are_black_and_outside_the_range(picture, deep, depth):
    top = np.iinfo(depth).max
    grey = np.pad(picture if depth is np.uint8 else deep, 4, constant_values=top)
    alpha = np.pad(np.full(picture.shape, top, depth), 4)
    data = imagecodecs.png_encode(np.dstack([grey, alpha]))
    np.testing.assert_array_equal(decode(data).pixels, np.pad(picture, 4))


def test_an_alpha_channel_left_at_zero_is_ignored(picture, saved):
    data = saved(np.dstack([picture, 0 * picture]), "PNG")
    np.testing.assert_array_equal(decode(data).pixels, picture)


@pytest.mark.parametrize("hole", [np.nan, np.inf, -np.inf])
def test_floats_that_are_not_numbers_are_black(picture, saved, hole):
    data = saved(np.pad(picture.astype(np.float32), 2, constant_values=hole), "TIFF")
    np.testing.assert_array_equal(decode(data).pixels, np.pad(picture, 2))


def test_files_without_a_picture_are_refused(cause):
    assert cause(b"") == "empty"
    assert cause(b"<html>404</html>") == cause(bytes(4096)) == "not an image"


def test_flat_pictures_are_refused(picture, deep, saved, dicom, cause):
    assert cause(saved(0 * picture + 7, "PNG")) == "flat"
    assert cause(saved(np.full((4, 4), np.nan, np.float32), "TIFF")) == "flat"
    assert cause(imagecodecs.png_encode(np.full((33, 33, 3), 999, np.uint16))) == "flat"
    assert cause(dicom(0 * deep + 900, WindowCenter=900, WindowWidth=100)) == "flat"


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_stacks_and_animations_are_refused(picture, saved, cause, kind):
    second = Image.fromarray(255 - picture)
    assert cause(saved(picture, kind, save_all=True, append_images=[second])) == "multi-frame"


def test_a_file_cut_anywhere_is_refused_as_truncated(encodings, subtests):
    for name, data in encodings.items():
        # What follows the picture in these files is not needed to read it.
        if name not in ("jpeg mpo", "tiff thumbnail last"):
            with subtests.test(name):
                cuts = (len(data) * 6 // 10 | 1, len(data) * 9 // 10 | 1, len(data) - 17)
                assert [outcome(data[:cut]) for cut in cuts] == ["truncated"] * 3


def test_a_tail_of_zeros_from_an_unfinished_copy_is_refused(encodings, cause, subtests):
    names = ["png", "jpeg", "jpeg progressive", "jpeg 12", "tiff lzw", "dicom rle", "dicom jpeg"]
    for name in [*names, "dicom jpeg-ls", "dicom jpeg 2000"]:
        with subtests.test(name):
            data = encodings[name]
            assert cause(data[: len(data) * 8 // 10].ljust(len(data), b"\0")) == "truncated"


def test_the_end_of_an_embedded_thumbnail_is_not_the_end_of_a_jpeg(picture, saved, cause):
    data = saved(picture, "JPEG", comment=saved(picture[:8, :8], "JPEG"))
    assert cause(data[:-100] + bytes(100)) == "truncated"


def test_a_flipped_bit_in_png_data_is_refused(encodings, cause):
    data = bytearray(encodings["png"])
    data[len(data) // 2] ^= 1
    assert cause(bytes(data)) == "unreadable"


def test_a_huge_picture_is_refused_from_its_header(encodings, deep, dicom, cause):
    def claiming(name, landmark, offset, layout):
        data = bytearray(encodings[name])
        struct.pack_into(layout, data, data.index(landmark) + offset, 20_000, 20_000)
        return bytes(data)

    assert cause(claiming("png", b"IHDR", 4, ">II")) == "too large"
    assert cause(claiming("jpeg", b"\xff\xc0", 5, ">HH")) == "too large"
    assert cause(claiming("bmp", b"BM", 18, "<II")) == "too large"
    assert cause(claiming("dicom jpeg", b"\xff\xc0", 5, ">HH")) == "too large"
    assert cause(claiming("dicom jpeg 2000", b"\xff\x4f\xff\x51", 8, ">II")) == "too large"
    assert cause(dicom(deep, Rows=20_000, Columns=20_000)) == "too large"
    assert cause(imagecodecs.tiff_encode(np.zeros((1, 30_001), np.uint8))) == "too large"


def test_pillow_settings_of_the_caller_affect_only_jpeg_and_webp(encodings, cause, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for name in ("png", "bmp", "tiff"):
        assert decode(encodings[name]).pixels.shape == (48, 40)
        assert cause(encodings[name][:-50]) == "truncated"
    assert cause(encodings["jpeg"][:-50]) == "truncated"
    assert cause(encodings["jpeg"]) == cause(encodings["webp"]) == "too large"


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(seed=st.integers(0, 2**32), harm=st.sampled_from(["cut", "zero", "overwrite", "remove"]))
def damage_every_encoding(encodings, seed, harm):
    random = np.random.default_rng(seed)
    for original in encodings():
        data = bytearray(original)
        # Half of the damage goes to the start, where the headers are.
        at = random.integers(min(len(data), random.choice([600, len(data)])))
        span = random.integers(1, 5)
        if harm == "overwrite":
            data[at : at + span] = random.bytes(span)
        elif harm == "zero":
            data[at:] = bytes(len(data) - at)
        else:
            del data[at : at + span if harm == "remove" else None]
        result = outcome(bytes(data))
        if isinstance(result, str):
            assert result in (*CAUSES, "unreadable")
        else:
            assert result.dtype == np.uint8 and result.ndim == 2 and np.ptp(result) > 0


def test_any_damage_gives_pixels_or_a_refusal_in_silence(encodings, capfd, caplog, recwarn):
    damage_every_encoding(encodings.values)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records
    assert not recwarn.list


def test_threads_get_the_same_pixels(encodings):
    files = list(encodings.values()) * 3
    with ThreadPoolExecutor(4) as pool:
        for data, decoded in zip(files, pool.map(decode, files), strict=True):
            np.testing.assert_array_equal(decoded.pixels, decode(data).pixels)


def test_read_image_goes_by_content(tmp_path, encodings, picture):
    path = tmp_path / "胸部 'x'.jpg"
    path.write_bytes(encodings["dicom"])
    np.testing.assert_array_equal(read_image(str(path)), picture)


def test_read_image_names_the_file_and_the_cause(tmp_path):
    path = tmp_path / "scan.png"
    with pytest.raises(RefusedImage, match=r"^unreadable: No such file.*scan\.png"):
        read_image(path)
    path.touch()
    with pytest.raises(RefusedImage, match=r"^empty.*scan\.png"):
        read_image(path)
    with path.open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(RefusedImage, match=r"^too large.*scan\.png"):
        read_image(path)


def test_libraries_are_imported_only_when_needed(encodings):
    script = (
        "import sys, cxrflow.imaging.formats; assert 'numpy' not in sys.modules;"
        "from cxrflow.imaging.decoding import decode; decode(sys.stdin.buffer.read());"
        "assert not {'pydicom', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], input=encodings["png"]).returncode == 0


def test_real_encodings_match_their_reference(real_data):
    reference = read_image(real_data / "encodings/reference.png")
    paths = list((real_data / "encodings/same").iterdir())
    assert len(paths) == 39
    for path in paths:
        pixels = read_image(path)
        assert pixels.shape == reference.shape, path.name
        assert np.corrcoef(pixels.ravel(), reference.ravel())[0, 1] >= 0.99, path.name


def test_real_bad_files_are_refused_for_the_right_reason(real_data, cause):
    causes = {"multi_frame": "multi-frame", "no_pixels": "no pixels", "text": "not an image"}
    paths = list((real_data / "encodings/refused").iterdir())
    assert len(paths) == 8
    for path in paths:
        assert cause(path.read_bytes()) == causes.get(path.stem, path.stem)
