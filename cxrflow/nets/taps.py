"""Reading a tap's features from a backbone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import Tap


class _Reached(Exception):
    """Ends a forward pass at the last layer that is needed."""


def read_tap(backbone: Any, tap: Tap, images: Tensor) -> Tensor:
    """Images (n, 3, side, side) -> float32 (n, d), or (n, h, w, c) for a map."""
    if tap.kind == "pooled":
        return backbone(images).float()
    if tap.kind == "map":
        (feature_map,) = _outputs(backbone, [_layer_at_stride(backbone, tap.stride)], images)
        return feature_map.permute(0, 2, 3, 1).float()
    stages = [stage["module"] for stage in backbone.feature_info]
    if tap.stages > len(stages):
        raise CxrflowError(
            f"This backbone has {len(stages)} stages, not {tap.stages}. Lower the tap's stages."
        )
    maps = _outputs(backbone, stages[-tap.stages :], images)
    return torch.cat([_statistics(feature_map.float()) for feature_map in maps], 1)


def _statistics(feature_map: Tensor) -> Tensor:
    # Two vectorised passes are several times faster on a CPU than torch.std_mean's single one.
    mean = feature_map.mean((2, 3), keepdim=True)
    std = (feature_map - mean).square().mean((2, 3)).sqrt()
    return torch.cat([mean.flatten(1), std], 1)


def _layer_at_stride(backbone: Any, stride: int) -> str:
    layers = {stage["reduction"]: stage["module"] for stage in backbone.feature_info}
    if backbone.pretrained_cfg["architecture"].startswith("vgg"):
        # timm lists the last convolution at each stride, but a VGG block ends with its pooling.
        pools = [name for name, layer in backbone.named_modules() if type(layer) is nn.MaxPool2d]
        layers |= {2**count: name for count, name in enumerate(pools, 1)}
    if stride not in layers:
        raise CxrflowError(
            f"This backbone has no feature map at stride {stride}. "
            f"Set the tap's stride to one of {', '.join(map(str, sorted(layers)))}."
        )
    return layers[stride]


def _outputs(backbone: nn.Module, layers: list[str], images: Tensor) -> list[Tensor]:
    """The outputs of the named layers, with no later layer run."""
    outputs: list[Tensor] = []

    def collect(output: Any) -> None:
        if not isinstance(output, Tensor) or output.ndim != 4:
            raise CxrflowError(
                "This backbone's stages do not each give one feature map. "
                "Use the pooled tap, or another backbone."
            )
        outputs.append(output)
        if len(outputs) == len(layers):
            raise _Reached

    with hooked(backbone, layers, collect), suppress(_Reached):
        backbone(images)
    return outputs


@contextmanager
def hooked(backbone: nn.Module, layers: Sequence[str], hook: Callable) -> Iterator[None]:
    """Call `hook` on the output of each named layer. A result other than None replaces it."""
    with ExitStack() as hooks:
        for layer in map(backbone.get_submodule, layers):
            hooks.enter_context(layer.register_forward_hook(lambda *call: hook(call[-1])))
        yield
