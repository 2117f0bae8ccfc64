"""One real cluster serves these tests: the one-host head, with no CPU, and changing workers.

Each node is a process with a home of its own, and Ray is never started in pytest's.
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

ROOT = Path(__file__).parents[2]
WORKER = """
    import os, sys
    from cxrflow.engine.cluster.one_host import node

    with node(
        gcs_address=sys.argv[1], num_cpus=1, num_gpus=0, object_store_memory=200 << 20,
        # In a shared folder, this node would unpack a job's code over the head's copy in use.
        runtime_env_dir_name=f"packages-{os.getpid()}",
    ):
        print("up", flush=True)
        sys.stdin.read()
"""


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.1)
    return found


def start_python(*args, env):
    pipe = subprocess.PIPE
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)


@dataclass
class Worker:
    process: subprocess.Popen
    home: Path

    def busy_actor(self):
        """The actor that holds a batch, which shows in its having started a decoder."""
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "cxrflow.imaging.isolated" in " ".join(child.cmdline()):
                    return child.parent()
        return None

    def take_cached_weights(self):
        files = list((self.home / ".cache" / "cxrflow").glob("*"))
        for file in files:
            file.unlink()
        return files


class Cluster:
    def __init__(self, homes, s3_env):
        self._homes = homes
        self.token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
        self._env = kept | s3_env | self.token | {"PYTHONPATH": str(ROOT)}
        self.workers = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        script = ROOT / "deploy" / "one_host.py"
        options = ["--port", port, "--cpus", 0, "--gpus", 0]
        self.head = start_python(script, *options, env=self.env(HF_HOME=HF_HOME))
        self.url = re.search(r"http://\S+", self.head.stdout.readline())[0]
        self.address = re.search(r"RAY_ADDRESS=(\S+)", self.head.stdout.readline())[1]
        servers = " ".join(" ".join(p.cmdline()) for p in psutil.Process(self.head.pid).children())
        self.folder = re.search(r"--temp.dir=(\S+)", servers)[1]

    def env(self, **variables):
        """The variables of one more machine, which has no model hub."""
        home = self._homes.mktemp("home")
        offline = {"HOME": str(home), "HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
        offline |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        if "HF_HOME" in variables:  # The head fetches weights, and must choose loopback by itself.
            offline = {"HOME": str(home)}
        return self._env | offline | variables

    def add(self, **variables):
        env = self.env(**variables)
        process = start_python("-c", textwrap.dedent(WORKER), self.address, env=env)
        self.workers.append(Worker(process, Path(env["HOME"])))
        assert process.stdout.readline() == "up\n"
        return self.workers[-1]

    def remove(self, worker, *, notice=True):
        """Without notice, the head finds out only when the node stops answering."""
        self.workers.remove(worker)
        children = psutil.Process(worker.process.pid).children()
        for raylet in [child for child in children if notice and child.name() == "raylet"]:
            raylet.terminate()
            wait_for(lambda raylet=raylet: raylet.status() == psutil.STATUS_ZOMBIE)
        worker.process.communicate()

    def resize(self, count):
        while len(self.workers) > count:
            self.remove(self.workers[-1])
        while len(self.workers) < count:
            self.add()
        return list(self.workers)

    def close(self):
        while self.workers:
            self.remove(self.workers[-1], notice=False)
        processes = psutil.Process(self.head.pid).children(recursive=True)
        self.head.send_signal(signal.SIGINT)
        self.head.communicate()
        assert self.head.returncode == 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                assert process.status() == psutil.STATUS_ZOMBIE, "Ctrl-C left a process behind"


@pytest.fixture(scope="session")
def until():
    return wait_for


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, s3_env):
    started = Cluster(tmp_path_factory, s3_env)
    yield started
    started.close()


@pytest.fixture
def submit(cluster, monkeypatch):
    """The start of a command line that submits to the cluster, whose token is then at hand."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token["RAY_AUTH_TOKEN"])
    return ["submit", "--address", cluster.url]


@pytest.fixture
def python(cluster):
    """Starts source on one more machine."""
    started = []

    def start(source, *args, **variables):
        env = cluster.env(**variables)
        started.append(start_python("-c", textwrap.dedent(source), *args, env=env))
        return started[-1]

    yield start
    for process in reversed(started):
        with process:
            process.send_signal(signal.SIGINT)
