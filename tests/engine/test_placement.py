import pytest

from cxrflow.engine.cluster.placement import Node, Placement, place_stage, place_tasks
from cxrflow.engine.contract import Slot
from cxrflow.errors import CxrflowError

MIXED = [Node(cpus=64, gpus=0), Node(cpus=16, gpus=2), Node(cpus=12, gpus=1)]


def test_a_gpu_worker_takes_a_share_of_cores_that_fits_every_gpu_node():
    assert place_stage(MIXED, "auto", wants_gpu=True) == Placement(cpus=8, gpus=1, workers=3)
    assert place_tasks(MIXED, "cuda", 20) == Placement(cpus=8, gpus=1, workers=3)


@pytest.mark.parametrize(("device", "wants_gpu"), [("cpu", True), ("auto", False), ("cuda", False)])
def test_a_stage_off_the_gpu_gets_a_worker_per_core(device, wants_gpu):
    assert place_stage(MIXED, device, wants_gpu) == Placement(cpus=1, gpus=0, workers=92)


def test_every_gpu_is_used_when_there_are_fewer_cores():
    placement = place_stage([Node(cpus=1, gpus=2)], "auto", wants_gpu=True)
    assert placement == Placement(cpus=0, gpus=1, workers=2)
    assert placement.slot == Slot(gpu=True, cores=1)


@pytest.mark.parametrize(("count", "cores"), [(1, 8), (2, 8), (3, 4), (5, 2), (16, 1), (99, 1)])
def test_tasks_share_cores_evenly_and_never_span_nodes(count, cores):
    assert place_tasks([Node(cpus=8, gpus=0)] * 2, "auto", count).cpus == cores


def test_what_the_cluster_lacks_is_an_error():
    with pytest.raises(CxrflowError, match="no GPU"):
        place_stage([Node(cpus=4, gpus=0)], "cuda", wants_gpu=True)
    with pytest.raises(CxrflowError, match="no CPU"):
        place_tasks([Node(cpus=0, gpus=0)], "auto", 1)
