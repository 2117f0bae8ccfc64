"""Features of grey images from a frozen or fine-tuned network."""

import copy
import math
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import DTYPES, autocast, forbid_tf32, to_device
from cxrflow.nets.network import Network, load_network
from cxrflow.nets.runtime.compiler import compile_graph
from cxrflow.nets.runtime.feeding import LANES, Feed
from cxrflow.nets.runtime.parity import agrees, most_contrast, noisy_ramp
from cxrflow.nets.runtime.tracing import Untraceable, record
from cxrflow.nets.sizes import at_valid_size
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import read_tap

# On a core, a few images share each read of the weights, and more would crowd out its cache.
_CPU_BATCH, _CPU_PIXELS = 8, 1 << 20
_GPU_BATCH = 128
_BYTES_PER_ACTIVATION = 12  # A layer's input, result and shortcut, in float32.
_LARGEST_HALF = torch.finfo(torch.float16).max
_LEAST_CONTRAST = 8  # Grey levels of standard deviation. A radiograph has about 50.

Runtime = Callable[[np.ndarray], np.ndarray]
"""Runs a network to a tap, thread-safely: uint8 (n, size, size) -> features as they are stored.
`Eager` defines the answer. `Extractor` trusts a faster runtime only once the two have agreed."""


def feature_shape(weights: Path, tap: Tap, size: int) -> tuple[int, ...]:
    """The shape of one image's features."""
    return tap_shape(load_network(weights), tap, size)


def tap_shape(network: Network, tap: Tap, size: int) -> tuple[int, ...]:
    """As `feature_shape`. It runs no convolution, unless the network cannot be traced."""

    def measure(size: int) -> tuple[int, ...]:
        resized = network.at(size)
        try:
            return _shape(_record_tap(resized, tap, size))
        except Untraceable:
            return Eager(resized, tap, "fp32")(noisy_ramp(size)).shape[1:]

    return at_valid_size(network, size, measure)


def _record_tap(
    network: Network, tap: Tap, size: int, batch: int = 1, precision: str = "fp32"
) -> fx.Graph:
    """The graph from the backbone's input to a tap, for a batch of images `size` pixels square."""
    images = network.prepare(torch.zeros(batch, size, size, device=network.device))
    with autocast(network.device, precision):
        return record(partial(read_tap, network.backbone, tap), images, DTYPES[precision])


def _shape(graph: fx.Graph) -> tuple[int, ...]:
    return graph.output_node().all_input_nodes[0].meta["shape"][1:]


