import gzip

import numpy as np
import pytest

from benchmarks.bench import Bench
from benchmarks.localisation import inside, mean_place, read_boxes

TABLE = b"""Image Index,Finding Label,Bbox [x,y,w,h],,,
a.png,Infiltrate,0,512,256,256
b.png,Infiltrate,512,0,256,512
c.png,Infiltrate,768,512,256,512
c.png,Infiltrate,0,0,512,256
"""


@pytest.fixture
def boxes(tmp_path):
    (tmp_path / "BBox_List_2017.csv.gz").write_bytes(gzip.compress(TABLE))
    return read_boxes(Bench(tmp_path, tmp_path, tmp_path, 1, "auto"))["Infiltration"]


def test_a_peak_hits_if_it_is_in_any_of_the_images_boxes(boxes):
    assert inside((0.1, 0.6), boxes["a"]) and not inside((0.6, 0.1), boxes["a"])
    assert inside((0.1, 0.1), boxes["c"]) and inside((0.9, 0.9), boxes["c"])
    assert not inside((0.1, 0.9), boxes["c"]) and not inside(None, boxes["c"])


def test_the_mean_place_leaves_the_image_itself_out(boxes):
    np.testing.assert_allclose(mean_place(boxes, "c"), np.mean([(1, 5), (5, 2)], axis=0) / 8)
    assert mean_place({"a": boxes["a"]}, "a") is None
