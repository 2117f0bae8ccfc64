"""Leases: each running job has a file, and renews its modification time as a heartbeat.

The file is empty, and its name holds the fields, so that a job can start on a full disk.
"""

import contextlib
import functools
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.hashing import fingerprint
from cxrflow.store.directory import Store

_RENEW_SECONDS, _EXPIRE_SECONDS = 20, 180
_NAME = re.compile(r"(\w+)=(\w+)=(True|False)=([\w.-]*)=(\w+)=(\d+)=(\d+)")


@dataclass(frozen=True)
class Lease:
    run_id: str
    command: str
    exclusive: bool
    host: str
    namespace: str
    """Identifies the boot and the PID namespace of ``pid``."""
    pid: int
    process_started: int

    @property
    def file_name(self) -> str:
        return "=".join(map(str, astuple(self)))


@contextlib.contextmanager
def holding(store: Store, run_id: str, command: str, exclusive: bool) -> Iterator[None]:
    """Hold a lease. An exclusive job, which deletes files, runs beside no other.

    Each job writes its lease before it lists the others, so of two that race, one sees the other.
    """
    host, pid = re.sub(r"[^\w.-]", "_", socket.gethostname()), os.getpid()
    me = Lease(run_id, command, exclusive, host, _namespace(), pid, _started(pid))
    location, ended = f"{store.root}/leases/{me.file_name}", threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError, CxrflowError):
                locations.touch(location)

    locations.touch(location)
    renewal = threading.Thread(target=renew, name="cxrflow-lease", daemon=True)
    renewal.start()
    try:
        for other in live_leases(store, sweep=True):
            if other != me and (exclusive or other.exclusive):
                raise CxrflowError(
                    f"`{command}` cannot run beside `{other.command}`, which is running on "
                    f"{other.host} as process {other.pid}. Repeat it when that has ended."
                )
        yield
    finally:
        ended.set()
        renewal.join()
        with contextlib.suppress(OSError, CxrflowError):
            locations.remove(location)


def live_leases(store: Store, sweep: bool = False) -> list[Lease]:
    live = []
    for file in locations.files_under(f"{store.root}/leases"):
        if found := _NAME.fullmatch(file.location.rpartition("/")[2]):
            run_id, command, exclusive, host, namespace, pid, started = found.groups()
            lease = Lease(
                run_id, command, exclusive == "True", host, namespace, int(pid), int(started)
            )
            if _alive(lease, file.modified):
                live.append(lease)
            elif sweep:
                locations.remove(file.location)
    return live


def _alive(lease: Lease, renewed: float) -> bool:
    fresh = time.time() - renewed < _EXPIRE_SECONDS
    if lease.namespace != _namespace():
        return fresh
    # A suspended job renews nothing, but its start time tells it from a later process.
    started = _started(lease.pid)
    return started > 0 and (fresh or abs(started - lease.process_started) < 5)


@functools.cache
def _namespace() -> str:
    """Containers can share a host name and still not see each other's processes."""
    boot, processes = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if not boot.exists() or not processes.exists():
        return fingerprint(socket.gethostname())
    return fingerprint(boot.read_text(), processes.stat().st_ino)


def _started(pid: int) -> int:
    """When a process began, or 0 if it is not running."""
    try:
        process = psutil.Process(pid)
        return 0 if process.status() == psutil.STATUS_ZOMBIE else int(process.create_time())
    except psutil.NoSuchProcess:
        return 0
