"""Which jobs are alive. Each keeps a small file fresh for as long as it runs."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import psutil

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.store.directory import Store

_RENEW_SECONDS, _EXPIRE_SECONDS = 20, 180


@dataclass(frozen=True)
class Lease:
    run_id: str
    command: str
    exclusive: bool
    host: str
    pid: int
    process_started: float


@contextlib.contextmanager
def holding(store: Store, run_id: str, command: str, exclusive: bool) -> Iterator[None]:
    """Be counted as alive. An exclusive job, which deletes files, runs beside no other.

    Each job announces itself before it looks, so of two that start at once, one sees the other.
    """
    me = Lease(run_id, command, exclusive, socket.gethostname(), os.getpid(), _started(os.getpid()))
    location, content = f"{store.root}/leases/{run_id}", json.dumps(asdict(me)).encode()
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError, CxrflowError):
                locations.write_bytes(location, content)

    locations.write_bytes(location, content)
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
        if file.location.endswith(".draft"):
            continue
        with contextlib.suppress(FileNotFoundError):
            lease = Lease(**json.loads(locations.read_bytes(file.location)))
            if _alive(lease, file.modified):
                live.append(lease)
            elif sweep:
                locations.remove(file.location)
    return live


def _alive(lease: Lease, renewed: float) -> bool:
    fresh = time.time() - renewed < _EXPIRE_SECONDS
    if lease.host != socket.gethostname():
        return fresh
    # A suspended job renews nothing, but its start time tells it from a later process.
    started = _started(lease.pid)
    return started > 0 and (fresh or abs(started - lease.process_started) < 5)


def _started(pid: int) -> float:
    """When a process began, or 0 if it is not running."""
    try:
        process = psutil.Process(pid)
        return 0.0 if process.status() == psutil.STATUS_ZOMBIE else float(process.create_time())
    except psutil.NoSuchProcess:
        return 0.0
