"""A cluster on this machine that takes jobs: on loopback, behind a token, contacting nobody."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cxrflow.engine.cluster.overrides import environment, replaced
from cxrflow.errors import CxrflowError


@dataclass(frozen=True)
class Head:
    address: str
    """For RAY_ADDRESS."""
    jobs_url: str
    """For ``cxrflow submit --address``."""
    processes: list[psutil.Process]

    def alive(self) -> bool:
        return all(process.status() != psutil.STATUS_ZOMBIE for process in self.processes)


@contextmanager
def head(port: int, cpus: int | None, gpus: int | None) -> Iterator[Head]:
    """Run a head node with its Jobs server on ``port``. Its token is Ray's usual one."""
    with (
        # The system's own temporary folder can be too deep for the path of a socket.
        tempfile.TemporaryDirectory(prefix="cxr-", dir="/tmp", ignore_cleanup_errors=True) as temp,
        node(
            num_cpus=cpus,
            num_gpus=gpus,
            temp_dir=temp,
            no_monitor=True,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=port,
            _system_config={"enable_metrics_collection": False},
        ) as started,
    ):
        from ray._private.utils import write_ray_address

        write_ray_address(started.gcs_address, temp)  # Jobs find their cluster by this.
        servers = [psutil.Process(server.pid) for _, server in started.live_processes()]
        yield Head(started.gcs_address, f"http://{started.webui_url}", servers)


@contextmanager
def node(**settings: Any) -> Iterator[Any]:
    """Run a node with these ``RayParams``: a worker if they have a ``gcs_address``, else a head.

    It needs a process of its own: Ray reads its settings as it is imported, and at the end every
    descendant is killed.
    """
    if "ray" in sys.modules:
        raise CxrflowError("Ray is already imported. Start the node in a process of its own.")
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_SKIP_METRICS": None,
        "RAY_ENABLE_K8S_TOKEN_AUTH": None,  # It would let in other tokens than Ray's own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every platform, 0 means loopback only.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
        "DASHBOARD_METRIC_PORT": "-1",  # It would answer without the token; this cannot be bound.
        "RAY_ADDRESS": None,
        "RAY_REDIS_ADDRESS": None,
        # For `ray job submit -- cxrflow ...`, when the environment was never activated.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    with environment(variables):
        try:
            yield _start(settings)
        finally:
            _kill_descendants()


def _start(settings: Mapping[str, Any]) -> Any:
    from ray._private import services
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    start_process = services.start_ray_process

    def start_jobs_only(command: list[str], kind: str, **options: Any) -> Any:
        # Another of this server's modules probes cloud metadata addresses and sends a usage
        # report, even with usage reports turned off.
        only = ["--modules-to-load=JobHead,NodeHead"] if kind == "dashboard" else []
        return start_process(command + only, kind, **options)

    try:
        ensure_token_if_auth_enabled()
        parameters = RayParams(
            node_ip_address="127.0.0.1",
            resources={"TPU": 0},  # Describing a TPU means asking a metadata server.
            include_log_monitor=False,  # type: ignore[arg-type]
            dashboard_agent_listen_port=0,
            min_worker_port=0,
            max_worker_port=0,
            **settings,
        )
        is_head = "gcs_address" not in settings
        with replaced(services, "start_ray_process", start_jobs_only):
            return Node(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=True)
    except Exception as error:
        raise CxrflowError(f"Ray did not start: {error}") from error


def _kill_descendants() -> None:
    for server in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            server.suspend()  # Or it could start a worker after the list is made.
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
