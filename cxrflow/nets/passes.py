"""A network's forward pass while it is being fine-tuned."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from cxrflow.nets.devices import DTYPES, autocast
from cxrflow.nets.fusion import fuse
from cxrflow.nets.network import Network
from cxrflow.nets.tracing import record


def set_mode(
    network: Network, trains: Literal["nothing", "head", "all"], freeze_batch_norm: bool = True
) -> None:
    """Choose which parameters take gradients and which batch norms update their statistics."""
    network.train(trains != "nothing").requires_grad_(trains != "nothing")
    network.backbone.requires_grad_(trains == "all")
    for layer in network.backbone.modules():
        if isinstance(layer, _BatchNorm):
            layer.training = trains == "all" and not freeze_batch_norm
    if network.stem is not None:
        # A moving average needs some 60 steps to forget its initial variance of 1, far above a new
        # stem's true one. Until then validation would see a washed-out image, so the first epoch
        # takes a plain mean.
        norm: Any = network.stem[1]
        norm.momentum = 0.1 if norm.num_batches_tracked else None


class Logits:
    """Grey levels (n, size, size) -> float32 (n, classes), in the mode that the network is in.

    What that mode freezes is folded in on first use, so make a new one after it has changed.
    The stem and the output layer are cheap, and stay in float32.
    """

    def __init__(self, network: Network, device: str, precision: str) -> None:
        self._network, self._device, self._precision = network, device, precision
        layers = network.backbone.modules()
        live_norms = any(isinstance(layer, _BatchNorm) and layer.training for layer in layers)
        self._fuses = device == "cpu" and not live_norms
        self._by_batch_size: dict[int, Callable[[Tensor], Tensor]] = {}

    def __call__(self, pixels: Tensor) -> Tensor:
        images = self._network.prepare(pixels)
        backbone = self._fused(images) if self._fuses else self._network.backbone
        with autocast(self._device, self._precision):
            pooled = backbone(images)
        return self._network.output(pooled.float())

    def _fused(self, images: Tensor) -> Callable[[Tensor], Tensor]:
        if len(images) not in self._by_batch_size:
            backbone, dtype = self._network.backbone, DTYPES[self._precision]
            with autocast(self._device, self._precision):
                graph = record(backbone, images.detach().clone(), dtype)
            gradients = images.requires_grad or any(p.requires_grad for p in backbone.parameters())
            self._by_batch_size[len(images)] = fuse(graph, dtype, gradients=gradients)
        return self._by_batch_size[len(images)]
