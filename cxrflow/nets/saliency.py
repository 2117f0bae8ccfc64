"""Grad-CAM for any head: from a score's gradient at the features to places in the picture."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cxrflow.nets.devices import to_device
from cxrflow.nets.network import Network
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import hooked, read_tap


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
        gradients = torch.autograd.grad(self.summary, self.maps, weights, retain_graph=True)
        parts = []
        for local, found in zip(gradients, self.maps, strict=True):
            local = local.nan_to_num(0, 0, 0)  # the deviation of a constant channel has no gradient
            mean = found.detach().mean((2, 3), keepdim=True)
            part = local * (found.detach() - mean) + local.mean((2, 3), keepdim=True) * mean
            parts.append(part.sum((0, 1)).cpu().numpy())
        return parts


def activations(network: Network, tap: Tap, pixels: np.ndarray, device: str) -> Activations:
    """One float32 pass over uint8 (size, size). Gradients never cross the backbone's stages."""
    backbone = network.backbone
    images = network.prepare(to_device(pixels[None], device))
    maps: list[Tensor] = []

    def start_new_graph(output: Tensor) -> Tensor:
        maps.append(output.detach().requires_grad_())
        return maps[-1].clone()  # the next layer may work in place

    with torch.enable_grad():
        if tap.kind == "pooled":
            last = start_new_graph(backbone.forward_features(images))
            return Activations(backbone.forward_head(last), maps)
        if tap.kind == "map":
            return Activations(read_tap(backbone, tap, images), [])
        stages = [stage["module"] for stage in backbone.feature_info[-tap.stages :]]
        with hooked(backbone, stages, start_new_graph):
            return Activations(read_tap(backbone, tap, images), maps)
