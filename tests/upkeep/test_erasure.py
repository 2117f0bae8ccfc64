"""`forget` finds all that is a patient's, and nothing that is another's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cxrflow
from cxrflow import CxrflowError
from cxrflow.imaging.resizing import resize
from cxrflow.store import schemas
from cxrflow.store.tables.table import Table

pytestmark = pytest.mark.slow


def picture(path, seed):
    """Returns a row of the pixels that a store keeps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 32), np.uint8)).save(path)
    return resize(cxrflow.read_image(path), 224)[100].tobytes()


def holds(ws, needle):
    files = [file for file in Path(ws.store.root).rglob("*") if file.is_file()]
    return any(needle in file.read_bytes() for file in files)


@pytest.fixture
def ward(ws, tmp_path):
    """Three cases of two views each, with the same file names, as CheXpert has them."""
    folder, rows, pixels = tmp_path / "ward", ["path,label,patient"], {}
    for case in range(1, 4):
        for view in (1, 2):
            name = f"case{case}/study1/view{view}_frontal.png"
            pixels[case, view] = picture(folder / name, 10 * case + view)
            rows.append(f"{name},normal,Person{case}")
    rows += [f"case{case}/study2/view1_frontal.png,normal,Person{case}" for case in (1, 2)]
    rows += ["case9/study1/view1_frontal.png,normal,Person9"]
    for case in (1, 3):
        (folder / f"case{case}/study3").mkdir()
        (folder / f"case{case}/study3/view1_frontal.png").write_bytes(b"cut %d" % case)
        rows.append(f"case{case}/study3/view1_frontal.png,normal,Person{case}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    ws.ingest(folder, labels=tmp_path / "labels.csv")
    return folder, pixels


@pytest.mark.parametrize("change", ["deleted", "all deleted", "overwritten", "unlabelled"])
def test_an_image_stays_its_patients_after_its_entry_goes(ws, ward, change):
    folder, pixels = ward
    first = folder / "case2/study1/view1_frontal.png"
    if change == "overwritten":
        picture(first, 99)
    elif change == "all deleted":
        shutil.rmtree(folder / "case2")
    elif change == "deleted":
        first.unlink()
    ws.ingest(folder, reset_labels=change == "unlabelled")
    ws.forget(patient="Person2", yes=True)
    assert [key for key, row in pixels.items() if not holds(ws, row)] == [(2, 1), (2, 2)]
    assert not holds(ws, b"Person2")
    assert ws.verify().ok


def test_a_corrected_patient_id_no_longer_names_the_image(ws, ward, tmp_path):
    folder, pixels = ward
    table = tmp_path / "labels.csv"
    first = "case2/study1/view1_frontal.png,normal,Person"
    ws.ingest(folder, reset_labels=True)
    table.write_text(table.read_text().replace(f"{first}2", f"{first}3"))
    ws.ingest(folder, labels=table)
    ws.forget(patient="Person2", yes=True)
    assert holds(ws, pixels[2, 1]) and not holds(ws, pixels[2, 2])


def test_a_scored_file_can_be_forgotten_by_name_or_path_once_it_is_gone(trained, tmp_path):
    names = ["00000777_000.png", "00000778_000.png", "00000779_000.png"]
    rows = [picture(tmp_path / "new" / name, seed) for seed, name in enumerate(names)]
    trained.score(tmp_path / "new", model="m")
    for name in names[:2]:
        (tmp_path / "new" / name).unlink()
    trained.score(tmp_path / "new", model="m")
    trained.forget(patient="777", yes=True)
    trained.forget(tmp_path / "new" / names[1], yes=True)
    assert [holds(trained, row) for row in rows] == [False, False, True]


def names(ws, folder):
    sql = "select name from unmatched union all select path from files where status = 'refused'"
    found = ws.query(sql)["name"].to_pylist()
    return sorted(name.removeprefix(f"{folder}/").rpartition("/")[0] for name in found)


def test_other_patients_rows_with_the_same_file_name_stay(ws, ward):
    folder, _ = ward
    before = names(ws, folder)
    ws.forget(folder / "case1/study1/view1_frontal.png", yes=True)
    assert names(ws, folder) == before
    ws.forget(patient="Person1", yes=True)
    assert names(ws, folder) == ["case2/study2", "case3/study3", "case9/study1"]
    assert not holds(ws, b"case1/")


def test_one_patient_id_from_two_issuers_is_two_people(ws, ward):
    images = ws.store[schemas.IMAGES]
    rows = images.read().to_pylist()[:2]
    images.upsert([row | {"patient_id": "7", "issuer": f"site{n}"} for n, row in enumerate(rows)])
    with pytest.raises(CxrflowError, match="Give --issuer"):
        ws.forget(patient="7")
    assert ws.forget(patient="7", issuer="site1").images == [rows[1]["image_id"]]


def test_remove_unused_drops_only_images_that_nothing_refers_to(trained, phantoms, tmp_path):
    before = trained.query("from predictions order by image_id")
    gone, kept = (picture(tmp_path / "new" / f"{seed}.png", seed) for seed in range(2))
    trained.score(tmp_path / "new", model="m")
    (tmp_path / "new" / "0.png").unlink()
    trained.score(tmp_path / "new", model="m")
    for table in (schemas.UNLISTED, schemas.ENTRIES):  # The model alone now refers to its images.
        trained.store.drop_table(table.name)
    trained.store[schemas.FILES].delete_among("path", list(map(str, phantoms.rglob("*.png"))))
    trained.remove(unused=True)
    assert (holds(trained, gone), holds(trained, kept)) == (False, True)
    assert trained.query("from predictions where part != 'new' order by image_id") == before
    assert trained.verify().ok


@pytest.mark.parametrize("method", ["delete", "purge"])
@pytest.mark.parametrize("finish", ["forget", "compact", "remove", "repair", "ingest"])
def test_whatever_runs_next_finishes_an_interrupted_forget(ws, ward, monkeypatch, method, finish):
    folder, pixels = ward
    original = getattr(Table, method)

    def interrupted(table, *arguments):
        original(table, *arguments)
        if table.spec == schemas.ENTRIES:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, method, interrupted)
        ws.forget(patient="Person2", yes=True)
    assert "unfinished erasure" in {problem.kind for problem in ws.verify().problems}
    {
        "forget": lambda: ws.forget(patient="Person2", yes=True),
        "compact": ws.compact,
        "remove": lambda: ws.remove(unused=True),
        "repair": lambda: ws.verify(repair=True),
        "ingest": lambda: ws.ingest(folder / "case3"),
    }[finish]()
    assert not any(holds(ws, text) for text in (pixels[2, 1], pixels[2, 2], b"Person2", b"case2"))
    assert ws.verify().ok


def test_a_file_that_cannot_be_read_just_now_keeps_its_rows(ws, tmp_path):
    for seed in range(2):
        picture(tmp_path / "mount" / f"{seed}.png", seed)
    picture(tmp_path / "in/a/local.png", 2)
    (tmp_path / "in/b").symlink_to(tmp_path / "mount")
    ws.ingest(tmp_path / "in")
    sql = "select path, status, label from labels join files using (path, image_id) order by 1"
    before = ws.query(sql)
    (tmp_path / "mount").rename(tmp_path / "unmounted")
    result = ws.ingest(tmp_path / "in")
    assert (result.refused, result.removed, len(before)) == (1, 0, 3)
    assert ws.query(sql) == before
