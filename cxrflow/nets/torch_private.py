"""Every private name of torch that cxrflow uses. pyproject.toml admits only tested releases."""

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
