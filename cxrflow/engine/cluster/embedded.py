"""A one-machine Ray that listens on loopback, contacts nobody and leaves nothing behind."""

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

import psutil
import ray

from cxrflow.engine.cluster import ray_private, sweeper
from cxrflow.engine.cluster.environment import PRIVATE_CLUSTER, environment
from cxrflow.errors import CxrflowError
from cxrflow.hardware import usable_cores

# A socket's path holds 103 bytes on macOS, of which Ray's names and our folder's take up to 81.
_LONGEST_TEMP_ROOT = 22
# Only results on their way to the driver live here, and pages are taken as they are first used.
_OBJECT_STORE_BYTES_PER_CPU = 128 << 20

_running = ExitStack()


def start(gpus: int | None = None, cpus: int | None = None) -> None:
    """Start Ray and connect to it. By default it offers the GPUs it finds and the usable cores."""
    if ray.is_initialized():
        raise CxrflowError("This process is already connected to Ray. Shut that down first.")
    cpus = usable_cores() if cpus is None else cpus
    ray_private.forbid_implicit_start()
    with ExitStack() as undo:
        folder = _scratch_folder()
        sweeping = _start_sweeper(folder)
        undo.callback(sweeping.communicate, b"\n")
        undo.callback(ray_private.reload_settings)
        undo.enter_context(environment(_private_environment()))
        undo.enter_context(ray_private.silenced())
        ray_private.reload_settings()
        undo.enter_context(ray_private.loopback_only())

        def initialise() -> None:
            ray.init(
                "local",  # Without it, Ray joins any cluster it finds on this machine.
                num_cpus=cpus,
                num_gpus=gpus,
                resources={"TPU": 0},  # Describing a TPU means asking a metadata server.
                object_store_memory=max(cpus, 4) * _OBJECT_STORE_BYTES_PER_CPU,
                include_dashboard=False,
                log_to_driver=False,
                **ray_private.embedded_options(folder),
            )

        parent_may_end = threading.Event()
        undo.callback(parent_may_end.set)
        undo.callback(ray_private.shut_down, _kill_workers)
        with warnings.catch_warnings():
            # Ray forks only to exec its servers, which Lance has no cause to warn of.
            warnings.filterwarnings("ignore", "lance is not fork-safe")
            _call_on_long_lived_thread(initialise, parent_may_end)
        # After `kill -9` the servers die with us, but their agents would linger for a minute.
        assert sweeping.stdin is not None
        for server in ray_private.servers():
            sweeping.stdin.writelines(b"%d\n" % child.pid for child in server.children())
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
    # A token of its own shuts out the machine's other users and writes nothing to ~/.ray.
    return {**dict.fromkeys(inherited), **PRIVATE_CLUSTER, "RAY_AUTH_TOKEN": secrets.token_hex(32)}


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


def _call_on_long_lived_thread(function: Callable[[], None], may_end: threading.Event) -> None:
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


def _kill_workers() -> None:
    workers = []
    for server in ray_private.servers():
        with suppress(psutil.NoSuchProcess):
            server.suspend()  # Or it could start a worker after the list is made.
            workers += server.children(recursive=True)
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
