"""The record of jobs: what was asked, when, and how it ended."""

import json
import os
import socket
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import psutil
import pyarrow as pa

from cxrflow.store.directory import Store
from cxrflow.store.schemas import RUNS


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def start_run(store: Store, command: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    run = {
        "run_id": uuid.uuid4().hex,
        "command": command,
        "arguments": json.dumps(arguments, default=str),
        "status": "running",
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": now(),
    }
    store[RUNS].insert([run])
    return run


def end_run(store: Store, run: Mapping[str, Any], **outcome: str | None) -> None:
    store[RUNS].upsert([{**run, **outcome, "ended": now()}])
    store[RUNS].tidy()


def read_runs(store: Store) -> pa.Table:
    """All runs, oldest first. One whose process on this host is gone reads as ``killed``."""
    runs = store[RUNS].read().sort_by("started")
    facts = runs.select(["status", "host", "pid", "started"]).to_pylist()
    status = ["killed" if _was_killed(**run) else run["status"] for run in facts]
    return runs.set_column(runs.column_names.index("status"), "status", pa.array(status, "string"))


def _was_killed(status: str, host: str, pid: int, started: datetime) -> bool:
    if status != "running" or host != socket.gethostname():
        return False
    try:
        # A younger process has only inherited the number.
        return psutil.Process(pid).create_time() > started.replace(tzinfo=UTC).timestamp() + 2
    except psutil.NoSuchProcess:
        return True
