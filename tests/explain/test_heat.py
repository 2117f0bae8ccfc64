from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from cxrflow.data.phantoms import SIZE, draw_phantom
from cxrflow.errors import CxrflowError
from cxrflow.explain.heat import heat_maps
from cxrflow.imaging.resizing import resize
from cxrflow.options import Execution

pytestmark = pytest.mark.slow

UNSEEN = range(600, 606)


def heat(ws, model, images, labels, members=None):
    manifest = ws.model(model).manifest
    if members:
        recipe = manifest.recipe
        kept = recipe.model_copy(update={"members": {m: recipe.members[m] for m in members}})
        manifest = manifest.model_copy(update={"recipe": kept})
    sizes = {fitted.size for fitted in manifest.fitted.values()}
    pixels = {size: np.stack([resize(image, size) for image in images]) for size in sizes}
    numbers = [manifest.classes.index(label) for label in labels]
    return heat_maps(replace(ws.model(model), manifest=manifest), pixels, numbers, Execution())


def peaks_on_the_change(maps, images, within=0.05):
    """How many maps peak this share of the side, or less, from what was added to the image."""
    hits = 0
    for patient, heat_map, image in zip(UNSEEN, maps, images, strict=True):
        away = distance_transform_edt(image.astype(int) - draw_phantom(patient) <= 15)
        peak = (np.array(np.unravel_index(heat_map.argmax(), heat_map.shape)) + 0.5) / 224
        hits += away[tuple((peak * SIZE).astype(int))] <= within * SIZE
    return hits


def test_the_default_recipes_heat_peaks_on_the_planted_finding(scratch):
    scratch.train("chests", name="default", engine="inline", audit=False)
    for finding in ("opacity", "effusion"):
        images = [draw_phantom(patient, 0, finding) for patient in UNSEEN]
        maps = heat(scratch, "default", images, [finding] * 6)

        assert maps.dtype == np.float32 and maps.shape == (6, 224, 224)
        assert maps.min() == 0 and (maps.max(axis=(1, 2)) == 1).all()
        assert peaks_on_the_change(maps, images) >= 5


def test_heat_peaks_on_a_marker_that_gives_the_class_away(trained, draw_marked):
    letters = ["L", "T"] * 3
    images = [draw_marked(patient, mark) for patient, mark in zip(UNSEEN, letters, strict=True)]
    assert peaks_on_the_change(heat(trained, "markers", images, letters), images) >= 5


@pytest.mark.parametrize("member", ["dictionary", "softmax", "logits", "streaming", "words"])
def test_every_kind_of_member_points_at_the_finding(trained, member):
    images = [draw_phantom(patient, 0, "opacity") for patient in UNSEEN]
    maps = heat(trained, "every-head", images, ["opacity"] * 6, [member])
    # Pooled features have 5 x 5 places here, so a peak may be half a place off.
    assert peaks_on_the_change(maps, images, within=0.1) >= 5


def test_members_combine_by_their_weights(trained):
    ask = trained, "every-head", [draw_phantom(600, 0, "effusion")], ["effusion"]
    summed = heat(*ask, ["softmax"]) + 2 * heat(*ask, ["streaming"])
    np.testing.assert_allclose(
        heat(*ask, ["softmax", "streaming"]), summed / summed.max(), atol=1e-5
    )


def test_a_map_depends_on_the_class_but_not_on_the_other_images_asked_about(trained):
    image = draw_phantom(600, 0, "opacity")
    together = heat(trained, "findings", [image, image], ["effusion", "opacity"])

    np.testing.assert_allclose(
        together[1:], heat(trained, "findings", [image], ["opacity"]), atol=1e-4
    )
    assert np.abs(together[0] - together[1]).max() > 0.5


def test_no_images_give_no_maps_and_pixels_of_another_size_are_refused(trained):
    model = trained.model("findings")
    none = {128: np.empty((0, 128, 128), np.uint8)}

    assert heat_maps(model, none, [], Execution()).shape == (0, 224, 224)
    with pytest.raises(CxrflowError, match=r"\(1, 128, 128\)"):
        heat_maps(model, {224: np.zeros((1, 224, 224), np.uint8)}, [0], Execution())
