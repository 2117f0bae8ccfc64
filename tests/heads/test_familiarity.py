import numpy as np
import pytest

from cxrflow.errors import CxrflowError
from cxrflow.heads.familiarity import Familiarity

WIDTH = 200
AXES = np.random.default_rng(0).standard_normal((8, WIDTH))


def images(seed, count):
    """Rows near a plane of 8 dimensions."""
    rng = np.random.default_rng([1, seed])
    return rng.standard_normal((count, 8)) @ AXES + 0.5 * rng.standard_normal((count, WIDTH))


@pytest.fixture(scope="module")
def fitted():
    return Familiarity().fit(images(0, 1000), np.arange(1000))


def flagged(familiarity, rows):
    return (familiarity.distance(rows) > 1).mean()


def test_a_few_new_images_of_the_same_kind_are_flagged(fitted):
    assert 0.005 < flagged(fitted, images(1, 4000)) < 0.04


def test_rows_off_the_plane_or_far_along_it_are_flagged(fitted):
    rows = images(1, 200)
    assert flagged(fitted, rows[:, ::-1]) == flagged(fitted, rows + 25 * AXES[0]) == 1


def test_a_patients_near_copies_do_not_tighten_the_threshold():
    rows = np.repeat(images(0, 60), 5, axis=0) + 0.01 * images(2, 300)
    assert flagged(Familiarity().fit(rows, np.arange(300) // 5), images(1, 1000)) < 0.05


def test_held_out_rows_set_the_threshold_when_training_rows_are_tighter():
    seen, groups, new = 0.7 * images(0, 300), np.arange(300), images(1, 1000)
    assert flagged(Familiarity().fit(seen, groups), new) > 0.9
    assert flagged(Familiarity().fit(seen, groups, images(2, 200)), new) < 0.06


def test_ten_rows_are_enough():
    fits = [Familiarity().fit(images(seed, 10), np.arange(10)) for seed in range(2, 22)]
    assert np.mean([flagged(fit, images(1, 200)) for fit in fits]) < 0.06
    assert all(flagged(fit, images(1, 20) + 20) == 1 for fit in fits)


@pytest.mark.parametrize("rows", [np.ones((10, 6)), images(0, 30)[:, :1], images(0, 2)])
def test_degenerate_features_give_finite_distances(rows):
    familiarity = Familiarity().fit(rows, np.arange(len(rows)))
    assert familiarity.distance(rows).mean() <= 1
    assert np.isfinite(familiarity.distance(rows + 50)).all()


def test_saved_arrays_give_the_same_distances_in_any_batch(fitted):
    rows = images(1, 9).astype(np.float32)
    arrays, distances = fitted.to_arrays(), fitted.distance(rows)
    assert all(array.flags.c_contiguous and array.ndim for array in arrays.values())
    loaded = Familiarity.from_arrays(arrays)
    assert distances.dtype == np.float32 and loaded.distance(rows[:0]).shape == (0,)
    np.testing.assert_array_equal(loaded.distance(rows), distances)
    np.testing.assert_allclose(loaded.distance(rows[3:4]), distances[3:4], rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f.distance(np.zeros((2, 5))),
        lambda f: f.distance(np.full((2, WIDTH), np.nan)),
        lambda _: Familiarity().fit(images(0, 10), np.zeros(10, int)),
        lambda _: Familiarity().fit(images(0, 10), np.arange(9)),
        lambda _: Familiarity().fit(images(0, 10), np.arange(10), images(1, 1)),
        lambda _: Familiarity().fit(np.zeros((4001, 2)), np.arange(4001)),
    ],
)
def test_input_that_does_not_fit_is_refused(fitted, call):
    with pytest.raises(CxrflowError):
        call(fitted)
