"""Nothing that was reported done is lost to a power cut. These tests need root.

The store is on ext4 on a loop device, and a copy of the device's file is what a cut would leave:
it lacks all that is still in the page cache. `make soak` cuts each command at 10 random moments.
"""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import cxrflow
from cxrflow.imaging.resizing import resize
from tests.faults.conftest import PREDICTIONS, TINY, assert_whole

pytestmark = pytest.mark.slow

CUTS = 10 if os.environ.get("CXRFLOW_SOAK") else 1


class Disk:
    def __init__(self, folder):
        self.image, self.root = folder / "disk.img", folder / "disk"
        self.root.mkdir()

    def mount(self):
        subprocess.run(["mount", "-o", "loop", self.image, self.root], check=True)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.root], check=True)

    def cut(self, journal):
        """With `journal`, names have reached the disk ahead of data, as they do every 5 s."""
        if journal:
            with (self.root / "other-program").open("wb") as file:
                os.fsync(file.fileno())
        copy = self.image.with_suffix(".cut")
        subprocess.run(["cp", "--sparse=always", self.image, copy], check=True)
        self.unmount()
        copy.replace(self.image)
        self.mount()
        return cxrflow.open(self.root / "store", progress=False)


@pytest.fixture
def disk(tmp_path):
    disk = Disk(tmp_path)
    try:
        subprocess.run(["mkfs.ext4", "-q", disk.image, "600M"], check=True, capture_output=True)
        disk.mount()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs root, mkfs.ext4 and a loop device")
    yield disk
    disk.unmount()
    disk.image.unlink()


def holds_patient(ws, phantoms):
    row = resize(cxrflow.read_image(next(phantoms.rglob("00000002_*"))), 224)[100].tobytes()
    files = [file for file in Path(ws.store.root).rglob("*") if file.is_file()]
    return any(text in file.read_bytes() for file in files for text in (row, b"00000002_"))


@pytest.mark.parametrize("journal", [True, False])
def test_what_a_command_reported_is_on_the_disk(disk, phantoms, tiny, batch, undisturbed, journal):
    ws = cxrflow.open(disk.root / "store", progress=False)
    ingested = ws.ingest(phantoms)
    ws = disk.cut(journal)
    assert ws.status()["datasets"][0]["images"] == ingested.new

    report = ws.train("phantoms", name="m", set=tiny, audit=False).report
    ws.score(batch, model="m", out=disk.root / "scores.csv")
    ws.export("m", disk.root / "m.cxr")
    ws.store.checkpoints.save("training", b"epoch")
    written = [Path(report), disk.root / "scores.csv", disk.root / "m.cxr"]
    contents = [file.read_bytes() for file in written]
    ws = disk.cut(journal)
    assert [file.read_bytes() for file in written] == contents
    assert ws.store.checkpoints.load("training") == b"epoch"
    assert_whole(ws, undisturbed)

    ws.forget(patient="2", yes=True)
    left = ws.query(PREDICTIONS)
    ws = disk.cut(journal)
    assert not holds_patient(ws, phantoms)
    assert_whole(ws, left)


@pytest.fixture(scope="module")
def seconds():
    """How long each command took, from its lease to its end, when it was not cut."""
    return {}


@pytest.mark.parametrize("moment", range(CUTS))
@pytest.mark.parametrize("verb", ["run", "score", "compact", "forget"])
def test_a_cut_at_a_random_moment(
    cli, disk, trained, phantoms, tiny, batch, undisturbed, seconds, verb, moment
):
    store = disk.root / "store"
    command = {
        "run": ["run", phantoms, "--name", "m", *TINY, "--no-audit"],
        "score": ["score", batch, "--model", "m"],
        "compact": ["compact", "--purge"],
        "forget": ["forget", "--patient", "2", "--yes"],
    }[verb]

    def begin():
        shutil.rmtree(store, ignore_errors=True)
        if verb != "run":
            shutil.copytree(trained.store.root, store)
        subprocess.run(["sync", "--file-system", disk.root], check=True)
        if verb == "run":
            cxrflow.open(store, progress=False).ingest(batch)
        process = cli.start(*command, "--store", store)
        while not any(store.glob("leases/*")) and process.poll() is None:
            time.sleep(0.005)
        return process, time.monotonic()

    if verb not in seconds:
        process, started = begin()
        assert process.wait() == 0, process.communicate()[1]
        seconds[verb] = time.monotonic() - started
    chance = random.Random(f"{verb} {moment}")
    process, _ = begin()
    time.sleep(chance.uniform(0, seconds[verb]))
    process.kill()
    process.communicate()
    ws = disk.cut(journal=chance.random() < 0.7)

    problems = {problem.kind for problem in ws.verify().problems}
    before, now = trained.query(PREDICTIONS), ws.query(PREDICTIONS)
    if verb == "forget":
        begun = "unfinished erasure" in problems
        assert begun or (not problems and (now == before or not holds_patient(ws, phantoms)))
        if now == before and not begun:
            ws.forget(patient="2", yes=True)
        ws.compact()
        trained.forget(patient="2", yes=True)
        assert not holds_patient(ws, phantoms)
        assert_whole(ws, trained.query(PREDICTIONS))
        return
    assert not problems
    if verb == "run":
        assert ws.ingest(batch).new == 0
        ws.run(phantoms, name="m", set=tiny, audit=False)
    else:
        assert all(row in now.to_pylist() for row in before.to_pylist())
    ws.score(batch, model="m")
    assert_whole(ws, undisturbed)
