"""CUDA graphs: a pass of hundreds of small kernels, launched as one.

Python takes longer to launch a CNN's kernels one by one than a large GPU takes to run them.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_one_at_a_time = threading.Lock()


def capture(step: Callable[[], T], stream: torch.cuda.Stream) -> Callable[[], T]:
    """A function that repeats the kernels of `step`, which must have run once already.

    Capturing runs nothing. A replay reads the same tensors as `step` and overwrites its result.
    """
    graph = torch.cuda.CUDAGraph()
    with _one_at_a_time, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = step()

    def replay() -> T:
        graph.replay()
        return result

    return replay
