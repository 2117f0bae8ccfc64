"""Features of grey images from a frozen or fine-tuned network."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import DTYPES, autocast, forbid_tf32, to_device
from cxrflow.nets.fusion import fuse
from cxrflow.nets.network import Network, load_network
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import read_tap
from cxrflow.nets.tracing import record

# Every pass has the same batch size, so an image's features never depend on its neighbours. One
# image keeps a core's cache warm, and with packed weights it is as fast as any larger batch.
_BATCH = {"cpu": 1, "cuda": 64}
_LARGEST_HALF = torch.finfo(torch.float16).max


def feature_shape(weights: Path, tap: Tap, size: int) -> tuple[int, ...]:
    """The shape of one image's features, found without running any convolution."""
    return _shape(record_tap(load_network(weights), tap, size))


def record_tap(
    network: Network,
    tap: Tap,
    size: int,
    batch: int = 1,
    device: str = "cpu",
    precision: str = "fp32",
) -> fx.Graph:
    """The graph from the backbone's input to a tap, for a batch of images `size` pixels square."""
    try:
        images = network.prepare(torch.zeros(batch, size, size, device=device))
        with autocast(device, precision):
            return record(partial(read_tap, network.backbone, tap), images, DTYPES[precision])
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        raise CxrflowError(
            f"{network.config.backbone} cannot take images of {size} px ({error}). "
            f"Use a size nearer its own, {network.config.size}."
        ) from error


def _shape(graph: fx.Graph) -> tuple[int, ...]:
    return graph.output_node().all_input_nodes[0].meta["shape"][1:]


class Extractor:
    """A network made ready to give one tap's features. Many threads may call it at once."""

    def __init__(self, weights: Path, tap: Tap, size: int, device: str, precision: str) -> None:
        self._tap, self._size, self._device, self._precision = tap, size, device, precision
        self._network = load_network(weights).to(device)
        self._dtype = np.float16 if tap.kind == "map" else np.float32
        self._turn: AbstractContextManager = nullcontext()
        if device == "cuda":
            forbid_tf32()
            self._network.to(memory_format=torch.channels_last)
            self._turn = threading.Lock()  # threads share the GPU's memory and the batch size
        self._compile(_BATCH[device])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 (n, size, size) -> float32 (n, d), or float16 (n, h, w, c) for a map."""
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (self._size, self._size):
            raise CxrflowError(
                f"Expected uint8 pixels of shape (n, {self._size}, {self._size}), not "
                f"{pixels.dtype} {pixels.shape}. Convert and resize the images first."
            )
        if len(pixels) == 0:
            return np.empty((0, *self._shape), self._dtype)
        with self._turn:
            while True:
                try:
                    return self._features(pixels)
                except torch.OutOfMemoryError as error:
                    self._give_up_at_one(self._batch, error)
                self._compile(self._batch // 2)

    def _compile(self, batch: int) -> None:
        while True:
            try:
                settings = (self._tap, self._size, batch, self._device, self._precision)
                graph = record_tap(self._network, *settings)
                self._shape = _shape(graph)
                self._forward: Callable[[Tensor], Tensor] = fuse(
                    graph, DTYPES[self._precision], gradients=False
                )
                self._batch = batch
                return
            except torch.OutOfMemoryError as error:
                self._give_up_at_one(batch, error)
            batch //= 2

    def _give_up_at_one(self, batch: int, error: Exception) -> None:
        if batch == 1:
            raise CxrflowError(
                f"The GPU has too little free memory for {self._network.config.backbone} at "
                f"{self._size} px. Free some, or use --device cpu."
            ) from error

    @torch.inference_mode()
    def _features(self, pixels: np.ndarray) -> np.ndarray:
        count = len(pixels)
        padded = np.pad(pixels, ((0, -count % self._batch), (0, 0), (0, 0)))
        parts = []
        for batch in to_device(padded, self._device).split(self._batch):
            images = self._network.prepare(batch)
            with autocast(self._device, self._precision):
                part = self._forward(images)
            if self._tap.kind == "map":
                part = part.clamp(-_LARGEST_HALF, _LARGEST_HALF).half()
            parts.append(part)
        features = torch.cat(parts)[:count]
        if not features.isfinite().all():
            raise CxrflowError(
                f"{self._network.config.backbone} gave features that are not finite. "
                "Its weights are damaged: fetch or train the network again."
            )
        return features.cpu().numpy()
