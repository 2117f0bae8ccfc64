import numpy as np
import pytest

from cxrflow.imaging.drawing import Picture, Tile, explanation_sheet, overlay

GREY = np.random.default_rng(0).integers(256, size=(60, 90), dtype=np.uint8)


def sheet(title="95% normal", aspect=1.5, tiles=6):
    picture = Picture(GREY, aspect)
    words = {"subtitle": "m@1", "heat_caption": "heat", "tiles_caption": "tiles"}
    shown = [Tile(picture, title, "cosine 0.9")] * tiles
    return np.asarray(explanation_sheet(picture, np.eye(7), shown, title=title, **words))


def test_no_heat_leaves_the_radiograph_as_it_is():
    drawn = overlay(GREY, np.zeros((7, 7)))
    assert drawn.dtype == np.uint8
    np.testing.assert_array_equal(drawn, np.stack([GREY] * 3, axis=-1))


def test_colour_lands_where_the_heat_is_and_the_picture_shows_through():
    heat = np.zeros((6, 6))
    heat[1, 4] = 1
    drawn = overlay(GREY, heat).astype(int)

    down, across = np.nonzero(drawn[..., 0] != drawn[..., 2])
    assert (down.mean(), across.mean()) == pytest.approx((14.5, 67), abs=1)
    hottest = np.s_[13:17, 65:70]
    assert np.corrcoef(drawn[hottest][..., 0].ravel(), GREY[hottest].ravel())[0, 1] > 0.9


@pytest.mark.parametrize(("aspect", "shape"), [(2, (50, 100)), (0.5, (100, 50)), (900, (1, 100))])
def test_squashed_pixels_get_their_true_shape_back(aspect, shape):
    assert Picture(GREY[:, :60], aspect).within(100).shape == shape


@pytest.mark.parametrize("title", ["<script>", "two\nlines", "肺炎", "wide " * 500])
@pytest.mark.slow
def test_any_text_keeps_to_its_own_line(title):
    plain, drawn = sheet(), sheet(title)

    changed = (plain != drawn).any(axis=2)
    assert changed.any()
    assert not changed[72:-85].any() and not changed[:, -28:].any()


def test_a_sheet_without_tiles_leaves_no_room_for_them():
    assert len(sheet(tiles=0)) < len(sheet(tiles=1)) == len(sheet())
