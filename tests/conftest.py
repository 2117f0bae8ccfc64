import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

import cxrflow

# No test may meet a developer's own cluster, store or cloud account.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("CXRFLOW_STORE", None)
os.environ |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("CXRFLOW_TEST_DATA")
    if not folder:
        pytest.skip("set CXRFLOW_TEST_DATA to the folder of real radiographs")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Class folders of about 60 drawn images of 30 patients. Copy it before changing it."""
    from cxrflow.data.phantoms import write_phantoms

    folder = tmp_path_factory.mktemp("source") / "phantoms"
    write_phantoms(folder, patients=30)
    return folder


@pytest.fixture(scope="session")
def tiny():
    """Overrides that shrink any recipe to a real ResNet-18 at 64 px."""
    return {"networks.*.backbone": "resnet18.a1_in1k", "networks.*.size": 64}


@pytest.fixture(scope="session")
def trained_store(tmp_path_factory, phantoms, tiny):
    """A store with the dataset `phantoms` and the model `m@1`. Tests get copies, as `trained`."""
    store = tmp_path_factory.mktemp("trained") / "store"
    cxrflow.open(store, progress=False).run(phantoms, name="m", set=tiny, engine="inline")
    return store


@pytest.fixture
def trained(trained_store, tmp_path):
    return cxrflow.open(shutil.copytree(trained_store, tmp_path / "store"), progress=False)


@pytest.fixture
def ws(tmp_path):
    return cxrflow.open(tmp_path / "store", progress=False)


class Cli:
    """Runs the command line in a process of its own."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, *args, env=(), prefix=(), **options):
        return subprocess.Popen(
            [*prefix, sys.executable, "-m", "cxrflow", *map(str, args)],
            cwd=self.folder,
            env=os.environ | dict(env),
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **options,
        )

    def __call__(self, *args, expect=0, **options):
        process = self.start(*args, **options)
        try:
            out, err = process.communicate(timeout=900)
        finally:
            process.kill()
        assert expect is None or process.returncode == expect, err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@dataclass
class Bucket:
    url: str
    env: dict
    client: object

    def upload(self, folder, prefix):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                key = f"{prefix}/{file.relative_to(folder)}"
                self.client.put_object(Bucket=self.url[5:], Key=key, Body=file.read_bytes())
        return f"{self.url}/{prefix}"


@pytest.fixture(scope="session")
def s3_env():
    """The variables that point at moto's S3 server, which runs on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as attempt:
                    if attempt.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "testing",
                "AWS_SECRET_ACCESS_KEY": "testing",
                "AWS_DEFAULT_REGION": "us-east-1",
            }
        finally:
            server.kill()


@pytest.fixture
def s3(s3_env, monkeypatch, tmp_path):
    """A fresh bucket, with this process and its children pointed at it."""
    import boto3
    from huggingface_hub.constants import HF_HOME

    env = s3_env | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": HF_HOME}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    client, name = boto3.Session().client("s3"), f"bucket-{uuid.uuid4().hex[:12]}"
    client.create_bucket(Bucket=name)
    return Bucket(f"s3://{name}", env, client)
