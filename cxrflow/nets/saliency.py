"""Grad-CAM for any head: from a score's gradient at the features to places in the picture."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cxrflow.nets.devices import to_device
from cxrflow.nets.network import Network
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import read_tap


@dataclass(frozen=True)
class Activations:
    """One image's features, and the maps (1, c, h, w) that they were summarised from."""

    summary: Tensor
    maps: Sequence[Tensor]

    @property
    def features(self) -> np.ndarray:
        """float32 (d,), or (h, w, c) for a map."""
        return self.summary[0].detach().cpu().numpy()

    def contributions(self, gradient: np.ndarray) -> list[np.ndarray]:
        """For each map, the part (h, w) of each place in `gradient` (d,) times the features.

        Plain Grad-CAM averages a channel's gradient over space, which leaves nothing of a standard
        deviation's. Here that average weighs the channel's mean, and the gradient at each place
        weighs its departure from the mean. For pooled features the two are the same.
        """
        weights = torch.from_numpy(gradient[None]).to(self.summary)
        slopes = torch.autograd.grad(self.summary, self.maps, weights, retain_graph=True)
        parts = []
        for slope, found in zip(slopes, self.maps, strict=True):
            slope = slope.nan_to_num(0, 0, 0)  # the deviation of a level channel has no gradient
            mean = found.detach().mean((2, 3), keepdim=True)
            part = slope * (found.detach() - mean) + slope.mean((2, 3), keepdim=True) * mean
            parts.append(part.sum((0, 1)).cpu().numpy())
        return parts


def activations(network: Network, tap: Tap, pixels: np.ndarray, device: str) -> Activations:
    """One float32 pass over uint8 (size, size). Gradients never cross the backbone's stages."""
    backbone = network.backbone
    images = network.prepare(to_device(pixels[None], device))
    with torch.enable_grad():
        if tap.kind == "pooled":
            last = backbone.forward_features(images).requires_grad_()
            return Activations(backbone.forward_head(last.clone()), [last])
        if tap.kind == "map":
            return Activations(read_tap(backbone, tap, images), [])
        with _cut_after(backbone, backbone.feature_info[-tap.stages :]) as maps:
            return Activations(read_tap(backbone, tap, images), maps)


@contextmanager
def _cut_after(backbone: nn.Module, stages: Sequence[dict[str, Any]]) -> Iterator[list[Tensor]]:
    """Make each stage's output the start of a new graph, and collect those outputs."""
    maps: list[Tensor] = []

    def cut(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[-1].clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(backbone.get_submodule(stage["module"]).register_forward_hook(cut))
        yield maps
