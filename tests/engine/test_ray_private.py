import inspect

import pytest
import ray
import ray.data
from ray.job_submission import JobSubmissionClient

from cxrflow.engine.cluster import ray_private


def test_the_names_that_are_patched_exist_and_are_put_back():
    before = ray_private.worker.connect, ray_private.Node.start_api_server
    with ray_private.silenced(), ray_private.loopback_only():
        assert ray_private.worker.connect is not before[0]
        assert ray_private.Node.start_api_server is not before[1]
    assert (ray_private.worker.connect, ray_private.Node.start_api_server) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_names_that_are_set_or_overridden_exist():
    """Setting or overriding a name that Ray has dropped would raise nothing."""
    from ray.data._internal.execution.streaming_executor import StreamingExecutor

    assert hasattr(ray_private.auto_init_hook, "enable_auto_connect")
    assert hasattr(ray.data.DataContext(), "_max_num_blocks_in_streaming_gen_buffer")
    assert hasattr(JobSubmissionClient, "_do_request")
    assert "self._options" in inspect.getsource(StreamingExecutor)


def test_the_names_that_are_called_exist():
    assert hasattr(ray.data.Dataset, "_execute_to_iterator")
    assert hasattr(ray_private.worker, "_global_node")
    assert hasattr(ray_private.services, "start_ray_process")
    assert hasattr(ray_private.utils, "write_ray_address")
    assert all(hasattr(ray_private.Node, name) for name in ("live_processes", "kill_all_processes"))
    source = inspect.getsource(ray.init)
    assert all(name in source for name in ray_private.embedded_options("folder"))
