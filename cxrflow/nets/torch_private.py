"""Every private name of torch that cxrflow uses. pyproject.toml admits only tested releases."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm
cpu_has_bf16 = torch.cpu._is_avx512_bf16_supported

# oneDNN's convolution with a shortcut and an activation fused in. Not every build has oneDNN.
if torch.backends.mkldnn.is_available():
    pack_weight = torch.ops.mkldnn._reorder_convolution_weight
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    convolve_add = torch.ops.mkldnn._convolution_pointwise.binary
    convolve_add_in_place = torch.ops.mkldnn._convolution_pointwise_.binary


class KeepsLayout(torch.nn.Module):
    """Its tensors stay in the default layout, whichever one `to` is asked for."""

    def _apply(self, fn: Callable, recurse: bool = True) -> Any:
        return super()._apply(lambda t: fn(t).to(memory_format=torch.contiguous_format), recurse)
