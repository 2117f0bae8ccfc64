import os
import time
from pathlib import Path

import pytest

from cxrflow.data.sources.walk import STORE_MARKER, find_files
from cxrflow.errors import CxrflowError


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def names(listing):
    return [str(Path(path).relative_to(listing.root)) for path in listing.paths]


def test_files_are_sorted_with_their_sizes_whatever_their_names(tmp_path):
    wanted = ['b/it\'s "x" 1.png', "a/肺炎/Ж", "a.txt"]
    make(tmp_path, *wanted)
    listing = find_files(tmp_path)
    assert names(listing) == sorted(wanted)
    assert listing.files["size"].to_pylist() == [len(name.encode()) for name in sorted(wanted)]
    assert (listing.skipped, listing.unreadable) == (0, [])


def test_clutter_is_counted_file_by_file(tmp_path):
    make(tmp_path, "A/images/1.png")
    make(tmp_path, ".DS_Store", ".git/a/b", ".git/c", "__MACOSX/x", "A/DICOMDIR")
    os.mkfifo(tmp_path / "pipe")
    listing = find_files(tmp_path)
    assert names(listing) == ["A/images/1.png"]
    assert listing.skipped == 6


def test_a_root_under_a_hidden_folder_is_listed(tmp_path):
    make(tmp_path, ".cache/x/1.png")
    assert names(find_files(tmp_path / ".cache/x")) == ["1.png"]


def test_stores_are_neither_listed_nor_counted(tmp_path):
    make(tmp_path, "1.png", f"s/{STORE_MARKER}", "s/t/data", f".s/{STORE_MARKER}")
    listing = find_files(tmp_path)
    assert (names(listing), listing.skipped) == (["1.png"], 0)
    with pytest.raises(CxrflowError, match="is a cxrflow store"):
        find_files(tmp_path / "s")


def test_one_file_has_its_parent_as_root(tmp_path, monkeypatch):
    make(tmp_path, "a/1.png", "a/2.png")
    monkeypatch.chdir(tmp_path)
    listing = find_files(Path("a/1.png"))
    assert (listing.root, names(listing)) == (str(tmp_path.resolve() / "a"), ["1.png"])


def test_links_keep_their_own_paths_and_the_root_is_resolved(tmp_path):
    make(tmp_path, "pool/1.png", "set/C/2.png")
    for link, target in [("set/A", "pool"), ("set/B", "pool"), ("set/C/3.png", "pool/1.png")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "alias").symlink_to(tmp_path / "set")
    listing = find_files(tmp_path / "alias")
    assert listing.root == str(tmp_path.resolve() / "set")
    assert names(listing) == ["A/1.png", "B/1.png", "C/2.png", "C/3.png"]


@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_loops_end_and_add_nothing(tmp_path, target):
    make(tmp_path, "set/A/1.png", "outside.png")
    (tmp_path / "set/A/loop").symlink_to(target)
    assert names(find_files(tmp_path / "set")) == ["A/1.png"]


def test_broken_links_and_undecodable_names_are_reported(tmp_path):
    (tmp_path / "gone.png").symlink_to("nowhere")
    (tmp_path / "self").symlink_to("self")
    (tmp_path / os.fsdecode(b"caf\xe9.png")).touch()
    listing = find_files(tmp_path)
    causes = {Path(path).name: cause.split(":")[0] for path, cause in listing.unreadable}
    assert listing.paths == []
    assert causes == {
        "gone.png": "broken link",
        "self": "broken link",
        "caf\\xe9.png": "the name is not valid UTF-8",
    }


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch):
    make(tmp_path, "locked/1.png", "open/2.png")
    scandir = os.scandir

    # File modes would not stop a test that runs as root.
    def refuse(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    listing = find_files(tmp_path)
    assert names(listing) == ["open/2.png"]
    assert listing.unreadable == [
        (f"{listing.root}/locked", "the folder cannot be listed: Permission denied")
    ]


def test_the_stamp_shows_a_rewrite_that_keeps_size_and_modification_time(tmp_path):
    file = tmp_path / "1.png"
    file.write_text("a")
    status, (before,) = file.stat(), find_files(tmp_path).files["stamp"].to_pylist()
    assert find_files(tmp_path).files["stamp"].to_pylist() == [before]
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        time.sleep(0.005)
        file.write_text("b")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    (after,) = find_files(tmp_path).files["stamp"].to_pylist()
    assert after != before
    assert 0 <= after < 2**63


@pytest.mark.parametrize(("source", "cause"), [("no", "No such file"), ("s3://b/x", "is a URI")])
@pytest.mark.parametrize("kind", [Path, str])
def test_a_source_that_is_not_there_is_an_error(tmp_path, monkeypatch, kind, source, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CxrflowError, match=cause):
        find_files(kind(source))
