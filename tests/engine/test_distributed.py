"""One real Ray, with two cores and two logical GPUs, serves every test here.

Stages and tasks are closures, because workers cannot import a test module.
"""

import os
import signal
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
import ray

from cxrflow.engine.choice import Engines
from cxrflow.engine.cluster import embedded
from cxrflow.engine.cluster.failures import ATTEMPTS
from cxrflow.engine.contract import Slot
from cxrflow.engine.inline import InlineEngine
from cxrflow.errors import CxrflowError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def running_ray():
    embedded.start(gpus=2, cpus=2)
    yield
    embedded.stop()


@pytest.fixture
def on_gpus():
    with Engines("ray", "auto") as engines:
        yield engines.pick(large=True)


@pytest.fixture
def on_cpus():
    with Engines("ray", "cpu") as engines:
        yield engines.pick(large=True)


def test_both_engines_give_equal_results(on_cpus):
    vectors = np.random.default_rng(0).random(600 * 4).astype(np.float16)
    table = pa.table(
        {
            "n": range(600),
            "vector": pa.FixedSizeListArray.from_arrays(vectors, 4),
            "note": [None, "é"] * 300,
        },
        metadata={"key": "n"},
    )
    batches = [table.slice(start, 2) for start in range(0, 600, 2)]

    def stage(batch):
        return {"all": batch, "none": batch.select(["note"]).slice(0, 0)}

    inline, on_ray = (
        sorted(
            engine.map(lambda slot: stage, batches, wants_gpu=True),
            key=lambda result: result["all"]["n"][0].as_py(),
        )
        for engine in (InlineEngine("cpu"), on_cpus)
    )
    assert len(on_ray) == 300
    assert on_ray == inline
    assert on_ray[0]["all"].schema.metadata == {b"key": b"n"}


def test_each_gpu_gets_one_actor_that_loads_its_stage_once(on_gpus, numbered, until, tmp_path):
    def factory(slot):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        (tmp_path / gpu).touch(exist_ok=False)
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        return lambda batch: {"out": pa.table({"where": [f"{gpu} {slot}"]})}

    results = on_gpus.map(factory, numbered(12), wants_gpu=True)
    assert {result["out"]["where"][0].as_py() for result in results} == {
        f"{gpu} {Slot(gpu=True, cores=1)}" for gpu in (0, 1)
    }


def test_results_stream_and_dropping_them_frees_the_cores(on_cpus, numbered, until):
    def factory(slot):
        only_once = threading.Lock()

        def stage(batch):
            only_once.acquire()
            return {"out": batch}

        return stage

    # So many that an actor's first batch shares its block with others, which never finish.
    results = on_cpus.map(factory, numbered(2000), wants_gpu=False)
    assert next(results)["out"].num_rows == 1
    del results
    until(lambda: ray.available_resources().get("CPU") == 2)


def test_actors_wait_for_a_slow_reader(on_cpus, numbered, tmp_path):
    def stage(batch):
        (tmp_path / str(batch["n"][0])).touch()
        return {"out": pa.table({"pixels": [bytes(8 << 20)]})}

    results = on_cpus.map(lambda slot: stage, numbered(300), wants_gpu=False)
    next(results)
    done = 0
    while done != (done := len(list(tmp_path.iterdir()))):
        time.sleep(1.5)
    assert done < 40
    assert len([None for _ in zip(range(50), results, strict=False)]) == 50


def test_a_killed_actor_costs_no_batch_and_repeats_none(on_cpus, numbered, tmp_path):
    killed = tmp_path / "killed"

    def stage(batch):
        if batch["n"][0].as_py() == 5 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"out": batch}

    results = on_cpus.map(lambda slot: stage, numbered(600), wants_gpu=False)
    assert sorted(result["out"]["n"][0].as_py() for result in results) == list(range(600))
    assert killed.exists()


