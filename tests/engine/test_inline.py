import os
import signal
import threading

import pytest

from cxrflow.engine.contract import Slot
from cxrflow.engine.inline import InlineEngine
from cxrflow.errors import CxrflowError
from cxrflow.hardware import usable_cores


@pytest.mark.parametrize(
    ("device", "wants_gpu", "gpu"),
    [("auto", True, True), ("auto", False, False), ("cpu", True, False)],
)
def test_one_stage_is_shared_by_a_thread_per_core(numbered, device, wants_gpu, gpu):
    cores, slots = usable_cores(), []
    together = threading.Barrier(cores, timeout=60)

    def stage(batch):
        together.wait()
        return {"out": batch}

    def factory(slot):
        slots.append(slot)
        return stage

    results = InlineEngine(device).map(factory, numbered(5 * cores), wants_gpu=wants_gpu)
    assert sorted(result["out"]["n"][0].as_py() for result in results) == list(range(5 * cores))
    assert slots == [Slot(gpu=gpu, cores=cores)]


def test_no_batches_load_no_stage():
    assert list(InlineEngine("cpu").map(lambda slot: 1 / 0, [], wants_gpu=False)) == []


def test_an_abandoned_iterator_has_run_only_a_few_batches_ahead(numbered, until):
    seen = []
    results = InlineEngine("cpu").map(lambda slot: seen.append, numbered(1000), wants_gpu=False)
    next(results)
    results.close()
    until(lambda: not any(t.name.startswith("cxrflow-stage") for t in threading.enumerate()))
    assert len(seen) <= 2 * usable_cores() + 1


def test_ctrl_c_does_not_wait_for_the_batch_in_hand(numbered):
    release, finished = threading.Event(), threading.Event()

    def stage(batch):
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(60)
        finished.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(InlineEngine("cpu").map(lambda slot: stage, numbered(1), wants_gpu=False))
        assert not finished.is_set()
    finally:
        release.set()
        signal.signal(signal.SIGINT, before)


def test_a_stage_error_is_raised_as_itself(numbered):
    def stage(batch):
        raise CxrflowError("cause and fix")

    with pytest.raises(CxrflowError, match=r"^cause and fix$"):
        list(InlineEngine("cpu").map(lambda slot: stage, numbered(9), wants_gpu=False))


def test_tasks_run_in_turn_with_all_cores():
    slot = Slot(gpu=False, cores=usable_cores())
    events = InlineEngine("cpu").fan_out([lambda slot: iter([slot, "end"])] * 2)
    assert list(events) == [(0, slot), (0, "end"), (1, slot), (1, "end")]


def test_a_stage_on_a_gpu_has_two_callers_for_each_core(numbered):
    together = threading.Barrier(2 * usable_cores(), timeout=30)

    def stage(batch):
        together.wait()
        return {"rows": batch}

    stage.on_gpu = True
    batches = numbered(together.parties)
    results = InlineEngine("auto").map(lambda slot: stage, batches, wants_gpu=True)
    assert sorted(result["rows"]["n"][0].as_py() for result in results) == [*range(len(batches))]
