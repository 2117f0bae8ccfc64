"""All that an exported graph may call: arithmetic on tensors and sizes, which touches nothing else.

ATen also has operators that read and write files, print, or call Python, so none is allowed unless
it is listed.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from cxrflow.errors import CxrflowError

_ATEN = frozenset(
    """
    abs add addcdiv addcmul atan ceil clamp clamp_max clamp_min clip cos div erf exp expm1 floor
    floor_divide fmod frac lerp log log10 log1p log2 maximum minimum mul nan_to_num neg pow
    reciprocal remainder round rsqrt rsub sign sin sqrt square sub tan true_divide trunc

    __and__ __or__ bitwise_and bitwise_not bitwise_or eq ge gt isfinite isinf isnan le logical_and
    logical_not logical_or lt masked_fill ne where

    _log_softmax _safe_softmax _softmax celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu
    log_sigmoid log_softmax mish prelu relu relu6 selu sigmoid silu softmax softplus tanh threshold

    all amax amin any argmax argmin argsort cumsum linalg_norm linalg_vector_norm logsumexp max mean
    median min norm prod quantile sort std std_mean sum topk var var_mean

    _convolution addmm baddbmm bilinear bmm conv1d conv2d conv3d conv_transpose2d convolution einsum
    embedding linear matmul mm outer scaled_dot_product_attention tensordot

    _native_batch_norm_legit_no_training batch_norm group_norm instance_norm layer_norm
    native_group_norm native_layer_norm rms_norm alpha_dropout dropout feature_dropout

    _adaptive_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d
    adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
    max_pool2d_with_indices

    _upsample_bicubic2d_aa _upsample_bilinear2d_aa affine_grid_generator channel_shuffle col2im
    constant_pad_nd grid_sampler im2col pad pixel_shuffle pixel_unshuffle reflection_pad2d
    replication_pad2d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest2d

    _to_copy _unsafe_view alias broadcast_to cat chunk clone concat contiguous copy detach expand
    expand_as fill flatten flip gather index index_put index_select lift_fresh_copy meshgrid movedim
    narrow numpy_T mT permute repeat repeat_interleave reshape reshape_as roll select select_scatter
    slice slice_scatter split split_with_sizes squeeze stack swapaxes t tile to transpose tril triu
    type_as unbind unflatten unfold unsqueeze view view_as zero

    arange eye full full_like linspace new_full new_ones new_zeros ones ones_like scalar_tensor
    zeros zeros_like item sym_numel sym_size

    complex fft_fft2 fft_fftn fft_fftshift fft_ifft2 fft_irfft2 fft_irfftn fft_rfft2 fft_rfftn imag
    real view_as_complex view_as_real
    """.split()
)
_ON_SIZES: dict[str, Any] = {
    f"_operator.{name}": getattr(operator, name)
    for name in "add and_ eq floordiv ge gt le lt mod mul ne neg or_ sub truediv".split()
} | {"torch.sym_float": float, "torch.sym_max": max, "torch.sym_min": min, "math.trunc": int}
_PREFIX = "torch.ops.aten."


def find_operator(target: str) -> Callable:
    """The function behind the name that torch.export gives it."""
    if target in _ON_SIZES:
        return _ON_SIZES[target]
    name, _, overload = target.removeprefix(_PREFIX).partition(".")
    if target.startswith(_PREFIX) and _ATEN & {name, name.removesuffix("_")}:
        packet = getattr(torch.ops.aten, name, None)
        if packet is not None and overload in packet.overloads():
            return getattr(packet, overload)
    raise CxrflowError(
        f"The exported graph calls {target}, which is not among the operators that cxrflow runs. "
        "Give the module itself to cxrflow.Backbone."
    )
