"""Every private name of Ray that cxrflow uses, each for something that has no public switch.

pyproject.toml therefore admits one minor release of Ray at a time. Importing this imports Ray.
"""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import auto_init_hook, log, ray_constants, services, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.job_config import JobConfig

from cxrflow.engine.cluster.environment import environment

SETUP_HOOK_VARIABLE = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
_NO_METRICS = {"enable_metrics_collection": False}
_EMBEDDED = {"task_events_report_interval_ms": 0, "task_oom_retries": 2, "worker_niceness": 0}


def _do_nothing(*args: object, **kwargs: object) -> None:
    """Stands in for a part of Ray that is switched off."""


@contextmanager
def silenced() -> Iterator[None]:
    """Keep Ray off stdout and stderr, for a connection that is made inside the block."""
    with (
        # This listener prints each worker's death to stdout, whatever the log settings.
        patch.object(worker, "listen_error_messages", _do_nothing),
        # Ray's loggers come and go with its imports and datasets, but share this handler class.
        patch.object(log.PlainRayHandler, "emit", _do_nothing),
        # Ray's C++ core writes its errors straight to stderr, routine ones included.
        environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}),
        # It announces that setting there too, as it connects.
        patch.object(worker, "connect", _stderr_discarded()(worker.connect)),
        # This handler answers a plain SIGTERM with a native stack trace.
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)


def forbid_implicit_start() -> None:
    """Make a Ray call without a connection fail, for the rest of the process.

    By default it starts a cluster that is open to the network. A straggling thread of Ray Data
    could do that just after our connection has ended, so this one change is never undone.
    """
    auto_init_hook.enable_auto_connect = False


def reload_settings() -> None:
    """Ray's core keeps the settings and the token that it first found in the environment."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Switch off the parts of an embedded Ray that would use the network, or only cost time."""
    with (
        # These two were read from the environment when Ray was imported. Under `uv run`, the
        # second has Ray copy the working directory, images and store included, for its workers.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # The API server probes cloud metadata addresses even with the dashboard and usage
        # reports off.
        patch.object(Node, "start_api_server", _do_nothing),
        patch.object(Node, "start_monitor", _do_nothing),
        patch.object(Node, "start_log_monitor", _do_nothing),
        # Told that its libraries are missing, the node's agent opens no HTTP or metrics port.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def embedded_options(folder: str) -> dict[str, Any]:
    """The private arguments of `ray.init`, for an embedded Ray with its files in `folder`."""
    return {
        # Workers import what this program can, wherever it found it. Ray puts each entry in
        # front of the last, so reversing them keeps their order.
        "job_config": JobConfig(_py_driver_sys_path=sys.path[::-1]),
        "_temp_dir": folder,
        "_system_config": _NO_METRICS | _EMBEDDED,
    }


def servers(node: Any = None) -> list[psutil.Process]:
    """The server processes of a node: by default, the one that `ray.init` started."""
    node = node or worker._global_node
    return [psutil.Process(server.pid) for _, server in node.live_processes()]


def shut_down(kill_workers: Callable[[], None]) -> None:
    """Disconnect from the embedded Ray and kill it: it holds nothing worth a graceful exit."""
    if (node := worker._global_node) is None:
        return
    kill_servers = node.kill_all_processes

    def kill_everything(**options: object) -> None:
        kill_workers()
        kill_servers(check_alive=False, wait=True)

    with patch.object(node, "kill_all_processes", kill_everything):
        ray.shutdown()


def start_node(settings: Mapping[str, Any]) -> Any:
    """Start a node with these `RayParams`: a worker if they have a `gcs_address`, else a head."""
    start_process, is_head = services.start_ray_process, "gcs_address" not in settings

    def start_jobs_only(command: list[str], kind: str, **options: Any) -> Any:
        # Another of this server's modules probes cloud metadata addresses and sends a usage
        # report, even with usage reports turned off.
        only = ["--modules-to-load=JobHead,NodeHead"] if kind == "dashboard" else []
        return start_process(command + only, kind, **options)

    ensure_token_if_auth_enabled()
    chosen: dict[str, Any] = {"_system_config": dict(_NO_METRICS)} if is_head else {}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        resources={"TPU": 0},  # Describing a TPU means asking a metadata server.
        include_log_monitor=False,  # type: ignore[arg-type]
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **chosen | dict(settings),
    )
    with patch.object(services, "start_ray_process", start_jobs_only):
        node = Node(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=True)
    if is_head:  # Jobs find their cluster by this file.
        utils.write_ray_address(node.gcs_address, parameters.temp_dir)
    return node


def jobs_client(address: str, timeout: Callable[[str], tuple[float, float]]) -> Any:
    """A Jobs client that limits the seconds to connect and to reply by `timeout(endpoint)`."""
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            return super()._do_request(method, endpoint, timeout=timeout(endpoint), **options)

    AuthenticationTokenLoader.instance().reset_cache()  # It may hold another cluster's token.
    # Ray lets either variable overrule the address that it is given.
    with environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
        return Client(address)


def autoscaler_status() -> Any:
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=60)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def has_autoscaler(resource_state: Any) -> bool:
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    # KubeRay and Ray's cloud launcher name each node's type; clusters made by hand do not.
    return (
        any(node.ray_node_type_name for node in resource_state.node_states) and is_autoscaler_v2()
    )


def buffer_blocks(context: Any, count: int) -> None:
    """Let a Ray Data task run this many blocks ahead of their collection."""
    context._max_num_blocks_in_streaming_gen_buffer = count


def blocks(dataset: Any, resource_limits: Callable[[], Any]) -> Generator[Any, None, None]:
    """Run a Ray Data dataset, under limits that may change as it goes, until this is closed.

    The public iterators read ahead, and cannot be told to cancel work in progress.
    """
    bundles, _, executor = dataset._execute_to_iterator(capture_executor=False)
    try:
        for bundle in bundles:
            executor._options.resource_limits = resource_limits()
            yield from ray.get(list(bundle.block_refs))
    finally:
        if executor is not None:
            executor.shutdown(force=True)