class Extractor:
    """A network made ready to give one tap's features. Many threads may call it at once.

    Every pass has `batch` images, padded if need be, so an image's features never depend on its
    neighbours. `singly` makes that one image on a CPU, for callers who often have no more.

    The first features are held back until they have been checked against eager torch. A network
    that fails, or that cannot be traced, runs eagerly.
    """

    def __init__(
        self, weights: Path, tap: Tap, size: int, device: str, precision: str, singly: bool = False
    ) -> None:
        network = load_network(weights)
        network = at_valid_size(network, size, network.at)
        self._backbone, self._size, self._precision = network.config.backbone, size, precision
        self._dtype = np.float16 if tap.kind == "map" else np.float32
        self._checking, self._checked = threading.Lock(), False
        self._eager = Eager(network, tap, precision)
        self._runtime: Runtime = self._eager
        try:
            compiled = _compiled(network, tap, size, device, precision, singly)
            self._runtime, self.batch, self._shape = compiled
        except Untraceable:
            self.batch, self._shape = 1, tap_shape(network.to(device), tap, size)

    @property
    def optimised(self) -> bool:
        return self._runtime is not self._eager

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 (n, size, size) -> float32 (n, d), or float16 (n, h, w, c) for a map."""
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (self._size, self._size):
            raise CxrflowError(
                f"Expected uint8 pixels of shape (n, {self._size}, {self._size}), not "
                f"{pixels.dtype} {pixels.shape}. Convert and resize the images first."
            )
        if len(pixels) == 0:
            return np.empty((0, *self._shape), self._dtype)
        features = (runtime := self._runtime)(pixels)
        with self._checking:
            if self.optimised and not self._checked and not self._agrees(pixels, features):
                self._runtime = self._eager
            self._checked = True
        if runtime is not self._runtime:
            features = self._eager(pixels)
        if not np.isfinite(features).all():
            raise CxrflowError(
                f"{self._backbone} gave features that are not finite. "
                "Check the scale of its input; if its weights are damaged, fetch or train it again."
            )
        return features

    def _agrees(self, pixels: np.ndarray, features: np.ndarray) -> bool:
        row = most_contrast(to_device(pixels, "cpu"))
        image, found = pixels[row, None], features[row, None]
        if image.std() < _LEAST_CONTRAST:
            image = noisy_ramp(self._size)
            found = self._runtime(image)
        return agrees(torch.from_numpy(found), partial(self._eager.run, image), self._precision)


class Eager:
    """The reference runtime: plain torch, an image at a time."""

    def __init__(self, network: Network, tap: Tap, precision: str) -> None:
        self._network, self._tap, self._precision = network, tap, precision
        self._of_thread = threading.local()

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        # Taps hook into the modules, so each thread has its own, around the same weights.
        if not hasattr(self._of_thread, "eager"):
            shared = {id(t): t for t in (*self._network.parameters(), *self._network.buffers())}
            network = copy.deepcopy(self._network, shared)
            self._of_thread.eager = Eager(network, self._tap, self._precision)
        run = self._of_thread.eager.run
        return torch.cat([run(image[None], self._precision) for image in pixels]).numpy()

    @torch.inference_mode()
    def run(self, pixels: np.ndarray, precision: str) -> Tensor:
        """One pass, for one thread at a time. The features come back on the CPU."""
        network, tap = self._network, self._tap
        images = network.prepare(to_device(pixels, network.device))
        with autocast(network.device, precision):
            return _as_stored(read_tap(network.backbone, tap, images), tap).cpu()


def _compiled(
    network: Network, tap: Tap, size: int, device: str, precision: str, singly: bool
) -> tuple[Runtime, int, tuple[int, ...]]:
    """The runtime of our graph compiler on `device`, its batch size and its features' shape."""

    def build(batch: int) -> tuple[Runtime, int, tuple[int, ...]]:
        graph = _record_tap(network, tap, size, batch, precision)
        shape, backbone = _shape(graph), compile_graph(graph, DTYPES[precision], gradients=False)

        @torch.inference_mode()
        def forward(pixels: Tensor) -> Tensor:
            # A CPU picks the stem's kernel by the batch's size, and each rounds in its own way.
            if device == "cpu" and network.stem is not None:
                images = torch.cat([network.prepare(image) for image in pixels.split(1)])
            else:
                images = network.prepare(pixels)
            with autocast(device, precision):
                return _as_stored(backbone(images), tap)

        if device == "cpu":
            return partial(_in_turn, forward, batch), batch, shape
        return Feed(forward, (batch, size, size)), batch, shape

    most = getattr(network.backbone, "most_images", None) or _GPU_BATCH
    if device == "cpu":
        return build(1 if singly else _power_of_two(_CPU_PIXELS // size**2, min(most, _CPU_BATCH)))
    forbid_tf32()
    batch = min(most, _batch_that_fits(_record_tap(network, tap, size)))
    while batch:
        try:
            network.to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
            return build(batch)
        except torch.OutOfMemoryError:
            batch //= 2
        except RuntimeError as error:  # Such as a copy from the host in the middle of a pass.
            raise Untraceable(f"it cannot be a CUDA graph: {error}") from error
    raise CxrflowError(
        f"The GPU has too little free memory for {network.config.backbone} at {size} px. "
        "Free some, or use --device cpu."
    )


def _as_stored(features: Tensor, tap: Tap) -> Tensor:
    return features.clamp(-_LARGEST_HALF, _LARGEST_HALF).half() if tap.kind == "map" else features


def _in_turn(forward: Callable[[Tensor], Tensor], batch: int, pixels: np.ndarray) -> np.ndarray:
    padded = torch.from_numpy(np.pad(pixels, ((0, -len(pixels) % batch), (0, 0), (0, 0))))
    return torch.cat([forward(part) for part in padded.split(batch)])[: len(pixels)].numpy()


def _batch_that_fits(one_image: fx.Graph) -> int:
    """The largest batch that leaves most of the GPU's free memory to other networks."""
    largest = max(math.prod(node.meta.get("shape", ())) for node in one_image.nodes)
    room = torch.cuda.mem_get_info()[0] // 4 // (LANES * largest * _BYTES_PER_ACTIVATION)
    return _power_of_two(room, _GPU_BATCH)


def _power_of_two(room: int, most: int) -> int:
    return min(most, 1 << max(room.bit_length() - 1, 0))
