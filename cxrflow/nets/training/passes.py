"""A network's passes while it is being fine-tuned."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from cxrflow.nets.devices import DTYPES, autocast
from cxrflow.nets.network import Network
from cxrflow.nets.runtime.compiler import compile_graph
from cxrflow.nets.runtime.parity import TOLERANCE, agrees, most_contrast, relative_error
from cxrflow.nets.runtime.replay import capture
from cxrflow.nets.runtime.tracing import Untraceable, record
from cxrflow.nets.torch_private import BatchNorm

_STEM_MOMENTUM = 0.1


class Objective(Protocol):
    """What fine-tuning needs of a task. `cxrflow.tasks.task.Task` is one, and describes these."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def exclusive(self) -> bool: ...

    def prevalence(self, targets: np.ndarray) -> np.ndarray: ...

    def positives(self, targets: np.ndarray) -> np.ndarray: ...

    def class_weights(self, targets: np.ndarray) -> np.ndarray: ...

    def loss(self, logits: Tensor, targets: Tensor, class_weights: Tensor) -> Tensor: ...

    def correct(self, logits: Tensor, targets: Tensor) -> Tensor: ...


def set_mode(
    network: Network, trains: Literal["nothing", "head", "all"], freeze_batch_norm: bool = True
) -> None:
    """Choose which parameters take gradients and which batch norms update their statistics."""
    network.train(trains != "nothing").requires_grad_(trains != "nothing")
    network.backbone.requires_grad_(trains == "all")
    for layer in network.backbone.modules():
        if isinstance(layer, BatchNorm):
            layer.training = trains == "all" and not freeze_batch_norm


class TrainingForward:
    """Grey levels (n, size, size) -> float32 (n, classes), in the mode that the network is in.

    What that mode freezes is folded in on first use, so make a new one after it has changed.
    The stem and the output layer are cheap, and stay in float32. Each compiled graph is checked
    against eager torch on its first batch, and after one has failed all batches run eagerly.
    """

    def __init__(self, network: Network, device: str, precision: str) -> None:
        self._network, self._device, self._precision = network, device, precision
        layers = network.backbone.modules()
        live_norms = any(isinstance(layer, BatchNorm) and layer.training for layer in layers)
        self.compiles = not live_norms and (device == "cpu" or network.training)
        self._by_batch_size: dict[int, Callable[[Tensor], Tensor]] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        images = self._network.prepare(pixels)
        if not self.compiles:
            pooled = self._run(self._network.backbone, images)
        elif len(images) in self._by_batch_size:
            pooled = self._run(self._by_batch_size[len(images)], images)
        else:
            pooled = self._first_pass(images, most_contrast(pixels))
        return self._network.output(pooled)

    def _run(
        self, backbone: Callable[[Tensor], Tensor], images: Tensor, precision: str | None = None
    ) -> Tensor:
        with autocast(self._device, precision or self._precision):
            return backbone(images).float()

    def _first_pass(self, images: Tensor, checked_row: int) -> Tensor:
        backbone, dtype = self._network.backbone, DTYPES[self._precision]
        gradients = images.requires_grad or any(p.requires_grad for p in backbone.parameters())
        image = images[checked_row, None].detach().clone()

        @torch.no_grad()
        def eager(precision: str) -> Tensor:
            return self._run(backbone, image.clone(), precision)

        with suppress(Untraceable):
            with autocast(self._device, self._precision):
                graph = record(backbone, images.detach().clone(), dtype, gradients=gradients)
            compiled = compile_graph(graph, dtype, gradients=gradients)
            before = _random_state(self._device)
            pooled = self._run(compiled, images)
            # With dropout, two passes differ anyway, so the graph cannot be checked.
            repeatable = torch.equal(before, _random_state(self._device))
            if repeatable and agrees(pooled[checked_row, None], eager, self._precision):
                self._by_batch_size[len(images)] = compiled
                return pooled
        self.compiles = False
        return self._run(backbone, images)


