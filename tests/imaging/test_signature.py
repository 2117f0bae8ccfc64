import pytest

from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import SIGNATURE_BYTES
from cxrflow.imaging.resizing import resize
from cxrflow.imaging.signature import signature


def test_brightness_and_contrast_do_not_change_a_signature(picture):
    dim = resize(picture, 224) // 3
    assert signature(dim) == signature(2 * dim + 40) != signature(dim.T)


def test_the_length_is_fixed_even_for_a_blank_picture(picture):
    pixels = resize(picture, 224)
    assert len(signature(pixels)) == len(signature(0 * pixels)) == SIGNATURE_BYTES


def test_another_size_is_an_error(picture):
    with pytest.raises(CxrflowError, match="resize"):
        signature(picture)
