import numpy as np

from cxrflow.imaging.resizing import resize


def test_the_whole_picture_is_squashed_without_a_crop():
    pixels = np.zeros((100, 400), np.uint8)
    pixels[:, :40] = pixels[:, -40:] = 255
    small = resize(pixels, 50)
    assert small.shape == (50, 50) and small.dtype == np.uint8
    assert (small > 127).sum(axis=1).tolist() == [10] * 50


def test_fine_stripes_average_out_instead_of_aliasing():
    stripes = np.tile(np.array([0, 255], np.uint8), (1000, 500))
    assert np.abs(resize(stripes, 224)[:, 2:-2] - 127.5).max() < 3


def test_a_picture_of_the_right_size_is_unchanged(picture):
    np.testing.assert_array_equal(resize(picture[:40], 40), picture[:40])
