"""The vision models that Hugging Face transformers ships."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.architectures.timm_models import NoRandomFill

VISION_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
# Encoders whose config gives only their shape. Others can name a further model to fetch or load.
MODEL_TYPES = frozenset(
    """aimv2_vision_model beit bit clip_vision_model convnext convnextv2 cvt data2vec-vision deit
    dinov2 dinov2_with_registers dinov3_convnext dinov3_vit efficientnet focalnet hiera ijepa levit
    mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 poolformer pvt pvt_v2 regnet resnet segformer
    siglip_vision_model swiftformer swin swinv2 vit vit_mae vit_msn""".split()
)


def library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CxrflowError(
            "This backbone needs Hugging Face transformers, which is not installed. "
            "Run `pip install 'cxrflow[transformers]'` on each machine that computes."
        ) from error
    return transformers


def classes(model_type: str) -> tuple[Any, Any]:
    """The config class and the model class."""
    transformers = library()
    if model_type not in MODEL_TYPES or model_type not in transformers.CONFIG_MAPPING:
        raise CxrflowError(
            f"cxrflow runs no transformers model of type {model_type!r}, and never a repository's "
            "own code. If you trust the model, load it yourself and give it to cxrflow.Backbone."
        )
    config = transformers.CONFIG_MAPPING[model_type]
    return config, transformers.MODEL_MAPPING[config]


def shape_settings(model_type: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the architecture itself declares.

    The rest, which all models share, can name remote code, attention kernels and other files.
    """
    own = inspect.signature(classes(model_type)[0]).parameters.keys()
    shared = inspect.signature(library().PreTrainedConfig).parameters.keys()
    return {key: settings[key] for key in sorted(own - shared) if key in settings and key[0] != "_"}


def config_of(architecture: Mapping[str, Any]) -> Any:
    model_type = architecture["model_type"]
    kind, settings = classes(model_type)[0], shape_settings(model_type, architecture["settings"])
    try:
        return kind(**settings)
    except Exception as error:  # Its validation has error types of its own.
        raise CxrflowError(f"transformers refuses this {model_type} config: {error}") from error


def pooler_option(architecture: Mapping[str, Any]) -> dict[str, bool]:
    return {} if architecture["pooler"] else {"add_pooling_layer": False}


class _Encoder(Adapter):
    def __init__(self, model: Any, architecture: Mapping[str, Any]) -> None:
        super().__init__(model, architecture)
        self._takes = set(inspect.signature(model.forward).parameters)
        patch = getattr(model.config, "patch_size", None)
        self.patch = patch if isinstance(patch, int) else None

    def run(self, images: Tensor) -> Any:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in self._takes:
            options["interpolate_pos_encoding"] = True
        if self.patch and "noise" in self._takes:  # A masked autoencoder sorts its patches by this.
            order = torch.arange((images.shape[-1] // self.patch) ** 2, device=images.device)
            options["noise"] = order.expand(len(images), -1)
        return self.model(pixel_values=images, **options)


def create(architecture: Mapping[str, Any]) -> Adapter:
    """Its weights are yet to be filled in."""
    kind = classes(architecture["model_type"])[1]
    with NoRandomFill():
        model = kind(config_of(architecture), **pooler_option(architecture))
    return _Encoder(model, architecture).eval()
