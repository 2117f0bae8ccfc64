"""A fix to the decoder replaces the rows that it changes, and no others."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid

import cxrflow
from cxrflow.data.phantoms import draw_phantom
from cxrflow.graph import builtin, compute
from cxrflow.graph.sink import Sink
from cxrflow.hashing import content_hash
from cxrflow.imaging.formats import DECODER_VERSION
from cxrflow.store import outdated, schemas
from cxrflow.store.tables.table import Table, matching

pytestmark = pytest.mark.slow
EXACT = {"precision": "fp32", "engine": "inline"}
# Decoder processes import this. It stands for a release that showed marked files nearly white.
OLD_DECODER = """
import dataclasses, cxrflow.imaging.decoding as module
decode = module.decode
def misread(data):
    image = decode(data)
    pixels = image.pixels.clip(0, 60) * 4 if b"misread" in data else image.pixels
    return dataclasses.replace(image, pixels=pixels, tags={})
module.decode = misread
"""


def write_dicom(path, pixels, issuer):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.ComputedRadiographyImageStorage, "1.2.3"
    file.IssuerOfPatientID = issuer
    file.set_pixel_data(pixels, "MONOCHROME2", 8, generate_instance_uid=False)
    file.save_as(path, enforce_file_format=True)


@contextmanager
def decoding_with(source, folder):
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site" / "sitecustomize.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
        yield


def opened(root):
    return cxrflow.open(root, progress=False)


def as_decoder_1(ws):
    rows = ws.store[schemas.IMAGES].read().to_pylist()
    ws.store[schemas.IMAGES].upsert([row | {"decoder": 1} for row in rows])


def fill(ws, scans):
    ws.ingest(scans, engine="inline")
    for model in ("m", "other"):
        ws.score(scans, model=model, **EXACT)
    ws.extract(scans, backbone="resnet18.a1_in1k", **EXACT)


def step_rows(ws):
    tables = (ws.store.stored_table(name) for name in ws.store.table_names())
    return {
        (table.spec.name, row["image_id"]): row
        for table in tables
        if table.spec.of_step
        for row in table.read().to_pylist()
    }


def assert_alike(found, expected):
    """Batches of another size may round a float differently."""
    for key, row in found.items():
        for column, value in row.items():
            if isinstance(value, float | list):
                np.testing.assert_allclose(value, expected[key][column], atol=1e-3)
            else:
                assert value == expected[key][column], (key, column)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outdated") / "scans"
    folder.mkdir()
    write_dicom(folder / "misread.dcm", draw_phantom(900), "misread")
    write_dicom(folder / "sound.dcm", draw_phantom(901), "St Mary")
    Image.fromarray(draw_phantom(900)).save(folder / "copy.png")
    return folder


@pytest.fixture(scope="module")
def stores(trained_store, scans, tiny):
    """What the old decoder left, with two models and a feature set; and what today's makes."""
    old, new = (scans.parent / name for name in ("old", "new"))
    two = opened(shutil.copytree(trained_store, old))
    two.train("phantoms", name="other", seed=1, set=tiny, audit=False, engine="inline")
    fill(opened(shutil.copytree(old, new)), scans)
    with decoding_with(OLD_DECODER, scans.parent):
        fill(opened(old), scans)
    as_decoder_1(two)
    return old, new


@pytest.fixture
def old(stores, tmp_path):
    return opened(shutil.copytree(stores[0], tmp_path / "old"))


@pytest.fixture(scope="module")
def right(stores):
    return step_rows(opened(stores[1]))


@pytest.fixture
def misread(scans):
    return content_hash((scans / "misread.dcm").read_bytes())


@contextmanager
def unmounted(folder):
    away = folder.rename(folder.with_name("away"))
    try:
        yield
    finally:
        away.rename(folder)


def test_changed_pixels_are_replaced_for_every_model_and_all_else_is_kept(
    old, scans, right, misread
):
    before = step_rows(old)
    result = old.score(scans, model="m", **EXACT)
    assert (result.computed, result.cached, result.refused) == (1, 2, 0)
    after = step_rows(old)
    assert after.keys() == before.keys() == right.keys()
    assert {image for (name, image), row in after.items() if row != before[name, image]} == {
        misread
    }
    assert_alike(after, right)

    renewed = old.store[schemas.IMAGES].read(matching(decoder=DECODER_VERSION))
    assert sorted(renewed["issuer"].to_pylist()) == ["St Mary", "misread"]
    assert old.score(scans, model="other", **EXACT).computed == 0
    assert old.verify().ok


def test_copies_are_searched_for_again(old, scans, misread):
    images = old.store[schemas.IMAGES]
    sound = images.row(image_id=content_hash((scans / "sound.dcm").read_bytes()))
    search = old.store[schemas.DATASETS].row(dataset="scans")["copies_of"]
    old.store[schemas.COPIES].delete(matching(images=search))
    old.store[schemas.COPIES].insert([sound | {"images": search, "copy_id": misread}])
    old.ingest(scans, engine="inline")
    [pair] = old.query("select image_id, copy_id from copies where dataset = 'scans'").to_pylist()
    assert {*pair.values()} == {misread, content_hash((scans / "copy.png").read_bytes())}


def test_without_stored_pixels_every_image_that_may_have_changed_is_computed(old, scans, right):
    old.remove(pixels=True)
    assert old.score(scans, model="m", pixels=False, **EXACT).computed == 2
    assert not [name for name in old.store.table_names() if name.startswith("pixels")]
    assert_alike(step_rows(old), right)


