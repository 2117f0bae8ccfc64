"""One convolution with its bias, shortcut and ReLU, run as a single operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cxrflow.nets import torch_private
from cxrflow.nets.runtime.tracing import Geometry

_FEWEST_ROWS = 8
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability().startswith("AVX")
)


@dataclass(frozen=True)
class Convolution:
    """relu(convolve(x, weight) + bias + shortcut) in `dtype`, with a channels-last result.

    The weight comes in `dtype` and the bias in float32. All but x and the weight are optional.
    With `in_place`, the result may overwrite the shortcut.
    """

    geometry: Geometry
    relu: bool
    dtype: torch.dtype
    in_place: bool = False

    def kernel(self, weight: Any, *, pack: bool) -> tuple[Callable[..., Tensor], Any]:
        """The fastest function of (x, weight, bias, shortcut), and the weight that it takes.

        `pack` says that the weight is a fixed tensor and that no gradient will be asked for.
        """
        shape = self.geometry
        if shape.kernel == shape.input_shape[2:] and shape.groups == 1 and not any(shape.padding):
            return self._product, weight
        if shape.device == "cuda" and pack and self.relu and shape.groups == 1:
            return self._by_cudnn, weight.contiguous(memory_format=torch.channels_last)
        if shape.device != "cpu" or not (_HAS_ONEDNN and torch.backends.mkldnn.enabled):
            return self._separately, weight
        if not pack:
            return self._differentiably, weight
        return self._by_onednn, torch_private.pack_weight(
            weight, shape.padding, shape.stride, shape.dilation, shape.groups, shape.input_shape
        )

    def _input(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous(memory_format=torch.channels_last)

    def _finish(self, y: Tensor, shortcut: Tensor | None) -> Tensor:
        y = y if shortcut is None else y.add_(shortcut)
        return y.relu_() if self.relu else y

    def _product(self, x: Tensor, weight: Tensor, bias: Any, shortcut: Any) -> Tensor:
        """A kernel as large as its input is a matrix product, which need not reorder weights."""
        order = (0, 1, 2, 3) if weight.is_contiguous() else (0, 2, 3, 1)
        rows, columns = (t.to(self.dtype).permute(order).flatten(1) for t in (x, weight))
        # Fewer rows would take as long, through another kernel that rounds in its own way.
        rows = F.pad(rows, (0, 0, 0, max(0, _FEWEST_ROWS - len(x))))
        y = F.linear(rows, columns, bias if bias is None else bias.to(self.dtype))[: len(x)]
        return self._finish(y[:, :, None, None], shortcut)

    def _separately(self, x: Tensor, weight: Tensor, bias: Any, shortcut: Any) -> Tensor:
        shape = self.geometry
        bias = bias if bias is None else bias.to(self.dtype)
        settings = (shape.stride, shape.padding, shape.dilation, shape.groups)
        with torch.autocast(
            shape.device, enabled=False
        ):  # which would override a float32 convolution
            return self._finish(F.conv2d(self._input(x), weight, bias, *settings), shortcut)

    def _by_cudnn(self, x: Tensor, weight: Tensor, bias: Any, shortcut: Any) -> Tensor:
        shape = self.geometry
        bias = bias if bias is None else bias.to(self.dtype)
        settings = (bias, shape.stride, shape.padding, shape.dilation, shape.groups)
        if shortcut is None:
            return torch.cudnn_convolution_relu(self._input(x), weight, *settings)
        x, shortcut = self._input(x), self._input(shortcut)
        return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, *settings)

    def _by_onednn(self, x: Tensor, weight: Tensor, bias: Any, shortcut: Any) -> Tensor:
        shape = self.geometry
        settings = (shape.padding, shape.stride, shape.dilation, shape.groups)
        x, activation = self._input(x), "relu" if self.relu else None
        if shortcut is None:
            return torch_private.convolve(x, weight, bias, *settings, activation or "none", [], "")
        bias = bias if bias is None else bias.to(self.dtype)  # this form takes no mixed types
        after: tuple = ("add", None, activation, [], None)
        shortcut, rest = self._input(shortcut), (weight, bias, *settings, *after)
        if self.in_place:
            return torch_private.convolve_add_in_place(shortcut, x, *rest)
        return torch_private.convolve_add(x, shortcut, *rest)

    def _differentiably(self, x: Tensor, weight: Tensor, bias: Any, shortcut: Any) -> Tensor:
        return _OneDnnWithGradients.apply(self._input(x), weight, bias, shortcut, self)


class _OneDnnWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, shortcut: Any, conv: Convolution
    ) -> Tensor:
        y = conv._by_onednn(x, weight, bias, shortcut)
        ctx.geometry = conv.geometry
        ctx.save_for_backward(x, weight, y if conv.relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        shape = ctx.geometry
        if y is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, y, 0)
        settings = (shape.stride, shape.padding, shape.dilation, False, [0, 0], shape.groups)
        gradients = torch.ops.aten.convolution_backward(
            gradient, x, weight, [len(weight)], *settings, ctx.needs_input_grad[:3]
        )
        wanted = zip((*gradients, gradient, None), ctx.needs_input_grad, strict=True)
        return tuple(result if needed else None for result, needed in wanted)
