"""Refusing an image size that a backbone cannot take, with sizes that it can."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.architectures.timm_models import is_convolutional
from cxrflow.nets.network import Network

T = TypeVar("T")

_COMMON_STRIDE = 32


def at_valid_size(network: Network, size: int, attempt: Callable[[int], T]) -> T:
    """What `attempt` gives for `size`, or else an error with the nearest sizes that work."""
    config, backbone = network.config, network.backbone
    side, scale = replace(config, size=size).side, 1 if config.stem_kernel is None else 2
    refusal = f"{config.backbone} cannot take images of {size} px"
    if (only := getattr(backbone, "only_side", None)) not in (None, side):
        raise CxrflowError(f"{refusal}, because it was exported for one size. Use {only} px.")
    # A library would drop the pixels that fill no patch, at the right and at the bottom.
    if side % (patch := _patch(backbone)) and size != config.size:
        sizes = " or ".join(map(str, _around(size, patch * scale)))
        raise CxrflowError(f"{refusal}. Use a multiple of {patch * scale}, such as {sizes}.")
    try:
        return attempt(size)
    except (CxrflowError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Models assert, index and reshape, each in its own way.
        valid = {config.size}
        near = _around(size, scale * (_COMMON_STRIDE if patch == 1 else patch))
        for other in {*near, *_around(size, config.size)} - {size, config.size}:
            with suppress(Exception):
                attempt(other)
                valid.add(other)
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        sizes = ", ".join(map(str, sorted(valid - {size})))
        fix = f"Sizes near it that work: {sizes}." if sizes else "Use features of kind pooled."
        raise CxrflowError(f"{refusal} ({cause}). {fix}") from error


def _patch(backbone: Any) -> int:
    """The side of a plain transformer's patches, or else 1."""
    strides = {stage["reduction"] for stage in backbone.feature_info}
    if len(strides) != 1:
        return 1
    if isinstance(backbone, Adapter):
        return backbone.patch or 1
    return 1 if is_convolutional(backbone) else int(strides.pop())


def _around(size: int, step: int) -> list[int]:
    below = (size - 1) // step * step
    return [multiple for multiple in (below, size // step * step + step) if multiple]
