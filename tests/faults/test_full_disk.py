"""A full disk loses nothing, and can be freed."""

import shlex
import subprocess
from pathlib import Path

import pytest

import cxrflow
from cxrflow.imaging.resizing import resize
from tests.faults.conftest import assert_whole

pytestmark = pytest.mark.slow


@pytest.fixture
def on_small_disk(cli, trained, tmp_path):
    """Runs a command on the store with so many kilobytes free, and brings the store back."""
    private = ["unshare", "--map-root-user", "--mount"]
    small, root = tmp_path / "small", shlex.quote(trained.store.root)
    small.mkdir()
    if subprocess.run(
        ["env", *private, "mount", "-t", "tmpfs", "none", small], capture_output=True
    ).returncode:
        pytest.skip("needs a mount namespace for a small disk")

    def run(spare_kb, *command, expect):
        script = f"""
            mount -t tmpfs none small && cp -a {root}/. small || exit 9
            mount -o remount,size=$(($(du -sk small | cut -f1) + {spare_kb}))k small || exit 9
            "$@"; status=$?
            rm -r {root} && cp -a small {root} && exit $status"""
        prefix = [*private, "sh", "-c", script, "sh"]
        return cli(*command, "--store", "small", prefix=prefix, expect=expect)

    return run


@pytest.mark.parametrize("spare_kb", [40, 1_500])
def test_a_full_disk_loses_nothing(on_small_disk, trained, batch, undisturbed, spare_kb):
    failed = on_small_disk(spare_kb, "score", batch, "--model", "m", expect=1)
    assert "No space left" in failed.stderr
    trained.score(batch, model="m")
    assert_whole(trained, undisturbed)


@pytest.mark.parametrize(
    "command", [["remove", "--pixels"], ["remove", "--model", "m@1"], ["compact", "--purge"]]
)
def test_a_disk_with_no_byte_free_can_be_freed(on_small_disk, trained, command):
    before = trained.store.size()
    on_small_disk(0, *command, expect=0)
    assert trained.store.size() < before
    assert trained.verify().ok
    assert len(trained.query("from models")) == ("--model" not in command)


def test_a_forget_that_meets_a_full_disk_is_finished_by_the_next_upkeep(
    on_small_disk, trained, phantoms
):
    trained.compact(purge=True)
    row = resize(cxrflow.read_image(next(phantoms.rglob("00000002_*"))), 224)[100].tobytes()
    failed = on_small_disk(600, "forget", "--patient", "2", "--yes", expect=1)
    assert "No space left" in failed.stderr
    assert "unfinished erasure" in {problem.kind for problem in trained.verify().problems}
    trained.compact()
    files = [file for file in Path(trained.store.root).rglob("*") if file.is_file()]
    assert not any(row in file.read_bytes() for file in files)
    assert trained.verify().ok