def test_an_actor_that_always_dies_ends_in_an_error(on_cpus, numbered, until, tmp_path):
    def factory(slot):
        (tmp_path / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(CxrflowError, match="kept dying on a batch") as caught:
        list(on_cpus.map(factory, numbered(1), wants_gpu=False))
    # The core comes back even while the error, which refers to the actor, is kept.
    until(lambda: ray.available_resources().get("CPU") == 2)
    assert isinstance(caught.value.__cause__, ray.exceptions.RayActorError)
    assert len(list(tmp_path.iterdir())) == ATTEMPTS


def test_a_factory_error_keeps_its_type_and_message(on_cpus, numbered):
    def factory(slot):
        raise CxrflowError("cause and fix")

    with pytest.raises(CxrflowError) as caught:
        list(on_cpus.map(factory, numbered(1), wants_gpu=False))
    assert (type(caught.value), str(caught.value)) == (CxrflowError, "cause and fix")


def test_a_stage_error_comes_with_the_workers_traceback(on_cpus, numbered):
    def faulty_stage(batch):
        return {}["absent"]

    with pytest.raises(KeyError) as caught:
        list(on_cpus.map(lambda slot: faulty_stage, numbered(1), wants_gpu=False))
    assert (type(caught.value), caught.value.args) == (KeyError, ("absent",))
    assert "in faulty_stage" in str(caught.value.__cause__)


def test_tasks_take_a_gpu_each_and_queue_in_order_for_the_rest(on_gpus, until, tmp_path):
    def task(index):
        def run(slot):
            (tmp_path / f"started-{index}").touch()
            yield slot, os.environ["CUDA_VISIBLE_DEVICES"]
            until((tmp_path / f"end-{index}").exists)

        return run

    events = on_gpus.fan_out([task(index) for index in range(4)])
    first = dict([next(events), next(events)])
    assert first.keys() == {0, 1}
    assert set(first.values()) == {(Slot(gpu=True, cores=1), gpu) for gpu in "01"}
    assert not (tmp_path / "started-2").exists()
    (tmp_path / "end-1").touch()
    assert next(events) == (2, first[1])
    on_gpus.close()
    until(lambda: ray.available_resources().get("GPU") == 2)
    assert not (tmp_path / "started-3").exists()


@pytest.mark.parametrize(("count", "cores"), [(1, 2), (3, 1)])
def test_tasks_share_out_the_cores(on_cpus, count, cores):
    events = on_cpus.fan_out([lambda slot: iter([slot])] * count)
    assert dict(events) == dict.fromkeys(range(count), Slot(gpu=False, cores=cores))


def test_a_killed_task_is_retried_and_each_event_arrives_once(on_cpus, until, tmp_path):
    def task(slot):
        yield from (0, 1)
        if not (tmp_path / "killed").exists():
            until((tmp_path / "read").exists)
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield from (2, 3)

    events = on_cpus.fan_out([task])
    assert next(events) == (0, 0)
    (tmp_path / "read").touch()
    assert list(events) == [(0, 1), (0, 2), (0, 3)]
    assert (tmp_path / "killed").exists()


def test_an_error_during_a_replay_keeps_its_type_and_message(on_cpus, until, tmp_path):
    def task(slot):
        if (tmp_path / "read").exists():
            raise CxrflowError("the checkpoint is damaged")
        yield 0
        until((tmp_path / "read").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    events = on_cpus.fan_out([task])
    next(events)
    (tmp_path / "read").touch()
    with pytest.raises(CxrflowError, match=r"^the checkpoint is damaged$"):
        next(events)


def test_a_task_that_always_dies_ends_in_an_error(on_cpus, tmp_path):
    def task(slot):
        (tmp_path / str(os.getpid())).touch()
        yield os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(CxrflowError, match="kept dying on task 1 of 1"):
        list(on_cpus.fan_out([task]))
    assert len(list(tmp_path.iterdir())) == ATTEMPTS


def test_an_error_that_cannot_travel_is_still_described(on_cpus):
    def task(slot):
        raise ValueError("holds a lock", threading.Lock())

    with pytest.raises(RuntimeError, match=r"ValueError.*holds a lock"):
        list(on_cpus.fan_out([task]))


def test_the_programs_own_ray_is_used_and_left_as_it_was(numbered):
    import ray.data

    def settings():
        context = ray.data.DataContext.get_current()
        limits = context.execution_options.resource_limits
        return context.enable_progress_bars, context.target_max_block_size, repr(limits)

    def stage(batch):
        return {"out": pa.table({"node": [ray.get_runtime_context().get_node_id()]})}

    with ray.data.DataContext.current(ray.data.DataContext()):
        before = settings()
        with Engines("auto", "cpu") as engines:
            [result] = engines.pick(False).map(lambda slot: stage, numbered(1), wants_gpu=False)
        assert settings() == before
    assert ray.is_initialized()
    assert result["out"]["node"].to_pylist() == [ray.get_runtime_context().get_node_id()]


def test_ray_address_is_joined_quietly_and_only_with_the_token(program):
    source = """
        import ray
        from cxrflow.engine.choice import Engines
        from cxrflow.errors import CxrflowError

        def task(slot):
            yield ray.get_runtime_context().get_node_id()

        try:
            with Engines("auto", "cpu") as engines:
                [(_, node)] = engines.pick(large=False).fan_out([task])
            print(node, ray.is_initialized())
        except CxrflowError as error:
            print(error)
    """
    here = ray.get_runtime_context()
    address = {"RAY_ADDRESS": here.gcs_address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    job = program(source, **address, RAY_AUTH_TOKEN=os.environ["RAY_AUTH_TOKEN"])
    assert job.communicate() == (f"{here.get_node_id()} False\n", "")
    assert "needs its token" in program(source, **address).communicate()[0]
