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
    """A tap's features, and the maps (n, c, h, w) that they were summarised from."""

    summary: Tensor
    maps: Sequence[Tensor]

    @property
    def features(self) -> np.ndarray:
        """float32 (n, d), or (n, h, w, c) for a map."""
        return self.summary.detach().cpu().numpy()

    def contributions(self, gradients: np.ndarray) -> list[np.ndarray]:
        """For each map, what its places add to a score that has `gradients` (n, d), as (n, h, w).

        This is the first-order change in the score from a map that is level at each channel's
        mean. Gradients are not averaged over space first, as plain Grad-CAM's are, because that
        of a standard deviation averages to zero.
        """
        weights = torch.from_numpy(gradients).to(self.summary)
        slopes = torch.autograd.grad(self.summary, self.maps, weights, retain_graph=True)
        with torch.no_grad():
            # A level channel's deviation has no gradient, and its places add nothing.
            return [
                (slope.nan_to_num(0, 0, 0) * (found - found.mean((2, 3), keepdim=True)))
                .sum(1)
                .cpu()
                .numpy()
                for slope, found in zip(slopes, self.maps, strict=True)
            ]


def activations(network: Network, tap: Tap, pixels: np.ndarray, device: str) -> Activations:
    """One float32 pass over uint8 (n, size, size). Gradients never cross the backbone's stages."""
    backbone = network.backbone
    images = network.prepare(to_device(pixels, device))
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
