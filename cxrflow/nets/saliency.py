"""Grad-CAM for any head: from a score's gradient at the features to places in the picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.architectures.stages import as_map, hooked, main_tensor
from cxrflow.nets.architectures.timm_models import lists_its_stages
from cxrflow.nets.devices import to_device
from cxrflow.nets.network import Network
from cxrflow.nets.specs import Tap
from cxrflow.nets.taps import read_tap, statistics, tapped_maps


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
    """One float32 pass over uint8 (size, size). Gradients go no further back than the maps."""
    network = network.at(len(pixels))
    backbone, images = network.backbone, network.prepare(to_device(pixels[None], device)).detach()
    with torch.enable_grad():
        if tap.kind == "map":
            return Activations(read_tap(backbone, tap, images), [])
        if tap.kind == "statistics":
            maps = [m.detach().requires_grad_() for m in tapped_maps(backbone, tap, images)]
            return Activations(statistics(maps), maps)
        for summary, maps in _pooled_from_each_depth(backbone, images):
            if maps and summary.requires_grad and _depends(summary, maps[0]):
                return Activations(summary, maps)
        # No stage feeds the features, so the picture itself is the map.
        return Activations(backbone(images.requires_grad_()) + 0 * images.sum(), [images])


def _pooled_from_each_depth(backbone: Any, images: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """The pooled features as a function of one map, the deepest first.

    A class token does not depend on the last block's patches, but on those that it attended to.
    """
    maps: list[Tensor] = []

    def start_new_graph(output: Any) -> Any:
        if (found := as_map(backbone, output)) is None:
            return output
        maps[:] = [found[:1].detach().requires_grad_()]
        rebuilt = main_tensor(output).detach().clone()  # the next layer may work in place
        view: Any = as_map(backbone, rebuilt)
        view[:1].copy_(maps[0])
        return (rebuilt, *output[1:]) if isinstance(output, tuple) else rebuilt

    stages = [s["module"] for s in backbone.feature_info[-2:]] if lists_its_stages(backbone) else []
    if stages and getattr(backbone, "global_pool", None) == "token":
        stages = stages[:1]
    elif not isinstance(backbone, Adapter):
        yield backbone.forward_head(start_new_graph(backbone.forward_features(images))), maps
    for stage in reversed(stages):
        maps.clear()
        with hooked(backbone, [stage], start_new_graph):
            summary = backbone(images)
        yield summary, maps


def _depends(summary: Tensor, found: Tensor) -> bool:
    weights = torch.linspace(1, 2, summary.shape[1]).to(summary)[None]  # A norm's sum is constant.
    [gradient] = torch.autograd.grad(summary, found, weights, retain_graph=True, allow_unused=True)
    return gradient is not None and bool(gradient.any())
