"""Pretrained weights from timm's hub or a local checkpoint, checked to fit a CNN.

Only this module uses private names of timm. pyproject.toml admits only tested releases.
"""

import difflib
import inspect
import logging
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.network import Network, create_backbone, dump_network
from cxrflow.nets.specs import NetworkConfig

_SUPPLY_A_FILE = (
    'Supply a local file: --backbone {name}=FILE for extract, or weights = "FILE" on the '
    "recipe's network."
)
_FEWEST_CONVOLUTIONS = 6
# The names under which timm's model files keep the function that renames a foreign checkpoint.
_RENAMERS = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")


def pretrained_weights(name: str, file: Path | None) -> bytes:
    """The weights file of the timm model `name`."""
    _check_known(name)
    _check_convolutional(name)
    backbone = _download(name) if file is None else _read(name, file)
    published = backbone.pretrained_cfg
    config = NetworkConfig(
        name, published["input_size"][-1], tuple(published["mean"]), tuple(published["std"])
    )
    return dump_network(config, Network(config, backbone).state_dict())


def _check_known(name: str) -> None:
    known = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known)
        fix = f"Did you mean {' or '.join(close)}?" if close else "Name a timm CNN, like resnet50."
        raise CxrflowError(f"Unknown backbone {name!r}. {fix}")


def _check_convolutional(name: str) -> None:
    """Transformers have a convolution or three, to cut and merge patches; a CNN has many."""
    with torch.device("meta"):
        backbone = create_backbone(name)
    convolutions = sum(isinstance(module, nn.Conv2d) for module in backbone.modules())
    if convolutions < _FEWEST_CONVOLUTIONS or getattr(backbone, "output_fmt", "NCHW") != "NCHW":
        raise CxrflowError(
            f"{name} is not a convolutional network. Name a timm CNN, like resnet50 or densenet121."
        )


def _download(name: str) -> Any:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    huggingface_hub.utils.disable_progress_bars()
    for library in ("huggingface_hub", "timm"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        return create_backbone(name, pretrained=True)
    except Exception as error:  # the hub client, its HTTP library and timm share no error type
        raise CxrflowError(
            f"Could not download pretrained weights for {name} ({type(error).__name__}). "
            + _SUPPLY_A_FILE.format(name=name)
        ) from error


def _read(name: str, file: Path) -> Any:
    backbone = create_backbone(name)
    try:
        state = _renamed(timm.models.load_state_dict(str(file), weights_only=True), backbone)
    except Exception as error:  # a damaged file can fail anywhere inside torch's reader
        raise CxrflowError(
            f"Could not read weights from {file} ({type(error).__name__}). "
            "Give the path of a .safetensors file or a torch state dict."
        ) from error
    classifier = backbone.pretrained_cfg["classifier"]
    unused = ("AuxLogits", *([classifier] if isinstance(classifier, str) else classifier))
    prefixes = tuple(f"{layer}." for layer in unused)
    wanted = backbone.state_dict()
    kept = {key: state[key] for key in state if key in wanted or not key.startswith(prefixes)}
    try:
        backbone.load_state_dict(kept)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:120]
        raise CxrflowError(
            f"{file} does not fit {name} ({cause}). Name the backbone that it was saved from."
        ) from error
    # A fused ReLU turns NaN into zero, so the features would not show it.
    if not all(tensor.sum().isfinite() for tensor in wanted.values()):
        raise CxrflowError(f"{file} holds weights that are not finite. Use an earlier checkpoint.")
    return backbone


def _renamed(state: dict[str, Tensor], backbone: Any) -> dict[str, Tensor]:
    model_file = vars(sys.modules[type(backbone).__module__])
    for renamer in filter(None, map(model_file.get, _RENAMERS)):
        takes_model = len(inspect.signature(renamer).parameters) > 1
        return renamer(state, backbone) if takes_model else renamer(state)
    return state
