"""A transformers vision model, with the scaling of its image processor."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures import transformers_models
from cxrflow.nets.architectures.transformers_models import VISION_TOWERS, library
from cxrflow.nets.importing.probing import probed_weights
from cxrflow.nets.importing.repository import Repository
from cxrflow.nets.specs import DescribedConfig

_PROCESSOR = re.compile(r"([A-Za-z0-9]+?)(ImageProcessor(Fast|Pil)?|FeatureExtractor)")
_PROCESSOR_SETTING = re.compile(
    r"do_\w+|image_(mean|std)|(crop_)?size|crop_pct|rescale_\w+|include_top"
)


def transformers_weights(name: str, repository: Repository, described: Mapping[str, Any]) -> bytes:
    """`described` is the repository's config.json."""
    library().logging.set_verbosity_error()
    library().logging.disable_progress_bar()
    model_type, settings = str(described.get("model_type")), dict(described)
    if "auto_map" in described:
        raise CxrflowError(
            f"{name} comes with its own code, which cxrflow never runs. "
            "If you trust it, load it yourself and give it to cxrflow.Backbone."
        )
    if model_type in VISION_TOWERS:
        model_type, settings = VISION_TOWERS[model_type], described["vision_config"]
    settings = transformers_models.shape_settings(model_type, settings | {"mask_ratio": 0.0})
    architecture = {"kind": "transformers", "model_type": model_type, "settings": settings}
    channels = settings.get("num_channels", 3)
    size, mean, std = _preprocessing(name, repository.json("preprocessor_config.json"), channels)
    state, pooler = _state(name, architecture, repository.tensors())
    config = DescribedConfig(name, size, mean, std, architecture=architecture | {"pooler": pooler})
    return probed_weights(config, state)


def _state(
    name: str, architecture: Mapping[str, Any], saved: dict[str, Tensor]
) -> tuple[dict[str, Tensor], bool]:
    """The state by today's names, and whether it has a pooler: a classifier's file has none."""
    kind = transformers_models.classes(architecture["model_type"])[1]
    config = transformers_models.config_of(architecture)
    advice = "Give the files that were saved together."
    try:
        model, report = kind.from_pretrained(
            None, config=config, state_dict=saved, dtype=torch.float32, output_loading_info=True
        )
    except RuntimeError as error:
        raise CxrflowError(f"The weights of {name} do not fit its config. {advice}") from error
    missing = set(report["missing_keys"])
    if lost := [
        key for key in missing if not key.startswith("pooler.") and "mask_token" not in key
    ]:
        raise CxrflowError(f"The weights of {name} lack {min(lost)}. {advice}")
    pooler = not any(key.startswith("pooler.") for key in missing)
    state = {
        f"model.{key}": torch.zeros_like(tensor) if key in missing else tensor
        for key, tensor in model.state_dict().items()
        if pooler or not key.startswith("pooler.")
    }
    return state, pooler


def _preprocessing(
    name: str, described: Mapping[str, Any], channels: int
) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    """The size, mean and std, from what the processor makes of a black and a white picture."""
    named = described.get("image_processor_type") or described.get("feature_extractor_type")
    family = _PROCESSOR.fullmatch(str(named))
    kind = family and family[1] != "Auto" and getattr(library(), f"{family[1]}ImageProcessor", None)
    if not kind:
        raise CxrflowError(
            f"{name} has the image processor {named}, which transformers does not ship. "
            "Load the model yourself, and give it to cxrflow.Backbone with its mean and std."
        )
    processor = kind(**{k: v for k, v in described.items() if _PROCESSOR_SETTING.fullmatch(k)})
    pictures = [
        Image.new("RGB" if channels == 3 else "L", (256, 256), c) for c in ("black", "white")
    ]
    ends = np.asarray(processor(pictures, return_tensors="pt")["pixel_values"], np.float64)
    size = ends.shape[-1]
    black, white = ends[:, :, ends.shape[-2] // 2, size // 2]
    # Rounding takes off the processor's float32 error, which differs between its versions.
    mean, std = (tuple(float(f"{x:.5g}") + 0 for x in v / (white - black)) for v in (-black, 1))
    return size, mean, std
