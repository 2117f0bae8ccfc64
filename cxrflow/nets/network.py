"""A backbone with its optional stem and output layer, and its weights file."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures import exported, modules, timm_models, transformers_models
from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.specs import METADATA_KEY, NetworkConfig, read_config


def create_backbone(config: NetworkConfig) -> Any:
    """Images (n, c, side, side) -> pooled features (n, d). Its weights await loading."""
    architecture = getattr(config, "architecture", {"kind": "timm", "name": config.backbone})
    match architecture["kind"]:
        case "timm":
            return timm_models.create(
                architecture["name"], architecture.get("arguments"), config.side
            )
        case "transformers":
            return transformers_models.create(architecture)
        case "module":
            return modules.create(config.backbone, architecture)
        case "exported":
            return exported.create(architecture)
    raise CxrflowError(f"{config.backbone} is a kind of network that needs a newer cxrflow.")


class Network(nn.Module):
    """Grey pixels -> stem or normalisation -> backbone -> output layer, if it is fine-tuned."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: NetworkConfig, backbone: Any) -> None:
        super().__init__()
        self.config, channels = config, len(config.mean)
        self.stem = None if config.stem_kernel is None else _stem(config.stem_kernel, channels)
        self.backbone = timm_models.at_side(backbone, config.side)
        self.output: Any = None
        if config.classes is not None:
            self.output = nn.Linear(_width(self.backbone, channels, config.side), config.classes)
        self.register_buffer("mean", torch.tensor(config.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(-1, 1, 1), persistent=False)
        self._resized: dict[int, Network] = {}

    @property
    def device(self) -> str:
        return self.mean.device.type

    def at(self, size: int) -> "Network":
        """For the features of images of `size`. Only a backbone that is bound to one changes."""
        if size == self.config.size or getattr(self.backbone, "fixed_side", None) is None:
            return self
        if size not in self._resized:
            network = Network(replace(self.config, size=size, classes=None), self.backbone)
            network.stem = self.stem
            self._resized[size] = network.to(self.device).eval()
        return self._resized[size]

    def prepare(self, pixels: Tensor) -> Tensor:
        """Grey levels 0 to 255, (n, size, size) -> the backbone's input, float32 (n, c, h, w)."""
        grey = pixels.unsqueeze(1).float() / 255
        images = (grey - self.mean) / self.std if self.stem is None else self.stem(grey)
        return images.contiguous(memory_format=torch.channels_last)


def _stem(kernel: int, channels: int) -> nn.Sequential:
    convolution = nn.Conv2d(1, channels, kernel, stride=2, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU())


def _width(backbone: Any, channels: int, side: int) -> int:
    if not isinstance(backbone, Adapter):
        return int(getattr(backbone, "head_hidden_size", None) or backbone.num_features)
    with torch.no_grad():
        return int(backbone.eval()(torch.zeros(1, channels, side, side)).shape[1])


def fill(backbone: nn.Module, state: Mapping[str, Tensor]) -> None:
    """timm's layers take the tensors themselves. Others may share theirs, so they take copies."""
    backbone.load_state_dict(state, assign=not isinstance(backbone, Adapter))


def load_network(weights: Path) -> Network:
    """The network in a weights file, on the CPU, in evaluation mode and without gradients."""
    config, state = read_config(weights), safetensors.torch.load_file(weights)
    inner = {
        k.removeprefix("backbone."): state.pop(k) for k in list(state) if k.startswith("backbone.")
    }
    try:
        backbone = create_backbone(config)
        fill(backbone, inner)
        with timm_models.NoRandomFill():
            network = Network(config, backbone)
        for name in ("stem", "output"):
            if (part := getattr(network, name)) is not None:
                own = {k.partition(".")[2]: v for k, v in state.items() if k.startswith(f"{name}.")}
                fill(part, own)
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise CxrflowError(
            f"The weights in {weights} do not fit {config.backbone} as the installed timm or "
            "transformers builds it. Install the version that made them, or fetch or train the "
            "network again."
        ) from error
    return network.eval().requires_grad_(False)


def dump_network(config: NetworkConfig, state: Mapping[str, Tensor]) -> bytes:
    """The weights file of a network whose state dict is `state`."""
    return dump_tensors(state, asdict(config))


def dump_tensors(tensors: Mapping[str, Tensor], description: dict[str, Any]) -> bytes:
    """Tensors and a JSON description as safetensors: equal inputs give equal bytes."""
    # Tied weights share memory, which safetensors refuses, so each is copied.
    options: Any = {"memory_format": torch.contiguous_format, "copy": True}
    return safetensors.torch.save(
        {
            name: tensor.detach().to("cpu", **options).contiguous()
            for name, tensor in tensors.items()
        },
        {METADATA_KEY: json.dumps(description, sort_keys=True)},
    )