def test_an_image_whose_file_is_gone_keeps_its_rows_until_it_is_back(old, scans, right):
    before, files = step_rows(old), old.query("from files order by path")
    with unmounted(scans):
        result = old.extract(dataset="scans", backbone="resnet18.a1_in1k", **EXACT)
        assert (result.cached, result.refused) == (3, 0)
        assert step_rows(old) == before
        old.remove(features="resnet18.a1_in1k")
        result = old.extract(dataset="scans", backbone="resnet18.a1_in1k", **EXACT)
        assert (result.computed, result.refused) == (3, 0)
    assert old.query("from files order by path") == files
    old.ingest(scans, **EXACT)
    assert_alike(step_rows(old), right)


def test_one_image_is_looked_at_with_its_new_pixels_before_any_job(old, scans):
    [nearest] = old.similar(scans / "misread.dcm", features="m@1/svm", k=1)
    assert nearest.path.endswith("copy.png") and nearest.distance < 1e-3


@pytest.mark.parametrize("fatal", ["datasets", builtin.pixels().name, "images", "predictions"])
def test_a_job_that_dies_on_the_way_leaves_no_stale_row(old, scans, right, monkeypatch, fatal):
    merge = Table._merge

    def dying(table, rows, *, replace):
        if table.spec.name.startswith(fatal):
            raise KeyboardInterrupt
        merge(table, rows, replace=replace)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, "_merge", dying)
        old.score(scans, model="m", **EXACT)
    assert old.verify().ok
    old.score(scans, model="m", **EXACT)
    assert_alike(step_rows(old), right)
    fill(old, scans)
    assert step_rows(old).keys() == right.keys()


def test_a_slow_job_spares_the_rows_of_one_that_overtakes_it(old, scans, right, monkeypatch):
    among, seen = outdated.outdated_among, []

    def overtaken(store, ids):
        """The other job runs between this one's look at the image and its delete."""
        stale = among(store, ids)
        if not seen:
            seen.append(stale)
            opened(old.store.root).score(scans, model="other", **EXACT)
        return stale

    monkeypatch.setattr(outdated, "outdated_among", overtaken)
    assert old.score(scans, model="m", **EXACT).computed == 0
    assert seen[0] and step_rows(old).keys() == right.keys()
    assert_alike(step_rows(old), right)


def test_rows_made_from_old_pixels_beside_a_job_that_sees_the_file_do_not_last(
    old, scans, right, monkeypatch
):
    old.remove(features="resnet18.a1_in1k")
    commit, away = Sink.commit, scans.rename(scans.with_name("away"))

    def late(*arguments):
        if away.exists():
            opened(old.store.root).ingest(away.rename(scans), **EXACT)
        commit(*arguments)

    monkeypatch.setattr(Sink, "commit", late)
    old.extract(dataset="scans", backbone="resnet18.a1_in1k", **EXACT)
    assert step_rows(old).keys() == right.keys()
    assert_alike(step_rows(old), right)


FAILURES = {
    "raise MemoryError": "memory",
    "raise OSError(24, 'Too many open files')": "Too many open files",
    "os.abort()": "crashes",
    # A codec whose allocation fails says that the data is bad.
    "resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)); raise ValueError": "memory",
}


@pytest.mark.parametrize(("failure", "cause"), FAILURES.items())
def test_a_passing_failure_is_listed_and_not_stored(ws, scans, tmp_path, failure, cause):
    failing = f"""
import os, resource, cxrflow.imaging.decoding as module
def fail(data):
    {failure}
module._DECODERS["PNG"] = fail
"""
    with decoding_with(failing, tmp_path):
        result = opened(ws.store.root).ingest(scans, engine="inline")
    [refusal] = result.refusals
    assert result.new == 2 and refusal["path"].endswith("copy.png") and cause in refusal["error"]
    status = "select status from files order by path"
    assert ws.query(status)[0].to_pylist() == ["pending", "ok", "ok"]
    assert ws.verify().ok
    assert ws.ingest(scans, engine="inline").new == 1
    assert ws.query(status)[0].to_pylist() == ["ok"] * 3


def test_refusals_of_an_older_decoder_are_tried_again_once(ws, scans, tmp_path, monkeypatch):
    folder = shutil.copytree(scans, tmp_path / "scans")
    (folder / "cut.png").write_bytes((folder / "copy.png").read_bytes()[:-99])
    refusal = {"error": "unreadable: (MemoryError)", "decoder": 1, "preprocessing": 1}
    ws.store.create()
    ws.store[schemas.IMAGES].insert(
        [refusal | {"image_id": content_hash(file.read_bytes())} for file in folder.iterdir()]
    )
    [cut] = ws.ingest(folder, engine="inline").refusals
    assert cut["error"].startswith("truncated")
    monkeypatch.delattr(compute, "StagePlan")
    assert ws.ingest(folder, engine="inline").refusals == [cut]


def test_a_training_that_cannot_read_its_files_leaves_their_rows(ws, phantoms, tiny, tmp_path):
    folder = shutil.copytree(phantoms, tmp_path / "phantoms")
    ws.ingest(folder, pixels=False, engine="inline")
    files = ws.store[schemas.FILES].read().sort_by("path")
    with unmounted(folder), pytest.raises(cxrflow.CxrflowError, match="No such file"):
        ws.train("phantoms", set=tiny, audit=False, engine="inline")
    assert ws.store[schemas.FILES].read().sort_by("path") == files
    ws.train("phantoms", set=tiny, audit=False, engine="inline")
    assert len(ws.query("from predictions join files using (image_id)")) == len(files)
