"""A cluster on this machine that takes jobs: on loopback, behind a token, contacting nobody."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from cxrflow.engine.cluster.environment import PRIVATE_CLUSTER, environment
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
        ) as started,
    ):
        from cxrflow.engine.cluster.ray_private import servers

        yield Head(started.gcs_address, f"http://{started.webui_url}", servers(started))


@contextmanager
def node(**settings: Any) -> Iterator[Any]:
    """Run a node with these ``RayParams``: a worker if they have a ``gcs_address``, else a head.

    It needs a process of its own: Ray reads its settings as it is imported, and at the end every
    descendant is killed.
    """
    if "ray" in sys.modules:
        raise CxrflowError("Ray is already imported. Start the node in a process of its own.")
    variables = {
        **PRIVATE_CLUSTER,
        "RAY_AUTH_SKIP_METRICS": None,
        "RAY_ENABLE_K8S_TOKEN_AUTH": None,  # It would let in other tokens than Ray's own.
        "DASHBOARD_METRIC_PORT": "-1",  # It would answer without the token; this cannot be bound.
        "RAY_ADDRESS": None,
        "RAY_REDIS_ADDRESS": None,
        # For `ray job submit -- cxrflow ...`, when the environment was never activated.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    with environment(variables), ExitStack() as undo:
        from cxrflow.engine.cluster.ray_private import start_node

        undo.callback(_kill_descendants)
        try:
            started = start_node(settings)
        except Exception as error:
            raise CxrflowError(f"Ray did not start: {error}") from error
        yield started


def _kill_descendants() -> None:
    for server in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            server.suspend()  # Or it could start a worker after the list is made.
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)
