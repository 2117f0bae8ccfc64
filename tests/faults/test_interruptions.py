"""Each fault must end, at the latest after repeating the command, as if it had not happened.

`make soak` runs the long version, with 20 kills in place of one in each stage.
"""

import os
import random
import selectors
import shutil
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cxrflow
from tests.faults.conftest import PREDICTIONS, TINY, assert_whole

pytestmark = pytest.mark.slow

SOAK = bool(os.environ.get("CXRFLOW_SOAK"))
STAGES = [
    ("run", "Loading"),
    ("run", "Reading"),
    ("run", "Decoding"),
    ("run", "Extracting"),
    ("run", "Fitting"),
    ("run", "Predicting"),
    ("run", "Auditing"),
    ("score", "Reading"),
    ("score", "Scoring"),
]
KILLS = 20 if SOAK else len(STAGES)
BACKBONE = "resnet18.a1_in1k"


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


def finish(processes):
    for process in processes:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors


def noise(folder, count):
    folder.mkdir()
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 255, (count, 16, 16), np.uint8)
    ):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def feature_rows(ws):
    tables = [ws.store.stored_table(n) for n in ws.store.table_names() if n.startswith("features")]
    return sum(table.count() for table in tables if table)


def test_a_killed_extraction_keeps_its_committed_rows(cli, ws, tmp_path):
    command = [
        "extract",
        noise(tmp_path / "in", 1_400),
        "--backbone",
        BACKBONE,
        "--store",
        ws.store.root,
    ]
    process = cli.start(*command)
    wait_for(lambda: feature_rows(ws), process)
    process.kill()
    process.communicate()
    kept = feature_rows(ws)
    result = cli.json(*command)
    assert (result["cached"], result["computed"]) == (kept, 1_400 - kept)
    assert 0 < kept < feature_rows(ws) == 1_400
    assert [run["status"] for run in ws.status()["runs"]] == ["done", "killed"]
    assert ws.verify().ok


def test_two_extractions_at_once_on_an_empty_store_leave_one_row_each(cli, ws, batch):
    finish(
        [
            cli.start("extract", batch, "--backbone", BACKBONE, "--store", ws.store.root)
            for _ in range(2)
        ]
    )
    assert feature_rows(ws) == 48
    assert ws.verify().ok


def test_three_jobs_on_overlapping_folders_beside_compaction(cli, trained, batch, undisturbed):
    sources = (batch, batch / "a", batch)
    jobs = [
        cli.start("score", source, "--model", "m", "--store", trained.store.root)
        for source in sources
    ]
    while any(job.poll() is None for job in jobs):
        trained.compact()
        time.sleep(0.5)
    finish(jobs)
    assert_whole(trained, undisturbed)


def test_two_trainings_under_one_name_get_a_version_each(cli, trained):
    before = trained.query(PREDICTIONS)
    train = [
        "train",
        "--dataset",
        "phantoms",
        "--name",
        "m",
        *TINY,
        "--no-audit",
        "--store",
        trained.store.root,
    ]
    finish([cli.start(*train, "--seed", seed) for seed in (1, 2)])
    counts = trained.query(
        "select model, count(*) n from predictions group by 1 order by 1"
    ).to_pydict()
    assert counts == {"model": ["m@1", "m@2", "m@3"], "n": [len(before)] * 3}
    assert trained.query(PREDICTIONS.replace("order", "where model = 'm@1' order")) == before
    assert trained.verify().ok


@pytest.mark.parametrize("moment", range(KILLS))
def test_a_driver_killed_at_a_random_moment(
    cli, ws, trained_store, phantoms, tiny, batch, undisturbed, moment
):
    """Moments follow the job's own progress, so that every stage is hit on any machine."""
    victim, stage = STAGES[moment % len(STAGES)]
    audit = stage == "Auditing"
    if victim == "run":
        command = ["run", phantoms, "--name", "m", *TINY, "--audit" if audit else "--no-audit"]
    else:
        command = ["score", batch, "--model", "m"]
        shutil.copytree(trained_store, ws.store.root)
    process = cli.start(*command, "--store", ws.store.root)
    assert any(line.startswith(stage) for line in process.stderr)
    time.sleep(random.Random(moment).uniform(0, 0.2))
    process.kill()
    process.communicate()
    if victim == "run":
        ws.run(phantoms, name="m", set=tiny, audit=audit)
    ws.score(batch, model="m")
    assert_whole(ws, undisturbed)


def test_a_killed_fine_tuning_resumes_at_its_checkpoint(cli, trained, tmp_path):
    calm = shutil.copytree(trained.store.root, tmp_path / "calm")
    train = ["train", "--dataset", "phantoms", "--recipe", "transfer", *TINY, "--no-audit"]
    train += ["--set", "schedules.sgd.phases.0.epochs=3", "--max-per-class", 8]
    one_thread = {"prefix": ["taskset", "-c", str(min(os.sched_getaffinity(0)))]}
    process = cli.start(*train, "--store", trained.store.root, **one_thread)
    assert any("epoch 1/3" in line for line in process.stderr)
    process.kill()
    process.communicate()
    assert list(Path(trained.store.checkpoints.folder).glob("[!.]*"))
    for store in (trained.store.root, calm):
        cli(*train, "--store", store, **one_thread)
    weights = [
        cxrflow.open(s).model("phantoms").manifest.fitted for s in (trained.store.root, calm)
    ]
    assert weights[0] == weights[1]


def test_ctrl_c_stops_a_job_quietly(cli, trained, batch, undisturbed):
    command = ["score", batch, "--model", "m", "--store", trained.store.root]
    default_handler = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = cli.start(*command, start_new_session=True, **default_handler)
    assert any(line.startswith("Reading") for line in process.stderr)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, trained.status()["runs"][0]["status"]) == (130, "interrupted")
    cli(*command)
    assert_whole(trained, undisturbed)


class Relay:
    """Passes a loopback port on to the S3 server, and drops every connection while `down`."""

    def __init__(self, port):
        self.down, self.ended, self._port = False, False, port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with self._listener, suppress(OSError):
            while not self.ended:
                threading.Thread(
                    target=self._pass, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _pass(self, client):
        with (
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
            selectors.DefaultSelector() as ready,
            suppress(OSError),
        ):
            ready.register(client, selectors.EVENT_READ, server)
            ready.register(server, selectors.EVENT_READ, client)
            while True:
                for key, _ in ready.select():
                    if self.down or not (data := key.fileobj.recv(1 << 16)):
                        return
                    key.data.sendall(data)


def test_an_s3_server_that_goes_away_for_a_while(cli, s3, trained, batch, undisturbed):
    store, source = s3.upload(trained.store.root, "store"), s3.upload(batch, "batch")
    relay = Relay(int(s3.env["AWS_ENDPOINT_URL"].rpartition(":")[2]))
    command = ["score", source, "--model", "m", "--store", store]
    process = cli.start(*command, env={"AWS_ENDPOINT_URL": relay.url})
    assert any(line.startswith("Reading") for line in process.stderr)
    relay.down = True
    time.sleep(60 if SOAK else 9)
    relay.down = False
    assert "Traceback" not in process.communicate()[1]
    relay.ended = True
    assert cli.json(*command)["refused"] == 0
    assert_whole(cxrflow.open(store), undisturbed)
