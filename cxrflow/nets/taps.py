"""Reading a tap's features from a backbone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.architectures.stages import as_map, hooked
from cxrflow.nets.architectures.timm_models import is_convolutional, lists_its_stages
from cxrflow.nets.specs import Tap


class _Reached(BaseException):
    """Ends a forward pass at the last layer that is needed. No `except` of a model's stops it."""


def read_tap(backbone: Any, tap: Tap, images: Tensor) -> Tensor:
    """Images (n, c, side, side) -> float32 (n, d), or (n, h, w, c) for a map."""
    if tap.kind == "pooled":
        return backbone(images).float()
    maps = tapped_maps(backbone, tap, images)
    return maps[0].permute(0, 2, 3, 1).float() if tap.kind == "map" else statistics(maps)


def tapped_maps(backbone: Any, tap: Tap, images: Tensor) -> list[Tensor]:
    """The maps (n, c, h, w) behind a statistics or map tap, with no later layer run."""
    stages, is_timm = list(backbone.feature_info), not isinstance(backbone, Adapter)
    if not stages:
        raise CxrflowError(
            "No layer of this backbone gives a feature map. Use features of kind pooled."
        )
    if tap.kind == "map":
        stages += _vgg_blocks(backbone) if is_timm else []
        chosen = [_stage_at_stride(stages, tap.stride)]
    elif is_timm and tap.stages > len(stages):
        raise CxrflowError(
            f"This backbone has {len(stages)} stages, not {tap.stages}. Lower the tap's stages."
        )
    else:
        chosen = list(range(len(stages)))[-tap.stages :]
    if is_timm and not (is_convolutional(backbone) and lists_its_stages(backbone)):
        options = {"indices": chosen, "stop_early": True, "intermediates_only": True}
        return list(backbone.forward_intermediates(images, **options))
    return _outputs(backbone, [stages[stage]["module"] for stage in chosen], images)


def statistics(maps: Sequence[Tensor]) -> Tensor:
    """float32 (n, d): each map's means over space, and then its standard deviations."""
    return torch.cat([_statistics(feature_map.float()) for feature_map in maps], 1)


def _statistics(feature_map: Tensor) -> Tensor:
    # Two vectorised passes are several times faster on a CPU than torch.std_mean's single one.
    mean = feature_map.mean((2, 3), keepdim=True)
    std = (feature_map - mean).square().mean((2, 3)).sqrt()
    return torch.cat([mean.flatten(1), std], 1)


def _vgg_blocks(backbone: Any) -> list[dict[str, Any]]:
    """timm lists the last convolution at each stride, but a VGG block ends with its pooling."""
    if not backbone.pretrained_cfg["architecture"].startswith("vgg"):
        return []
    pools = [name for name, layer in backbone.named_modules() if type(layer) is nn.MaxPool2d]
    return [{"module": name, "reduction": 2**count} for count, name in enumerate(pools, 1)]


def _stage_at_stride(stages: Sequence[dict[str, Any]], stride: int) -> int:
    last = {stage["reduction"]: number for number, stage in enumerate(stages)}
    if len(last) == 1:
        return len(stages) - 1
    if stride not in last:
        raise CxrflowError(
            f"This backbone has no feature map at stride {stride}. "
            f"Set the tap's stride to one of {', '.join(map(str, sorted(last)))}."
        )
    return last[stride]


def _outputs(backbone: nn.Module, layers: list[str], images: Tensor) -> list[Tensor]:
    outputs: list[Tensor] = []

    def collect(output: Any) -> None:
        if (found := as_map(backbone, output)) is not None:
            outputs.append(found if len(found) == len(images) else found[: len(images)])
        if len(outputs) == len(layers):
            raise _Reached

    with hooked(backbone, layers, collect), suppress(_Reached):
        backbone(images)
    if len(outputs) < len(layers):
        raise CxrflowError(
            f"This backbone's layers {', '.join(layers)} did not each give a feature map. Use the "
            "pooled tap, or give cxrflow.Backbone `layers` that run for every image."
        )
    return outputs
