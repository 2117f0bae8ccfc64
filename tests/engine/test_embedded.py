"""The embedded Ray, as whole programs meet it."""

import ipaddress
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import ray  # noqa: F401  (puts its bundled psutil on the path)

import psutil  # isort: skip

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="pins cores and lists sockets"),
]

BUSY_JOB = """
    import json, sys, time
    import ray
    from cxrflow.engine.choice import Engines

    def task(slot):
        yield
        time.sleep(600)

    try:
        with Engines("ray", "cpu") as engines:
            for _ in engines.pick(large=True).fan_out([task]):
                print(json.dumps(ray.nodes()), flush=True)
    except KeyboardInterrupt:
        sys.exit(130)
"""


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def footprint(job):
    """The processes and the folder of a job that has printed `ray.nodes()`."""
    line = job.stdout.readline()
    assert line, job.stderr.read()
    [node] = json.loads(line)
    folder = Path(node["RayletSocketName"]).parents[2]
    processes = psutil.Process(job.pid).children(recursive=True)
    assert folder.is_dir()
    assert {"raylet", "gcs_server"} <= {process.name() for process in alive(processes)}
    return processes, folder


def hosts(processes):
    """Every address that the processes listen on or are connected to."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for link in process.net_connections():
                found |= {end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end}
    return {ipaddress.ip_address(host) for host in found}


def test_two_jobs_get_a_private_ray_each_that_ends_with_ctrl_c_or_kill(program, until, tmp_path):
    interrupted = program(
        "\n    import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + BUSY_JOB
    )
    first, first_folder = footprint(interrupted)
    killed = program(BUSY_JOB)
    second, second_folder = footprint(killed)
    assert first_folder != second_folder
    assert {host.is_loopback for host in hosts([*first, psutil.Process(interrupted.pid)])} == {True}
    # The program that probes metadata addresses and sends usage reports.
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in alive(first))

    os.killpg(interrupted.pid, signal.SIGINT)
    assert interrupted.communicate() == ("", "")
    assert interrupted.returncode == 130
    assert not alive(first)
    assert not first_folder.exists()

    assert killed.poll() is None
    killed.kill()
    until(lambda: not alive(second) and not second_folder.exists())
    assert not list((tmp_path / "home").iterdir())


def test_one_core_works_in_silence_and_a_plain_exit_cleans_up(program, tmp_path):
    long_tmpdir = tmp_path / ("long" * 30)
    long_tmpdir.mkdir()
    source = """
        import json, os, pathlib, threading
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import pyarrow as pa, ray
        from cxrflow.engine.cluster.distributed import RayEngine
        from cxrflow.errors import CxrflowError

        def factory(slot):
            print("noise")
            return lambda batch: {"out": batch}

        def task(slot):
            if not os.path.exists("died"):
                pathlib.Path("died").touch()
                os._exit(1)
            yield slot.cores

        engine, events = RayEngine("auto"), []
        short_lived = threading.Thread(target=lambda: events.extend(engine.fan_out([task] * 2)))
        short_lived.start()
        short_lived.join()
        assert sorted(events) == [(0, 1), (1, 1)]
        assert len(list(engine.map(factory, [pa.table({"n": [1]})] * 5, wants_gpu=True))) == 5
        assert ray.cluster_resources()["CPU"] == 1

        other = RayEngine("cuda")
        try:
            list(other.fan_out([task]))
        except CxrflowError as error:
            refusal = str(error)
        other.close()
        half_read = engine.fan_out([task] * 2)
        next(half_read)
        print(json.dumps(ray.nodes()), flush=True)
        input()
        print(refusal)
    """
    job = program(source, TMPDIR=str(long_tmpdir), CUDA_VISIBLE_DEVICES="")
    processes, folder = footprint(job)
    output, errors = job.communicate("\n")
    assert (job.returncode, errors) == (0, "")
    [refusal] = output.splitlines()
    assert "has no GPU" in refusal
    assert not alive(processes)
    assert not folder.exists()


def test_a_gpu_actor_runs_a_batch_per_core_and_stop_restores_the_process(program):
    job = program("""
        import contextlib, os, threading
        import pyarrow as pa, ray
        from cxrflow.engine.cluster import embedded
        from cxrflow.engine.cluster.distributed import RayEngine

        def factory(slot):
            together = threading.Barrier(3, timeout=60)

            def stage(batch):
                together.wait()
                return {str(slot): batch}

            return stage

        before = dict(os.environ)
        embedded.start(gpus=1, cpus=3)
        engine = RayEngine("cuda")
        results = engine.map(factory, [pa.table({"n": [1]})] * 3, wants_gpu=True)
        print({name for result in results for name in result})
        engine.close()
        embedded.stop()
        with contextlib.suppress(ray.exceptions.RaySystemError):
            ray.put("a stray call must not start another Ray")
        print(ray.is_initialized(), [name for name in os.environ.keys() - before if "RAY" in name])
    """)
    assert job.communicate() == ("{'Slot(gpu=True, cores=3)'}\nFalse []\n", "")


def test_workers_search_for_modules_in_the_drivers_order(program):
    job = program("""
        import sys
        from cxrflow.engine.choice import Engines

        sys.path[:0] = ["/first", "/second"]

        def task(slot):
            yield [entry for entry in sys.path if entry in ("/first", "/second")]

        with Engines("ray", "cpu") as engines:
            print(*next(engines.pick(large=True).fan_out([task]))[1][:2])
    """)
    assert job.communicate()[0].split() == ["/first", "/second"]


def test_inherited_settings_neither_open_the_embedded_ray_nor_are_lost(program):
    inherited = {
        "RAY_AUTH_MODE": "disabled",
        "RAY_AUTH_TOKEN": "known to others",
        "RAY_AUTH_SKIP_METRICS": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USE_TLS": "1",
        "RAY_memory_usage_threshold": "0.99",
    }
    source = """
        import json, os
        import ray
        from ray._private.authentication.authentication_utils import is_token_auth_enabled
        from cxrflow.engine.choice import Engines

        def task(slot):
            yield dict(os.environ)

        before = dict(os.environ)
        with Engines("ray", "cpu") as engines:
            [(_, seen)] = engines.pick(large=True).fan_out([task])
            print(json.dumps([ray.get_runtime_context().gcs_address, seen]), flush=True)
            input()
        print(is_token_auth_enabled(), before.items() <= os.environ.items())
    """
    job = program(source, **inherited)
    line = job.stdout.readline()
    assert line, job.stderr.read()
    address, seen = json.loads(line)
    assert dict(inherited.items() & seen.items()) == {"RAY_memory_usage_threshold": "0.99"}
    processes = psutil.Process(job.pid).children(recursive=True)
    assert {host.is_loopback for host in hosts(processes)} == {True}

    attach = """
        from cxrflow.engine.cluster.connection import connected
        with connected():
            pass
    """
    for setting in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        local = {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        other = program(attach, **local, **{setting: inherited[setting]})
        assert "needs its token" in other.communicate()[1]
    assert job.communicate("\n") == ("False True\n", "")
