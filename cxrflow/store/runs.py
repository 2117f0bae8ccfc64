"""The record of jobs: what was asked, when, and how it ended."""

import contextlib
import json
import socket
import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.store.directory import Store
from cxrflow.store.leases import holding, live_leases
from cxrflow.store.schemas import RUNS
from cxrflow.store.tables.versions import DamagedTable


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@contextlib.contextmanager
def recorded(
    store: Store, command: str, arguments: Mapping[str, Any], exclusive: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield the run's row, which is stored again, with any changes, when the block ends.

    An exclusive run frees space or repairs, so it goes on even if it cannot be recorded.
    """
    run: dict[str, Any] = {
        "run_id": uuid.uuid4().hex,
        "command": command,
        "arguments": json.dumps(arguments, default=str),
        "status": "running",
        "host": socket.gethostname(),
        "started": now(),
    }
    tolerated = (OSError, DamagedTable) if exclusive else ()
    with holding(store, run["run_id"], command, exclusive):
        with contextlib.suppress(*tolerated):
            store.upgrade()
            store[RUNS].insert([run])
        try:
            yield run
        except BaseException as failure:
            status = "failed" if isinstance(failure, Exception) else "interrupted"
            # The store itself may be what failed, and then the first error is the one to show.
            with contextlib.suppress(OSError, ValueError, CxrflowError):
                ending = {"status": status, "error": run.get("error", str(failure)), "ended": now()}
                store[RUNS].upsert([run | ending])
            raise
        with contextlib.suppress(*tolerated):
            store[RUNS].upsert([run | {"status": "done", "ended": now()}])
            store[RUNS].tidy()


def run_arguments(store: Store, run_id: str) -> dict[str, Any]:
    run = store[RUNS].row(run_id=run_id) or {}
    return dict(json.loads(run.get("arguments") or "{}"))


def read_runs(store: Store) -> pa.Table:
    """All runs, oldest first. One that never ended and holds no lease reads as ``killed``."""
    alive = {lease.run_id for lease in live_leases(store)}
    runs = store[RUNS].read().sort_by("started")
    alive |= {lease.run_id for lease in live_leases(store)}
    status = [
        "killed" if run["status"] == "running" and run["run_id"] not in alive else run["status"]
        for run in runs.select(["run_id", "status"]).to_pylist()
    ]
    return runs.set_column(runs.column_names.index("status"), "status", pa.array(status, "string"))
