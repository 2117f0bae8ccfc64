"""Trying a model out before it is stored, to refuse it early and to find its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.stages import Layer, choose_stages, mapping_layers
from cxrflow.nets.network import Network, create_backbone, dump_network, fill
from cxrflow.nets.runtime.parity import noisy_ramp, relative_error
from cxrflow.nets.specs import DescribedConfig
from cxrflow.usercode.files import user_traceback

_ROUNDING = 1e-4


def probed_weights(
    config: DescribedConfig, state: Mapping[str, Tensor], layers: Sequence[str] | None = None
) -> bytes:
    """The weights file of an adapter with this state. `layers` name its stages, if given."""
    check_finite(state, config.backbone, masks=True)
    backbone, size = create_backbone(config), config.size
    fill(backbone, state)
    ramp, prepare = torch.from_numpy(noisy_ramp(size)), Network(config, backbone).prepare
    # Dark and bright pictures too, so that both sides of a branch are likely to run.
    probes = [prepare(pixels) for pixels in (ramp, ramp // 8, 255 - ramp // 8)]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            first, again = backbone(probes[0]), backbone(probes[0])
            repeated = [images.expand(backbone.batch or 1, -1, -1, -1) for images in probes]
            found = mapping_layers(backbone, repeated)
            mixes_images = _mixes_images(backbone, probes, first)
    except CxrflowError:
        raise
    except Exception as error:
        raise CxrflowError(
            f"{config.backbone} failed on images of shape {tuple(probes[0].shape)}. "
            f"Check its size and channels.\n{user_traceback(error)}"
        ) from error
    if relative_error(again, first) > _ROUNDING:
        raise CxrflowError(
            f"{config.backbone} gives other features each time for one image, even after eval(). "
            "Turn off its masking or dropout."
        )
    stages = (
        choose_stages(found, size) if layers is None else _named(found, layers, config.backbone)
    )
    learned = {
        "stages": [{"module": stage.name, "reduction": stage.reduction(size)} for stage in stages],
        "mixes_images": mixes_images,
    }
    config = replace(config, architecture=config.architecture | learned)
    return dump_network(config, {f"backbone.{key}": tensor for key, tensor in state.items()})


def check_finite(state: Mapping[str, Tensor], source: str, masks: bool = False) -> None:
    """A fused ReLU turns NaN into zero, so the features would not show it. `masks` hold -inf."""
    totals = (tensor.sum() for tensor in state.values())
    if not all(total.isfinite() or (masks and total.isneginf()) for total in totals):
        raise CxrflowError(
            f"{source} holds weights that are not finite. Use an earlier checkpoint."
        )


def _mixes_images(backbone: Any, probes: Sequence[Tensor], alone: Tensor) -> bool:
    """Whether a neighbour in the batch reaches an image's features. NaN shows the least reach."""
    try:
        beside = backbone(torch.cat([probes[0], probes[0] * torch.nan]))[:1]
    except Exception:  # It takes one image only, or checks its input.
        return True
    return not relative_error(beside, alone) <= _ROUNDING


def _named(found: Sequence[Layer], layers: Sequence[str], name: str) -> list[Layer]:
    known = [layer.name.removeprefix("model.") for layer in found if "." in layer.name]
    if unknown := [layer for layer in layers if layer not in known]:
        raise CxrflowError(
            f"{name} has no layer {unknown[0]!r} that gives one feature map for every image. "
            f"Those that do end with: {', '.join(known[-12:]) or 'none'}."
        )
    return [layer for layer in found if layer.name in {f"model.{wanted}" for wanted in layers}]
