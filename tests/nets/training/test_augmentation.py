import numpy as np
import pytest
import torch

from cxrflow.nets.specs import Augmentation
from cxrflow.nets.training.augmentation import UNCHANGED, apply_changes, draw_changes


def changed(pixels, view=1.0, degrees=0.0, flip=0):
    changes = np.tile(np.float32([view, np.radians(degrees), flip]), (len(pixels), 1))
    return apply_changes(torch.from_numpy(pixels), changes).numpy()


def test_no_change_and_a_flip_are_exact(noise):
    pixels = noise(2, 16)
    np.testing.assert_array_equal(changed(pixels), pixels)
    np.testing.assert_array_equal(changed(pixels, flip=1), pixels[:, :, ::-1])


def test_a_quarter_turn_comes_before_the_flip(noise):
    pixels = noise(2, 16)
    expected = np.rot90(pixels, 1, (1, 2))[:, :, ::-1]
    np.testing.assert_allclose(changed(pixels, degrees=90, flip=1), expected, atol=0.01)


def test_a_crop_stretches_the_centre():
    ramp = np.tile(np.arange(100, dtype=np.uint8), (1, 100, 1))
    np.testing.assert_allclose(changed(ramp, view=0.5)[0, 0], np.linspace(24.75, 74.25, 100), 1e-5)


def test_zooming_out_leaves_a_black_frame():
    expected = np.pad(np.full((8, 8), 200), 4)
    np.testing.assert_allclose(changed(np.full((1, 16, 16), 200, np.uint8), 2)[0], expected, 1e-5)


def test_rotation_does_not_bring_back_what_the_crop_cut():
    (image,) = changed(np.full((1, 64, 64), 200, np.uint8), view=0.5, degrees=7)
    assert image[0, 0] == image[-1, -1] == 0
    np.testing.assert_allclose(image[8:-8, 8:-8], 200, 1e-5)


def test_each_image_of_a_batch_gets_its_own_change(noise):
    pixels = torch.from_numpy(noise(6, 16))
    changes = draw_changes(Augmentation(), 6, np.random.default_rng(0))
    changes[2] = UNCHANGED
    alone = [apply_changes(pixels[i : i + 1], changes[i : i + 1]) for i in range(6)]
    torch.testing.assert_close(apply_changes(pixels, changes), torch.cat(alone), atol=0.01, rtol=0)


def test_changes_are_drawn_independently_at_their_probabilities():
    spec = Augmentation(
        zoom=0, rotation=7, crop_probability=0.3, rotation_probability=0.3, flip_probability=0.3
    )
    changes = draw_changes(spec, 20_000, np.random.default_rng(0))
    made = changes != UNCHANGED
    assert made.mean(0) == pytest.approx([0.3] * 3, abs=0.01)
    assert (~made.any(1)).mean() == pytest.approx(0.7**3, abs=0.01)
    assert np.unique(changes[:, 0]) == pytest.approx([0.83, 1])
    assert np.degrees([changes[:, 1].min(), changes[:, 1].max()]) == pytest.approx([-7, 7], 0.01)


def test_zoom_spans_its_range():
    magnification = 1 / draw_changes(Augmentation(zoom=0.1), 5000, np.random.default_rng(0))[:, 0]
    assert [magnification.min(), magnification.max()] == pytest.approx([0.9, 1.1], 0.001)
