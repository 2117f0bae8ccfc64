import shutil

import pytest

import cxrflow
from cxrflow import CxrflowError, locations
from cxrflow.data.sources.files import Source
from cxrflow.data.sources.objects import find_objects
from cxrflow.s3 import lance_options

pytestmark = pytest.mark.slow


def test_a_prefix_is_listed_like_its_folder(s3, tmp_path):
    names = ["a/x y'é.png", "a/.hidden/b.png", "__MACOSX/c.png", "c/images/d.png", "c/masks/d.png"]
    for name in [*names, "masks/e.png", "s/cxrflow-store.json", "s/f.png", "../tree2/g.png"]:
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(b"x")
    s3.upload(tmp_path / "tree2", "tree2")
    remote, local = (
        Source.find(s3.upload(tmp_path / "tree", "tree")).listing,
        Source.find(tmp_path / "tree").listing,
    )
    assert [p.removeprefix(remote.root) for p in remote.paths] == [
        p.removeprefix(local.root) for p in local.paths
    ]
    assert remote.skipped == local.skipped == 3
    assert find_objects(remote.paths[0]).paths == remote.paths[:1]


def test_a_store_and_source_on_s3_give_the_local_results(s3, trained, phantoms, tiny, tmp_path):
    source = s3.upload(phantoms, "phantoms")
    remote = cxrflow.open(f"{s3.url}/store", progress=False)
    result = remote.run(source, name="m", set=tiny, audit=False)
    sql = "select image_id, label, part, round(confidence, 3) from predictions order by 1"
    assert remote.query(sql) == trained.query(sql)
    assert locations.is_file(result.report)
    assert remote.score(source, model="m", out=f"{s3.url}/scores.csv").computed == 0
    assert locations.read_bytes(f"{s3.url}/scores.csv").count(b"\n") == result.ingest.new + 1

    path = remote.forget(patient="2", yes=True).paths[0].rpartition("/")[2].encode()
    tables = [f for f in locations.files_under(remote.store.root) if ".lance/" in f.location]
    assert not [file for file in tables if path in locations.read_bytes(file.location)]
    assert remote.verify().ok


def test_a_label_table_can_be_on_s3(s3, ws, phantoms, tmp_path):
    (tmp_path / "up").mkdir()
    file = shutil.copy(min(phantoms.rglob("*.png")), tmp_path / "up" / "a.png")
    file.with_name("labels.csv").write_text("file,label\na.png,sick\n")
    source = s3.upload(tmp_path / "up", "up")
    assert list(ws.ingest(source, labels=f"{source}/labels.csv").classes) == ["sick"]


def test_a_missing_bucket_is_an_error_not_an_empty_store(s3):
    with pytest.raises(CxrflowError, match="NoSuchBucket"):
        cxrflow.open("s3://no-such-bucket/store")


def test_without_keys_no_client_is_left_to_ask_a_metadata_address(s3, monkeypatch):
    from cxrflow.s3 import _connection

    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    resolver = _connection()[0]._session.get_component("credential_provider")
    assert not {"iam-role", "container-role"} & {p.METHOD for p in resolver.providers}

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert lance_options()["aws_skip_signature"] == "true"
