"""How a cluster's cores and GPUs are shared out between workers."""

from collections.abc import Sequence
from dataclasses import dataclass

from cxrflow.engine.contract import Slot
from cxrflow.errors import CxrflowError


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Placement:
    """What each worker reserves, and how many such workers the cluster holds at once."""

    cpus: int
    gpus: int
    workers: int

    @property
    def slot(self) -> Slot:
        # With more GPUs than cores, workers reserve no core, so that every GPU is used.
        return Slot(gpu=self.gpus > 0, cores=max(self.cpus, 1))


def place_stage(nodes: Sequence[Node], device: str, wants_gpu: bool) -> Placement:
    """A worker per GPU if the stage can use one, else a worker per core."""
    on_gpus = _on_gpus(nodes, device)
    return on_gpus if wants_gpu and on_gpus else _on_cpus(nodes, 1)


def place_tasks(nodes: Sequence[Node], device: str, count: int) -> Placement:
    """A GPU each, else the most cores each with which all `count` tasks still run at once."""
    if on_gpus := _on_gpus(nodes, device):
        return on_gpus
    cores = 1
    while _on_cpus(nodes, cores + 1).workers >= count:
        cores += 1
    return _on_cpus(nodes, cores)


def _on_gpus(nodes: Sequence[Node], device: str) -> Placement | None:
    with_gpus = [node for node in nodes if node.gpus]
    if device == "cuda" and not with_gpus:
        raise CxrflowError(
            "The device is cuda, but the Ray cluster has no GPU. Add one, or use --device auto."
        )
    if device == "cpu" or not with_gpus:
        return None
    return Placement(
        cpus=min(node.cpus // node.gpus for node in with_gpus),
        gpus=1,
        workers=sum(node.gpus for node in with_gpus),
    )


def _on_cpus(nodes: Sequence[Node], cores: int) -> Placement:
    if not any(node.cpus for node in nodes):
        raise CxrflowError(
            "The Ray cluster offers no CPU to work on. Add a worker node, or use --engine inline."
        )
    return Placement(cpus=cores, gpus=0, workers=sum(node.cpus // cores for node in nodes))
