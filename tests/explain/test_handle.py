import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow.errors import CxrflowError
from cxrflow.explain.handle import ImageHandle
from cxrflow.graph import builtin
from cxrflow.hashing import content_hash
from cxrflow.imaging.resizing import resize
from cxrflow.nets.specs import Tap
from cxrflow.options import Execution
from cxrflow.store import schemas
from cxrflow.store.tables.table import matching

pytestmark = pytest.mark.slow


@pytest.fixture
def ws(tmp_path, new_file):
    ws = cxrflow.open(tmp_path / "small-store", progress=False)
    ws.ingest(new_file, dataset="one", engine="inline")
    return ws


def test_an_id_leads_to_its_file_for_a_size_that_is_not_stored(ws, new_file):
    subject = ImageHandle.find(ws.store, content_hash(new_file.read_bytes())[:8])
    original = cxrflow.read_image(new_file)

    np.testing.assert_array_equal(subject.pixels(100), resize(original, 100))
    np.testing.assert_array_equal(subject.picture().pixels, original)


@pytest.mark.parametrize("replaced", [True, False], ids=["changed", "gone"])
def test_without_its_file_an_image_has_only_its_stored_sizes(ws, new_file, replaced):
    image_id, original = content_hash(new_file.read_bytes()), cxrflow.read_image(new_file)
    new_file.unlink()
    if replaced:
        Image.fromarray(255 - original).save(new_file)
    subject = ImageHandle.find(ws.store, image_id)

    np.testing.assert_array_equal(subject.pixels(224), resize(original, 224))
    assert subject.picture().within(300).shape == (200, 300)
    with pytest.raises(CxrflowError, match=r"gone or has changed.*100 px"):
        subject.pixels(100)


def test_steps_are_computed_from_stored_pixels_when_the_file_is_gone(scratch, new_file):
    image_id = content_hash(new_file.read_bytes())
    scratch.extract(new_file, backbone="resnet18.a1_in1k", engine="inline")
    pooled = scratch.features("resnet18.a1_in1k", [image_id])
    row = scratch.store[schemas.FEATURE_SETS].row(name="resnet18.a1_in1k")
    step = builtin.features(row["weights"], Tap(), row["size"], (512,))
    scratch.store[step.table].delete(matching(image_id=image_id))
    new_file.unlink()
    subject = ImageHandle.find(scratch.store, new_file)

    np.testing.assert_array_equal(step.column.of(subject.rows([step], Execution())[step]), pooled)
    with pytest.raises(CxrflowError, match="128 px"):
        subject.rows([scratch.model("findings").manifest.predictions()], Execution())


def test_a_file_that_is_no_image_is_refused_by_name(ws, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    with pytest.raises(CxrflowError, match=r"not an image.*notes\.png"):
        ImageHandle.find(ws.store, tmp_path / "notes.png").pixels(224)
    with pytest.raises(CxrflowError, match="has no image"):
        ImageHandle.find(ws.store, tmp_path / "absent.png")
