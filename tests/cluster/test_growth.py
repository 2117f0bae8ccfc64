"""Work follows the nodes that come and go."""

import json
import socket

import pytest

pytestmark = pytest.mark.slow

JOB = """
    import json, os, sys, time
    from pathlib import Path

    import pyarrow as pa
    import ray

    from cxrflow.engine.choice import Engines
    from cxrflow.errors import CxrflowError

    def nodes_that_worked(device, folder, wanted):
        def stage(batch):
            Path(folder, ray.get_runtime_context().get_node_id()).touch()
            while len(os.listdir(folder)) < wanted:
                time.sleep(0.05)
            return {"out": batch}

        os.makedirs(folder, exist_ok=True)
        batches = [pa.table({"n": [n]}) for n in range(24)]
        with Engines("auto", device) as engines:
            done = list(engines.pick(False).map(lambda slot: stage, batches, wants_gpu=True))
        assert sorted(rows["out"]["n"][0].as_py() for rows in done) == list(range(24))
        return len(os.listdir(folder))

    def outcome(device, task):
        try:
            with Engines("auto", device) as engines:
                return [event for _, event in engines.pick(False).fan_out([task])]
        except CxrflowError as error:
            return str(error)

    def has_gpu(slot):
        yield slot.gpu
"""

# Ray's own AutoscalingCluster stops every Ray on the machine, so the head is started here.
AUTOSCALING_HEAD = """
    import sys, tempfile
    from cxrflow.engine.cluster.one_host import node

    scratch = tempfile.TemporaryDirectory(prefix="cxr-", dir="/tmp", ignore_cleanup_errors=True)
    with scratch as folder, node(
        num_cpus=0, num_gpus=0, temp_dir=folder, autoscaling_config=sys.argv[1],
        gcs_server_port=int(sys.argv[2]), include_dashboard=False, object_store_memory=200 << 20,
        _system_config={"enable_metrics_collection": False, "enable_autoscaler_v2": True},
    ):
        print("up", flush=True)
        sys.stdin.read()
"""
# Named as an external provider, because the wheel lacks the defaults of type "fake_multinode".
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
EMPTY_SETTINGS = (
    "cluster_synced_files",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
)
HEAD_ID = "f" * 51 + "00000"


def test_a_pool_grows_onto_a_node_that_joins_in_mid_job(cluster, python, until, tmp_path):
    cluster.resize(1)
    source = JOB + '\n    print(nodes_that_worked("cpu", sys.argv[1], 2))'
    job = python(source, tmp_path, RAY_ADDRESS=cluster.address)
    until(lambda: list(tmp_path.iterdir()))
    cluster.add()
    assert job.communicate(timeout=300)[0] == "2\n"


def test_batches_held_by_a_node_that_gives_notice_go_to_the_other(cluster, python, until, tmp_path):
    leaving = cluster.resize(2)[-1]
    source = JOB + '\n    print(nodes_that_worked("cpu", sys.argv[1], 3))'
    job = python(source, tmp_path, RAY_ADDRESS=cluster.address)
    until(lambda: len(list(tmp_path.iterdir())) == 2)
    cluster.remove(leaving)
    (tmp_path / "go on").touch()
    assert job.communicate(timeout=300)[0] == "3\n"


def test_what_a_fixed_cluster_lacks_or_loses_is_an_error(cluster, python):
    [worker] = cluster.resize(1)
    source = """
    from cxrflow.engine.cluster import tasks

    def endless(slot):
        yield "started"
        time.sleep(3600)

    print(outcome("cuda", has_gpu))
    tasks._QUIET_S = 0.5
    try:
        with Engines("auto", "auto") as engines:
            for _, event in engines.pick(False).fan_out([endless]):
                print(event, flush=True)
    except CxrflowError as error:
        print(error)
    print(outcome("auto", has_gpu))
    """
    job = python(JOB + source, RAY_ADDRESS=cluster.address)
    assert "has no GPU" in job.stdout.readline()
    assert job.stdout.readline() == "started\n"
    cluster.remove(worker)
    lost, empty = job.communicate(timeout=300)[0].splitlines()
    assert "lost every node" in lost
    assert "offers no CPU" in empty


def test_an_autoscaler_is_asked_for_the_first_node_and_its_no_is_heard(python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, config = f"127.0.0.1:{port}", tmp_path / "autoscaling.yaml"

    def allow(gpu_nodes):
        def group(most, **resources):
            resources |= {"object_store_memory": 200 << 20}
            return {"resources": resources, "node_config": {}, "max_workers": most}

        groups = {"ray.head.default": group(0, CPU=0), "cpu": group(1, CPU=1)}
        provider = {"type": "external", "module": FAKE_PROVIDER, "gcs_address": address}
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        settings = {
            "cluster_name": "fake",
            "max_workers": 2,
            "provider": provider,
            "head_node_type": "ray.head.default",
            "available_node_types": groups | {"gpu": group(gpu_nodes, CPU=1, GPU=1)},
            "file_mounts": {},
        } | {key: [] for key in EMPTY_SETTINGS}
        (tmp_path / "draft").write_text(json.dumps(settings))
        (tmp_path / "draft").replace(config)

    allow(gpu_nodes=0)
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    head = python(
        AUTOSCALING_HEAD, config, port, RAY_NODE_TYPE_NAME="ray.head.default", **variables
    )
    assert head.stdout.readline() == "up\n"
    source = """
    from cxrflow.engine.cluster import growth

    growth.WAIT_MINUTES = 1
    print(outcome("cuda", has_gpu), flush=True)
    print(outcome("auto", has_gpu), flush=True)
    input()
    print(outcome("auto", has_gpu))
    """
    job = python(JOB + source, RAY_ADDRESS=address)
    assert "has no GPU" in job.stdout.readline()
    assert job.stdout.readline() == "[False]\n"
    allow(gpu_nodes=1)
    assert job.communicate("\n", timeout=300)[0] == "[True]\n"
