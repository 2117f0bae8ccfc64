"""Keeping a GPU busy with the pixels of many threads."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from cxrflow.nets.runtime.replay import capture

LANES = 2
"""Batches in flight. While one is computed, the other is gathered and copied."""


class Feed:
    """Runs `forward` on the GPU, in batches of uint8 `shape` gathered from all who call it.

    Callers only queue their pixels and wait, so whatever else they do never holds up the GPU.
    All GPU memory is taken on construction.
    """

    def __init__(self, forward: Callable[[Tensor], Tensor], shape: tuple[int, int, int]) -> None:
        self._batch = shape[0]
        self._idle: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for _ in range(LANES):
            self._idle.put(_Lane(forward, shape))
        self._waiting: deque[tuple[np.ndarray, Future[np.ndarray]]] = deque()
        self._gathering = threading.Lock()
        self._feeders = ThreadPoolExecutor(LANES, thread_name_prefix="cxrflow-gpu")

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        results: list[Future[np.ndarray]] = []
        for start in range(0, len(pixels), self._batch):
            results.append(Future())
            self._waiting.append((pixels[start : start + self._batch], results[-1]))
            self._feeders.submit(self._run_what_waits)
        return np.concatenate([result.result() for result in results])

    def _run_what_waits(self) -> None:
        taken, room = [], self._batch
        with self._gathering:
            while self._waiting and len(self._waiting[0][0]) <= room:
                taken.append(self._waiting.popleft())
                room -= len(taken[-1][0])
        if not taken:
            return
        lane = self._idle.get()
        try:
            outputs = lane.run([pixels for pixels, _ in taken])
        except BaseException as error:
            for _, result in taken:
                result.set_exception(error)
        else:
            for (_, result), output in zip(taken, outputs, strict=True):
                result.set_result(output)
        finally:
            self._idle.put(lane)


class _Lane:
    """A stream with its own pinned buffers and its own captured pass."""

    def __init__(self, forward: Callable[[Tensor], Tensor], shape: tuple[int, int, int]) -> None:
        self._stream = torch.cuda.Stream()
        self._done = torch.cuda.Event(blocking=True)  # Spinning would take a core from decoding.
        self._forward = forward  # The captured pass reads its weights without holding them.
        self._staged = torch.zeros(shape, dtype=torch.uint8, pin_memory=True)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            pixels = self._pixels = self._staged.cuda()
            example = forward(pixels)
        self._fetched = torch.empty(example.shape, dtype=example.dtype, pin_memory=True)
        self._replay = capture(lambda: forward(pixels), self._stream)

    def run(self, parts: list[np.ndarray]) -> list[np.ndarray]:
        """The pass always has its full size. Rows past those given hold earlier images."""
        *cuts, count = np.cumsum([len(part) for part in parts]).tolist()
        np.concatenate(parts, out=self._staged.numpy()[:count])
        with torch.cuda.stream(self._stream):
            self._pixels[:count].copy_(self._staged[:count], non_blocking=True)
            self._fetched[:count].copy_(self._replay()[:count], non_blocking=True)
            self._done.record()
        self._done.synchronize()
        return np.split(self._fetched.numpy()[:count].copy(), cuts)
