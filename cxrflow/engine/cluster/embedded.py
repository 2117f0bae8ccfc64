"""A private, one-machine Ray that listens on loopback, contacts nobody and leaves nothing behind.

Ray has no public switch for several of these things, hence the private names below and the
narrow version range in pyproject.toml.
"""

import atexit
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from typing import Any

from cxrflow.engine.cluster import sweeper
from cxrflow.engine.cluster.overrides import (
    do_nothing,
    environment,
    forbid_implicit_start,
    replaced,
    silenced,
)
from cxrflow.errors import CxrflowError
from cxrflow.hardware import usable_cores

# A socket's path holds 103 bytes on macOS, of which Ray's names and our folder's take up to 81.
_LONGEST_TEMP_ROOT = 22
# Only results on their way to the driver live here, and pages are taken as they are first used.
_OBJECT_STORE_BYTES_PER_CPU = 128 << 20
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "task_oom_retries": 2,
    "worker_niceness": 0,
}

_running = ExitStack()


def start(gpus: int | None = None, cpus: int | None = None) -> None:
    """Start Ray and connect to it. By default it offers the GPUs it finds and the usable cores."""
    import ray
    from ray._private import ray_constants, utils
    from ray._private.node import Node
    from ray.job_config import JobConfig

    if ray.is_initialized():
        raise CxrflowError("This process is already connected to Ray. Shut that down first.")
    cpus = usable_cores() if cpus is None else cpus
    forbid_implicit_start()
    with ExitStack() as undo:
        folder = _scratch_folder()
        sweeping = _start_sweeper(folder)
        undo.callback(sweeping.communicate, b"\n")
        undo.callback(_read_settings_again)
        undo.enter_context(environment(_private_environment()))
        undo.enter_context(silenced())
        _read_settings_again()
        # These two were read from the environment when Ray was imported. Under `uv run`, the
        # second has Ray copy the working directory, images and store included, for its workers.
        undo.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        undo.enter_context(replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # The API server probes cloud metadata addresses even with the dashboard and usage
        # reports off. The autoscaler and the log forwarder would only cost time.
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            undo.enter_context(replaced(Node, service, do_nothing))
        # Told that its libraries are missing, the node's agent opens no HTTP or metrics port.
        undo.enter_context(replaced(utils, "get_dashboard_dependency_error", ImportError))

        def initialise() -> None:
            ray.init(
                "local",  # Without it, Ray joins any cluster it finds on this machine.
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # Describing a TPU means asking a metadata server.
                object_store_memory=max(cpus, 4) * _OBJECT_STORE_BYTES_PER_CPU,
                include_dashboard=False,
                log_to_driver=False,
                # Workers import what this program can, wherever it found it. Ray puts each entry
                # in front of the last, so reversing them keeps their order.
                job_config=JobConfig(_py_driver_sys_path=sys.path[::-1]),
                _temp_dir=folder,
                _system_config=dict(_SYSTEM_CONFIG),
            )

        parent_may_end = threading.Event()
        undo.callback(parent_may_end.set)
        undo.callback(_shut_down)
        with warnings.catch_warnings():
            # Ray forks only to exec its servers, which Lance has no cause to warn of.
            warnings.filterwarnings("ignore", "lance is not fork-safe")
            _call_on_lasting_thread(initialise, parent_may_end)
        # After `kill -9` the servers die with us, but their agents would linger for a minute.
        assert sweeping.stdin is not None
        sweeping.stdin.writelines(b"%d\n" % pid for pid in _children_of_servers())
        atexit.register(stop)
        undo.callback(atexit.unregister, stop)
        _running.push(undo.pop_all())


def stop() -> None:
    """End the Ray that `start` began, if any, and wait until its processes and files are gone."""
    _running.close()


def _private_environment() -> dict[str, str | None]:
    """Inherited settings of Ray are meant for some other cluster, and many would open this one or
    point it elsewhere. Only the memory monitor's are kept, which describe this machine."""
    inherited = [n for n in os.environ if n.startswith("RAY_") and not n.startswith("RAY_memory_")]
    return dict.fromkeys(inherited) | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, 0 means loopback only.
        "RAY_USAGE_STATS_ENABLED": "0",
        # A token of its own shuts out the machine's other users and writes nothing to ~/.ray.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # Use the disk when /dev/shm is too small.
    }


def _read_settings_again() -> None:
    """Ray's core keeps the settings and the token that it first found in the environment."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _scratch_folder() -> str:
    root = tempfile.gettempdir()
    fits = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
    return tempfile.mkdtemp(prefix="cxr-", dir=root if fits else "/tmp")


def _start_sweeper(folder: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", sweeper.__file__, folder],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _call_on_lasting_thread(function: Callable[[], None], may_end: threading.Event) -> None:
    """Linux kills Ray's servers when the *thread* that spawned them ends, which a caller's may."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            function()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        may_end.wait()

    threading.Thread(target=run, name="cxrflow-ray", daemon=True).start()
    try:
        outcome.result()
    finally:
        wait([outcome])  # After Ctrl-C too: a half-started Ray cannot be shut down.


def _children_of_servers() -> list[int]:
    from ray._private import worker

    import psutil  # isort: skip  (Ray bundles it, and puts it on the path when imported.)

    node: Any = worker._global_node
    servers = [psutil.Process(server.pid) for _, server in node.live_processes()]
    return [child.pid for server in servers for child in server.children()]


def _shut_down() -> None:
    """Disconnect, then kill the servers and workers: they hold nothing worth a graceful exit."""
    import ray
    from ray._private import worker

    import psutil  # isort: skip

    node = worker._global_node
    if node is None:
        return
    kill_servers = node.kill_all_processes

    def kill_everything(**options: object) -> None:
        workers = []
        for _, server in node.live_processes():
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(server.pid)
                parent.suspend()  # Or it could start a worker after the list is made.
                workers += parent.children(recursive=True)
        for process in workers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        kill_servers(check_alive=False, wait=True)
        for process in workers:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    with replaced(node, "kill_all_processes", kill_everything):
        ray.shutdown()
