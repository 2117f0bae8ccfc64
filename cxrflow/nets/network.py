"""A timm backbone with its optional stem and output layer, and its weights file."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import METADATA_KEY, NetworkConfig, read_config

_RANDOM_FILLS = frozenset(
    {"uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_"}
)


class _NoRandomFill(TorchFunctionMode):
    """Skips random initialisation. Unlike the meta device, it still computes fixed buffers."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def create_backbone(name: str, *, pretrained: bool = False) -> Any:
    """A timm model without its classifier. Unless `pretrained`, its weights await loading."""
    with _NoRandomFill():
        if not timm.is_model(name) or ":" in name:  # A prefix would have timm fetch a config.
            raise RuntimeError("not in timm's registry")
        return timm.create_model(name, pretrained=pretrained, num_classes=0).eval()


class Network(nn.Module):
    """Grey pixels -> stem or normalisation -> backbone -> output layer, if it is fine-tuned."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: NetworkConfig, backbone: Any) -> None:
        super().__init__()
        self.config = config
        self.stem = None if config.stem_kernel is None else _stem(config.stem_kernel)
        self.backbone = backbone
        width = getattr(backbone, "head_hidden_size", None) or backbone.num_features
        self.output: Any = None if config.classes is None else nn.Linear(width, config.classes)
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1), persistent=False)

    @property
    def device(self) -> str:
        return self.mean.device.type

    def prepare(self, pixels: Tensor) -> Tensor:
        """Grey levels 0 to 255, (n, size, size) -> the backbone's input, float32 (n, 3, h, w)."""
        grey = pixels.unsqueeze(1).float() / 255
        images = (grey - self.mean) / self.std if self.stem is None else self.stem(grey)
        return images.contiguous(memory_format=torch.channels_last)


def _stem(kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(1, 3, kernel, stride=2, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(3), nn.ReLU())


def load_network(weights: Path) -> Network:
    """The network in a weights file, on the CPU, in evaluation mode and without gradients."""
    config = read_config(weights)
    try:
        with _NoRandomFill():
            network = Network(config, create_backbone(config.backbone))
        network.load_state_dict(safetensors.torch.load_file(weights), assign=True)
    except RuntimeError as error:
        raise CxrflowError(
            f"The weights in {weights} do not fit {config.backbone} in timm {timm.__version__}. "
            "Install the timm version that made them, or fetch or train the network again."
        ) from error
    return network.eval().requires_grad_(False)


def dump_network(config: NetworkConfig, state: Mapping[str, Tensor]) -> bytes:
    """The weights file of a network whose state dict is `state`."""
    return dump_tensors(state, asdict(config))


def dump_tensors(tensors: Mapping[str, Tensor], description: dict[str, Any]) -> bytes:
    """Tensors and a JSON description as safetensors: equal inputs give equal bytes."""
    return safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()},
        {METADATA_KEY: json.dumps(description, sort_keys=True)},
    )
