import json
import os
import time
from pathlib import Path

import lancedb
import pytest

import cxrflow
from cxrflow import CxrflowError
from cxrflow.store import schemas
from cxrflow.store.leases import holding
from cxrflow.store.models import find_model, publish_model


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
    names = [publish_model(ws.store, "m", {"training_key": key})["model"] for key in "aba"]
    assert names == ["m@1", "m@2", "m@1"]
    assert find_model(ws.store, "m")["model"] == "m@1"


def test_an_exclusive_job_and_any_other_keep_each_other_out(trained, phantoms):
    with holding(trained.store, "a", "score", exclusive=False):
        with pytest.raises(CxrflowError, match="cannot run beside `score`"):
            trained.compact(purge=True)
        trained.compact()
    with holding(trained.store, "b", "forget", exclusive=True), pytest.raises(CxrflowError):
        trained.ingest(phantoms)


@pytest.mark.parametrize(("age", "status"), [(0, "running"), (600, "killed")])
def test_a_run_on_another_host_is_killed_once_its_lease_lapses(trained, age, status):
    trained.store[schemas.RUNS].insert([{"run_id": "far", "status": "running"}])
    lease = Path(trained.store.root, "leases", "far")
    facts = {"command": "run", "exclusive": False, "pid": 1, "process_started": 1.0}
    lease.write_text(json.dumps({"run_id": "far", "host": "elsewhere", **facts}))
    os.utime(lease, (time.time() - age,) * 2)
    assert trained.query("select status from runs where run_id = 'far'")[0][0].as_py() == status
