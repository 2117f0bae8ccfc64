import hashlib
import os
import shutil

import pytest
from PIL import Image

from cxrflow import CxrflowError
from cxrflow.data.phantoms import draw_phantom

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(phantoms, tmp_path):
    return shutil.copytree(phantoms, tmp_path / "phantoms")


def first(folder, label="normal"):
    return min((folder / label).iterdir())


def labels(ws):
    return {row["path"]: row["label"] for row in ws.query("from labels").to_pylist()}


def test_an_id_is_the_hash_of_the_file(ws, folder):
    result = ws.ingest(folder)
    files = ws.query("from files").to_pylist()
    assert result.new == len(files) == len(list(folder.rglob("*.png")))
    for file in files:
        assert file["image_id"] == hashlib.sha256((folder / file["path"]).read_bytes()).hexdigest()


def test_an_unchanged_file_is_not_read_again(ws, folder):
    count = ws.ingest(folder).new
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cxrflow.data.sources.files._file_row", None)  # Any read would now fail.
        again = ws.ingest(folder)
    assert (again.new, again.known, again.changes) == (0, count, [])


def test_a_file_rewritten_with_its_old_size_and_time_is_noticed(ws, tmp_path):
    file = tmp_path / "source" / "a.bmp"
    file.parent.mkdir()
    Image.fromarray(draw_phantom(1)).save(file)
    ws.ingest(file.parent)
    before = file.stat()
    Image.fromarray(draw_phantom(2)).save(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert ws.ingest(file.parent).new == 1


def test_moved_and_deleted_files_leave_no_stale_label(ws, folder):
    ws.ingest(folder)
    moved = first(folder).rename(folder / "opacity" / first(folder).name)
    first(folder, "effusion").unlink()
    result = ws.ingest(folder)
    assert (result.new, result.removed) == (0, 1)
    assert [(c.path, c.before, c.after) for c in result.changes] == [
        (str(moved), "normal", "opacity")
    ]
    assert labels(ws) == {str(file): file.parent.name for file in folder.rglob("*.png")}
    assert len(ws.query("from files")) == len(labels(ws))


def test_bad_files_are_recorded_and_one_still_being_copied_is_picked_up(ws, folder):
    whole = first(folder).read_bytes()
    first(folder).write_bytes(whole[:900])
    (folder / "normal" / "zz.png").write_text("<html>")
    (folder / "normal" / "zz.jpg").symlink_to("nowhere")
    (folder / "notes.txt").write_text("not an image")
    result = ws.ingest(folder)
    assert (result.refused, result.skipped) == (3, 1)
    causes = ws.query("select error from files where status = 'refused' order by path")[0]
    assert [c.split(":")[0] for c in causes.to_pylist()] == [
        "truncated",
        "unreadable",
        "not an image",
    ]
    assert ws.ingest(folder).refused == 3

    first(folder).write_bytes(whole)
    result = ws.ingest(folder)
    assert (result.new, result.refused) == (1, 2)


def test_two_sources_merge_only_under_a_name_the_user_gave(ws, folder, tmp_path):
    other = tmp_path / "site" / "phantoms"
    (other / "NORMAL").mkdir(parents=True)
    Image.fromarray(draw_phantom(99)).save(other / "NORMAL" / first(folder).name)
    count = ws.ingest(folder).classes["normal"].images
    second = ws.ingest(other)
    assert (second.dataset, ws.ingest(other).dataset) == ("phantoms-2", "phantoms-2")
    assert second.patients_in_other_datasets == {"phantoms": 1}
    assert ws.ingest(other, dataset="phantoms").classes["normal"].images == count + 1


def test_a_moved_source_replaces_its_old_entries(ws, folder):
    count = ws.ingest(folder).new
    result = ws.ingest(folder.rename(folder.with_name("moved")), dataset="phantoms")
    assert (result.known, len(labels(ws))) == (count, count)


def test_a_neighbour_with_a_longer_name_is_another_source(ws, folder):
    longer = shutil.copytree(folder, folder.with_name("phantoms2"))
    ws.ingest(longer, dataset="all")
    count = ws.ingest(folder, dataset="all").known
    assert len(labels(ws)) == 2 * count


def test_a_table_is_remembered_and_its_columns_and_gaps_can_be_queried(ws, folder, tmp_path):
    names = [file.name for file in sorted(folder.rglob("*.png"))]
    lines = [
        f"{name},sick,00{n % 2},A'{n % 2}" for n, name in enumerate([*names[1:], "absent.png"])
    ]
    table = tmp_path / "labels.csv"
    table.write_text("\n".join(['file,label,patient,"Site ""x""/~"', *lines]))
    for result in (ws.ingest(folder, labels=table), ws.ingest(folder)):
        assert (result.rows_without_file, result.files_without_row, result.unlabelled) == (1, 1, 1)
    rows = ws.query('select distinct label, patient_id, "Site ""x""/~" from labels order by 2')
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        ("sick", "000", "A'0"),
        ("sick", "001", "A'1"),
    ]
    assert len(ws.query("from unmatched")) == 2

    table.unlink()
    with pytest.raises(CxrflowError, match="--reset-labels"):
        ws.ingest(folder)
    assert set(ws.ingest(folder, reset_labels=True).classes) == {"normal", "opacity", "effusion"}
    assert len(ws.query("from unmatched")) == 0


def test_a_corrected_table_marks_old_models_and_recomputes_no_feature(ws, folder, tmp_path, tiny):
    files, table = sorted(folder.rglob("*.png")), tmp_path / "labels.csv"

    def run(fix):
        lines = [f"{file.name},{fix.get(file, file.parent.name)}" for file in files]
        table.write_text("\n".join(["file,label", *lines]))
        return ws.run(folder, labels=table, set=tiny, task="multiclass", audit=False)

    run({})
    features = ws.store.dataset(ws.query("select table_name from feature_sets")[0][0].as_py())
    result = run({files[0]: "normal", files[1]: "normal|opacity"})
    assert [change.after for change in result.ingest.changes] == ["normal", "normal|opacity"]
    assert result.ingest.several_findings == result.left_out["several findings"] == 1
    assert [model["changed_labels"] for model in ws.status()["models"]] == [2, 0]
    assert features.latest_version == features.version


def test_a_resized_copy_under_another_label_is_reported(ws, folder):
    copy = folder / "opacity" / "copy.jpg"
    Image.open(first(folder)).resize((200, 200)).save(copy, quality=80)
    assert ws.ingest(folder).conflicting_copies == [sorted([str(first(folder)), str(copy)])]
    assert len(ws.query("from copies")) == 1


def test_the_shared_encodings_are_read_refused_or_skipped(ws, real_data):
    same, refused = (ws.ingest(real_data / "encodings" / name) for name in ("same", "refused"))
    assert (same.new, same.refused, refused.new, refused.refused) == (39, 0, 0, 8)
    with pytest.raises(CxrflowError, match="no images"):
        ws.ingest(real_data / "encodings" / "clutter")
    assert len(ws.query("from files")) == 47
    assert len(ws.query("from patients where dataset = 'same'")) > 0


def test_the_nih_table_labels_its_images_with_patients(ws, real_data):
    table = real_data / "tables" / "Data_Entry_2017_v2020.csv.gz"
    result = ws.ingest(real_data / "cd1", labels=table, pixels=False)
    assert (result.files_without_row, result.rows_without_file) == (124, 111_120)
    sql = """select count(patient_id), count("View Position") from labels"""
    assert list(ws.query(sql).to_pylist()[0].values()) == [1000, 1000]
