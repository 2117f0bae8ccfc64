import numpy as np
import pytest
from PIL import Image, ImageDraw

from cxrflow.data.sources.files import Source
from cxrflow.errors import CxrflowError


@pytest.fixture
def kept(tmp_path):
    """Draw three radiographs or masks for each pattern, and give the patterns that are listed."""

    def run(radiographs, masks, source=""):
        for pattern in [*radiographs, *masks]:
            for number in range(3):
                picture = Image.fromarray(
                    np.random.default_rng(number).integers(0, 256, (96, 96), "u1")
                )
                if pattern in masks:
                    picture = Image.new("L", (256, 256))
                    ImageDraw.Draw(picture).ellipse((20, 20, 20 + 50 * number, 200), 255)
                path = tmp_path / pattern.format(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                picture.save(path)
        found = Source.find(tmp_path / source)
        assert found.listing.skipped == sum(found.masks.values())
        listed = set(found.listing.paths)
        patterns = [p for p in [*radiographs, *masks] if str(tmp_path / p.format(1)) in listed]
        assert len(listed) == 3 * len(patterns)
        return patterns

    return run


@pytest.mark.parametrize(
    "mask",
    [
        "masks/a{}.png",
        "ManualMask/leftMask/a{}.png",
        "lung_segmentations/other{}.png",
        "GT/a{}.jpg",
        "labels/train/b{}.bmp",
        "annotations/a{}.tif",
        "Herz/a{}.png",
        "cxr/a{}_mask.png",
        "cxr/mask_a{}.png",
    ],
)
def test_masks_are_skipped_under_any_name(kept, mask):
    assert kept(["cxr/a{}.png"], [mask]) == ["cxr/a{}.png"]


def test_a_mask_in_each_patients_folder_is_skipped(kept):
    assert kept(["case{}/image.png"], ["case{}/mask.png"]) == ["case{}/image.png"]


@pytest.mark.parametrize(
    "folders",
    [("with_mask", "without_mask"), ("mask", "no_mask"), ("Lung_Opacity", "Normal"), ("A", "B")],
)
def test_class_folders_of_radiographs_stay_whatever_their_names(kept, folders):
    patterns = [f"{folder}/{{}}.png" for folder in folders]
    assert kept(patterns, []) == patterns


def test_drawings_with_no_radiograph_beside_them_stay(kept):
    assert kept([], ["A/{}.png", "B/{}.png"]) == ["A/{}.png", "B/{}.png"]


def test_a_folder_that_the_user_names_is_taken(kept):
    assert kept(["images/{}.png"], ["masks/{}_mask.png"], "masks") == ["masks/{}_mask.png"]


def test_a_source_of_nothing_but_masks_says_so(kept):
    with pytest.raises(CxrflowError, match=r"only masks.*leftMask.*their own folder"):
        kept([], ["leftMask/{}.png"])
