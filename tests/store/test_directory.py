import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import lancedb
import pytest

import cxrflow
from cxrflow import CxrflowError, locations
from cxrflow.store import schemas
from cxrflow.store.leases import Lease, holding
from cxrflow.store.models import find_row, publish_row

pytestmark = pytest.mark.slow


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "cxrflow-store.json").write_text(json.dumps({"format": schemas.FORMAT_VERSION + 1}))
    with pytest.raises(CxrflowError, match="Upgrade cxrflow"):
        cxrflow.open(tmp_path)


def test_a_folder_of_other_files_is_not_taken_over(tmp_path, phantoms):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(CxrflowError, match="not a store"):
        cxrflow.open(tmp_path).ingest(phantoms)
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.tex"]


def test_reading_creates_no_store(ws):
    assert ws.status()["models"] == []
    with pytest.raises(CxrflowError, match="There is no store"):
        ws.query("select 1")
    assert not Path(ws.store.root).exists()


def test_lancedb_opens_the_tables_without_cxrflow(trained):
    [features] = trained.query("from feature_sets").to_pylist()
    table = lancedb.connect(trained.store.root).open_table(features["table_name"])
    assert table.count_rows() == features["rows"] > 0


def test_versions_count_up_and_an_equal_model_keeps_its_own(ws):
    ws.store.create()
    names = [publish_row(ws.store, "m", {"training_key": key})["model"] for key in "aba"]
    assert names == ["m@1", "m@2", "m@1"]
    assert find_row(ws.store, "m")["model"] == "m@1"


def test_an_exclusive_job_and_any_other_keep_each_other_out(trained, phantoms):
    with holding(trained.store, "a", "score", exclusive=False):
        with pytest.raises(CxrflowError, match="cannot run beside `score`"):
            trained.compact(purge=True)
        trained.compact()
    with holding(trained.store, "b", "forget", exclusive=True), pytest.raises(CxrflowError):
        trained.ingest(phantoms)


@pytest.mark.parametrize("host", ["elsewhere", socket.gethostname()])
@pytest.mark.parametrize(("age", "status"), [(0, "running"), (600, "killed")])
def test_a_run_on_another_host_or_container_is_killed_once_its_lease_lapses(ws, host, age, status):
    ws.store.create()
    ws.store[schemas.RUNS].insert([{"run_id": "far", "status": "running"}])
    no_such_process = 2**22 + 1
    name = Lease("far", "run", False, host, "other", no_such_process, 1).file_name
    locations.touch(lease := f"{ws.store.root}/leases/{name}")
    os.utime(lease, (time.time() - age,) * 2)
    assert ws.query("select status from runs where run_id = 'far'")[0][0].as_py() == status


def test_a_job_in_a_container_with_this_host_name_is_not_taken_for_dead(ws):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(["env", *container, "true"], capture_output=True).returncode:
        pytest.skip("needs a process namespace")
    ws.store.create()
    with holding(ws.store, "a", "score", exclusive=False):
        command = [sys.executable, "-m", "cxrflow", "remove", "--unused", "--store", ws.store.root]
        result = subprocess.run([*container, *command], capture_output=True, text=True)
    assert "cannot run beside `score`" in result.stderr


def test_stray_files_anywhere_in_a_store_are_passed_over(trained, phantoms):
    for folder in list(Path(trained.store.root).glob("**/")):
        Path(folder, ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert trained.score(phantoms, model="m").computed == 0
    trained.remove(unused=True)
    trained.compact(purge=True)
    assert trained.verify().ok
