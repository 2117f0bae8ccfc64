"""De-identified DICOM files, whose studies are all that ties two views of one chest."""

import shutil
from collections import Counter

import pydicom
import pytest

import cxrflow
from cxrflow.data import datasets
from cxrflow.data.phantoms import draw_phantom
from cxrflow.data.splits import saved
from cxrflow.data.splits.seen import unseen_images
from cxrflow.options import SplitConfig
from cxrflow.store import schemas

pytestmark = pytest.mark.slow

CLASSES = ("normal", "opacity")
STUDIES = range(20)


def write_view(folder, study, view, **tags):
    """No two views are alike, so that none is tied to another as its copy."""
    dataset, label = pydicom.Dataset(), CLASSES[study % 2]
    dataset.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(draw_phantom(10 * study + view, 0, label), "MONOCHROME2", 8)
    dataset.SOPInstanceUID = f"1.2.4.{study}.{view}"
    dataset.update({"PatientID": "", "StudyInstanceUID": f"1.2.3.{study}"} | tags)
    (folder / label).mkdir(parents=True, exist_ok=True)
    dataset.save_as(folder / label / f"{study}-{view}.dcm", enforce_file_format=True)


def studies(ws, model, part):
    sql = "select path from splits join files using (image_id) where model = ? and part = ?"
    paths = ws.query(sql, [model, part])[0].to_pylist()
    return {int(path.rpartition("/")[2].partition("-")[0]) for path in paths}


def overlap(result):
    return next(check.status for check in result.audit if check.check == "patient_overlap")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("studies")
    for study in STUDIES:
        for view in (0, 1):
            write_view(folder / "site", study, view, PatientID="DUMMY" * (study % 3 == 0))
    ws = cxrflow.open(folder / "store", progress=False)
    return folder, ws.run(folder / "site", name="m", set=tiny)


@pytest.fixture
def ws(first_run, tmp_path):
    return cxrflow.open(shutil.copytree(first_run[0] / "store", tmp_path / "store"), progress=False)


def test_a_study_stays_on_one_side_as_the_dataset_grows(ws, first_run, tmp_path, tiny):
    test = studies(ws, "m@1", "test")
    assert (len(test), studies(ws, "m@1", "train")) == (4, set(STUDIES) - test)
    assert overlap(first_run[1]) == "not_checked"
    groups = ws.store[schemas.SPLITS].read()["group_id"].to_pylist()
    assert list(Counter(groups).values()) == [2] * len(STUDIES)
    for study in STUDIES:
        write_view(tmp_path / "later", study, 2)
    assert (
        ws.run(tmp_path / "later", dataset="site", name="m", set=tiny, audit=False).left_out == {}
    )
    assert (studies(ws, "m@2", "test"), studies(ws, "m@2", "train")) == (test, set(STUDIES) - test)


def test_the_audit_finds_a_study_on_both_sides(ws, tiny):
    assert overlap(ws.train("site", set=tiny, split_by="image")) == "fail"


def test_a_stored_placeholder_is_no_patient(ws, tiny):
    table = ws.store[schemas.ENTRIES]
    table.upsert([row | {"patient_id": "DUMMY"} for row in table.read().to_pylist()])
    result = ws.train("site", name="m", set=tiny)
    assert (result.reused, overlap(result)) == (True, "not_checked")


def test_a_given_split_loses_the_training_views_of_test_studies(ws, tmp_path, tiny):
    for study in range(10):
        write_view(tmp_path / "given" / "train", study, 0)
    for study in (8, 9, 10, 11):
        write_view(tmp_path / "given" / "test", study, 1)
    result = ws.run(tmp_path / "given", set=tiny, audit=False)
    assert result.left_out == {"copy or patient in the test part": 2}


def test_outside_data_loses_seen_studies_and_is_resampled_by_study(ws, tmp_path):
    for study in STUDIES:
        for view in (2, 3):
            write_view(tmp_path / "outside", study, view)
    ws.ingest(tmp_path / "outside")
    model = ws.model("m@1")
    seen = [(model.dataset, model.saved_fit.seen().ids)]
    unseen = unseen_images(ws.store, "outside", seen, model.manifest.task, {}, False, SplitConfig())
    assert unseen.left_out == {"patient trained on": 32}
    assert list(Counter(unseen.groups).values()) == [2] * 4


def test_a_starting_models_studies_are_not_tested_on(ws, tmp_path):
    for study in range(40):
        write_view(tmp_path / "next", study, 2)
    ws.ingest(tmp_path / "next")
    files, seen = (
        datasets.read_dataset(ws.store, "next"),
        datasets.read_dataset(ws.store, "site").ids,
    )
    paths = {row["image_id"]: row["path"] for row in files.paths().to_pylist()}
    split = saved.make_split(ws.store, "next", files, SplitConfig(test_size=0.5), None, seen)
    names = [paths[image].rpartition("/")[2] for image in split.ids(split.plan.fits[0].test)]
    assert min(int(name.partition("-")[0]) for name in names) >= len(STUDIES)
    assert split.left_out() == {saved.SEEN_BY_PARENT: 20 - len(names)}


def test_two_issuers_patients_are_split_and_audited_apart(ws, tmp_path, tiny):
    for study in range(100, 120):
        issuer = {"IssuerOfPatientID": f"site {study // 2}", "PatientID": "1"}
        write_view(tmp_path / "issued", study, 0, **issuer)
    result = ws.run(tmp_path / "issued", name="i", set=tiny)
    sites = [{study // 2 for study in studies(ws, "i@1", part)} for part in ("train", "test")]
    assert (len(sites[0]), len(sites[1]), overlap(result)) == (8, 2, "pass")
