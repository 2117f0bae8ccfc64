"""Getting a first node with a GPU, or with a CPU, from the cluster's autoscaler.

An autoscaler does not publish what it could add. So a task that needs the resource is queued,
and the autoscaler either starts a node for it or reports the request as infeasible.
"""

import logging
import time
from typing import Literal

import ray

from cxrflow.engine.cluster.ray_private import autoscaler_status, has_autoscaler
from cxrflow.errors import CxrflowError

WAIT_MINUTES = 20
"""Enough for a cloud to start a machine and pull a CUDA image."""

_log = logging.getLogger(__name__)


def request_node(resource: Literal["CPU", "GPU"]) -> bool:
    """Whether a live node has the resource, once the autoscaler has had its chance."""
    if _is_available(resource):
        return True
    before = autoscaler_status().cluster_resource_state
    if not has_autoscaler(before):
        return False
    _log.warning("Asking the cluster's autoscaler for a node with a %s.", resource)
    needs = ray.remote(num_cpus=int(resource == "CPU"), num_gpus=int(resource == "GPU"))
    demand = needs(lambda: None).remote()
    deadline = time.monotonic() + WAIT_MINUTES * 60
    try:
        while not _is_available(resource):
            if _is_infeasible(resource, since=before.cluster_resource_state_version):
                return _is_available(resource)
            if time.monotonic() > deadline:
                raise CxrflowError(
                    f"The autoscaler added no node with a {resource} in {WAIT_MINUTES} minutes. "
                    "See why with `ray status`, then repeat the command."
                )
            time.sleep(0.5)
        return True
    finally:
        ray.cancel(demand)


def _is_infeasible(resource: str, since: int) -> bool:
    """A report from before we asked is the answer to someone else, under earlier limits."""
    report = autoscaler_status().autoscaling_state
    return report.last_seen_cluster_resource_state_version > since and any(
        dict(request.resources_bundle) == {resource: 1}
        for request in report.infeasible_resource_requests
    )


def _is_available(resource: str) -> bool:
    return any(node["Alive"] and node["Resources"].get(resource, 0) >= 1 for node in ray.nodes())