def _random_state(device: str) -> Tensor:
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


class Pass:
    """Grey levels and targets -> their summed loss and the number of correct predictions, (2,).

    If the network is training, the gradients of the mean loss are left on its parameters, which
    must hold none before. Like `TrainingForward`, it serves one mode.
    """

    def __init__(
        self, network: Network, task: Objective, class_weights: Tensor, device: str, precision: str
    ) -> None:
        self._network, self._task, self._class_weights = network, task, class_weights
        self._precision = precision
        self._logits = TrainingForward(network, device, precision)
        stem: Any = network.stem
        self._norm = stem[1] if stem and network.training else None
        self._tracked = 0 if self._norm is None else int(self._norm.num_batches_tracked)
        self._may_capture = device == "cuda" and network.training
        self._latest_size = 0
        self._replays: dict[int, Callable[[Tensor, Tensor], Tensor]] = {}

    def __call__(self, pixels: Tensor, targets: Tensor) -> Tensor:
        settled = self._settle_stem()
        if self._may_capture and settled and len(pixels) == self._latest_size:
            self._may_capture = False
            # An epoch's last batch runs outside the graph, so the memory is needed twice.
            if torch.cuda.mem_get_info()[0] > torch.cuda.memory_reserved():
                self._replays[len(pixels)] = self._captured(pixels.clone(), targets.clone())
        self._latest_size = len(pixels)
        return self._replays.get(len(pixels), self._eager)(pixels, targets)

    def _settle_stem(self) -> bool:
        """Give a new stem's norm a plain mean for its first steps, and say if those are over.

        A moving average would need some 60 steps to forget its initial variance of 1, far above
        the true one, and until then validation would see a washed-out image.
        """
        if self._norm is None:
            return True
        self._tracked += 1
        self._norm.momentum = max(1 / self._tracked, _STEM_MOMENTUM)
        return self._norm.momentum == _STEM_MOMENTUM

    def _eager(self, pixels: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(pixels)
        loss = self._task.loss(logits, targets, self._class_weights)
        if self._network.training:
            (loss / len(targets)).backward()
        return torch.stack([loss.detach(), self._task.correct(logits, targets)])

    def _captured(self, pixels: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The step as a CUDA graph, if a replay gives this batch's loss and gradients."""
        try:
            with self._trial(pixels), autocast(pixels.device.type, self._precision):
                images = self._network.prepare(pixels).detach()
                record(self._network.backbone, images, DTYPES[self._precision])
        except Untraceable:
            return self._eager
        expected = self._outcome(self._eager, pixels, targets)
        replay = capture(lambda: self._eager(pixels, targets), torch.cuda.Stream())
        gradients = [(p, p.grad) for p in self._network.parameters() if p.grad is not None]

        def run(new_pixels: Tensor, new_targets: Tensor) -> Tensor:
            pixels.copy_(new_pixels)
            targets.copy_(new_targets)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            return replay()

        errors = map(relative_error, self._outcome(run, pixels, targets), expected)
        return run if all(error <= TOLERANCE[self._precision] for error in errors) else self._eager

    def _outcome(
        self, step: Callable[[Tensor, Tensor], Tensor], pixels: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A trial step's loss, and the length of each of its gradients."""
        with self._trial(pixels):
            loss = step(pixels, targets)[0].clone()
            gradients = [p.grad for p in self._network.parameters() if p.grad is not None]
            return loss, torch.stack([gradient.norm() for gradient in gradients])

    @contextmanager
    def _trial(self, pixels: Tensor) -> Iterator[None]:
        """Leave no mark on gradients, running statistics or random numbers."""
        buffers = [(buffer, buffer.clone()) for buffer in self._network.buffers()]
        try:
            with torch.random.fork_rng([pixels.device] if pixels.is_cuda else []):
                yield
        finally:
            self._network.zero_grad()
            for buffer, before in buffers:
                buffer.copy_(before)
