"""Submitted jobs on two nodes, with source and store on S3, disturbed or not."""

import json
import shutil

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

import cxrflow
from cxrflow.data.phantoms import write_phantoms

pytestmark = pytest.mark.slow

PREDICTIONS = "select image_id, label, probabilities from predictions order by image_id"


@pytest.fixture(scope="module")
def incoming(tmp_path_factory):
    folder = tmp_path_factory.mktemp("incoming")
    write_phantoms(folder, patients=60, seed=1)
    return folder


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, trained_store, incoming):
    ws = cxrflow.open(shutil.copytree(trained_store, tmp_path_factory.mktemp("calm") / "store"))
    ws.score(incoming, model="m", engine="inline")
    return ws


@pytest.fixture
def on_s3(s3, trained_store):
    return cxrflow.open(s3.upload(trained_store, "store"), progress=False)


@pytest.fixture
def score(submit, s3, on_s3, incoming):
    job = ["score", s3.upload(incoming, "incoming"), "--model", "m"]
    return [*submit, "--json", "--store", on_s3.store.root, "--", *job]


def assert_same_predictions(ws, expected):
    found, wanted = ws.query(PREDICTIONS).to_pydict(), expected.query(PREDICTIONS).to_pydict()
    assert found["image_id"] == wanted["image_id"]
    assert len(set(found["image_id"])) == len(found["image_id"]) > 0
    assert found["label"] == wanted["label"]
    np.testing.assert_allclose(found["probabilities"], wanted["probabilities"], atol=1e-5)
    assert ws.verify().ok


def test_a_run_gives_the_in_process_model(
    cluster, submit, cli, s3, phantoms, tiny, trained, tmp_path
):
    cluster.resize(2)
    (tmp_path / "mine.toml").write_text(trained.recipes("default")[0]["toml"])
    job = ["run", s3.upload(phantoms, "phantoms"), "--recipe", "mine.toml", "--name", "m"]
    job += [f"--set={key}={value}" for key, value in tiny.items()]
    done = cli(*submit, "--json", "--", *job, "--no-audit", "--store", f"{s3.url}/store")
    assert json.loads(done.stdout)["result"]["model"] == "m@1"
    ws = cxrflow.open(f"{s3.url}/store")
    assert ws.query("select engine from runs").to_pylist() == [{"engine": "ray"}]
    assert_same_predictions(ws, trained)


def test_scoring_lands_on_both_nodes_and_gives_the_in_process_predictions(
    cluster, score, cli, on_s3, undisturbed, incoming
):
    workers = cluster.resize(2)
    for worker in workers:
        worker.take_cached_weights()
    result = json.loads(cli(*score).stdout)["result"]
    assert result["computed"] == len(list(incoming.rglob("*.png")))
    # An actor loads its stage, and so fetches weights from the store, on getting its first batch.
    assert all(worker.take_cached_weights() for worker in workers)
    assert_same_predictions(on_s3, undisturbed)


@pytest.mark.parametrize("lost", ["actor", "node"])
def test_a_loss_in_mid_job_costs_no_row(cluster, score, cli, on_s3, undisturbed, until, lost):
    worker = cluster.resize(2)[-1]
    until(lambda: not worker.busy_actor())
    job = cli.start(*score)
    actor = until(worker.busy_actor)
    if lost == "actor":
        actor.kill()
    else:
        cluster.remove(worker, notice=False)
    log = job.communicate(timeout=600)[1]
    assert job.returncode == 0, log
    assert_same_predictions(on_s3, undisturbed)


def test_a_worker_that_cannot_see_the_source_says_so(cluster, submit, cli, s3, phantoms, ws):
    cluster.resize(0)
    elsewhere = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    elsewhere.start()
    endpoint = "http://{}:{}".format(*elsewhere.get_host_and_port())
    boto3.Session().client("s3", endpoint_url=endpoint).create_bucket(Bucket=s3.url[5:])
    worker = cluster.add(AWS_ENDPOINT_URL=endpoint)
    try:
        job = ["ingest", s3.upload(phantoms, "phantoms"), "--store", ws.store.root]
        assert f"cannot see {s3.url}/phantoms" in cli(*submit, "--", *job, expect=1).stderr
    finally:
        cluster.remove(worker)
        elsewhere.stop()
    assert ws.query("from files where status = 'refused'").num_rows == 0
