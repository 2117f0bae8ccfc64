"""Which Ray to use: the program's own, the one at RAY_ADDRESS, or an embedded one."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from cxrflow.engine.cluster.placement import Node
from cxrflow.errors import CxrflowError

_CONNECT_TIMEOUT_S = 10
_FAILURE_DETECTION_S = 120

# A process has one Ray connection, so jobs share it and the last to finish ends it.
_lock = threading.Lock()
_users: set[object] = set()
_opened = ExitStack()


def ray_is_initialised() -> bool:
    """Whether this process is connected to Ray. Never imports it."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def connected() -> Iterator[None]:
    """Hold a connection to Ray. One that was made elsewhere is left as it is."""
    user = object()
    with _lock:
        if not ray_is_initialised():
            address = os.environ.get("RAY_ADDRESS") or "local"
            if address == "local":
                from cxrflow.engine.cluster import embedded

                embedded.start()
                _opened.callback(embedded.stop)
            else:
                _opened.enter_context(_attached(address))
        _users.add(user)
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                _opened.close()


def nodes() -> list[Node]:
    """The live nodes of the connected cluster."""
    import ray

    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(cpus=int(offer.get("CPU", 0)), gpus=int(offer.get("GPU", 0))) for offer in offers]


def dead_nodes() -> set[str]:
    """The ids of the nodes that the cluster knows to be dead."""
    import ray

    return {node["NodeID"] for node in ray.nodes() if not node["Alive"]}


def await_node_failures() -> None:
    """Wait until the cluster has marked each unreachable node as dead."""
    import ray

    unreachable = {
        node["NodeID"]
        for node in ray.nodes()
        if node["Alive"] and not _is_reachable(node["NodeManagerAddress"], node["NodeManagerPort"])
    }
    deadline = time.monotonic() + _FAILURE_DETECTION_S
    while unreachable - dead_nodes() and time.monotonic() < deadline:
        time.sleep(0.5)


def _is_reachable(host: str | None, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except OSError:
        return False
    return True


@contextmanager
def _attached(address: str) -> Iterator[None]:
    fix = "Set it to the head node's HOST:PORT (usually port 6379), or unset it to work locally."
    if "://" in address:
        raise CxrflowError(f"RAY_ADDRESS is a URL, {address}, where a job cannot attach. {fix}")
    import ray
    from ray.exceptions import AuthenticationError

    from cxrflow.engine.cluster.ray_private import forbid_implicit_start, silenced

    forbid_implicit_start()
    with silenced():
        try:
            if address != "auto":
                # Ray itself would keep trying a dead address for many minutes.
                head = urlsplit(f"//{address}")
                if not _is_reachable(head.hostname, head.port or 0):
                    raise ConnectionError(address)
            ray.init(address, log_to_driver=False)
        except AuthenticationError as error:
            raise CxrflowError(
                f"The Ray cluster at {address} needs its token. "
                "Put it in RAY_AUTH_TOKEN, or name its file in RAY_AUTH_TOKEN_PATH."
            ) from error
        except (OSError, ValueError) as error:
            raise CxrflowError(f"No Ray cluster answers at RAY_ADDRESS={address}. {fix}") from error
        try:
            yield
        finally:
            ray.shutdown()
