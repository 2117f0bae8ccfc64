"""Recording the tensor operations of one forward pass as a graph.

torch.fx's own tracer patches every module in the process while it runs, which breaks other
threads, and it stops at control flow. Watching a real pass at a fixed input shape does neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# What these return may be written to later, so each pass needs its own.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand)


@dataclass(frozen=True)
class Geometry:
    """A convolution's settings, each (height, width), and its input's shape and device."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    kernel: tuple[int, ...]
    input_shape: tuple[int, ...]
    device: str

    @property
    def output_size(self) -> list[int]:
        axes = (self.input_shape[2:], self.kernel, self.stride, self.padding, self.dilation)
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(*axes, strict=True)]


def record(forward: Callable[[Tensor], Tensor], example: Tensor, dtype: torch.dtype) -> fx.Graph:
    """The graph of `forward` for inputs shaped like `example`, with convolutions in `dtype`.

    Whatever depends neither on the input nor on a tensor that needs a gradient is computed now,
    and stands in the nodes' arguments as a tensor. Each node's `meta["shape"]` is that of its
    result. A convolution's node has the arguments (input, weight, bias) and `meta["geometry"]`.
    """
    recorder = _Recorder(example, dtype)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), recorder:
        result = forward(example)
    recorder.graph.output(recorder.nodes[result])
    return recorder.graph


def is_variable(argument: Any) -> bool:
    """Whether a node's argument can differ from one pass to the next."""
    return isinstance(argument, fx.Node) or getattr(argument, "requires_grad", False)


def compile_graph(graph: fx.Graph) -> Callable[[Tensor], Tensor]:
    """A function that runs `graph`, with the tensors in its arguments bound to it."""
    bound: list[Tensor] = []
    nodes = list(graph.nodes)

    def bind(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        bound.append(argument)
        with graph.inserting_before(nodes[1]):
            return graph.placeholder(f"tensor{len(bound)}")

    for node in nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), bind)
    forward = fx.GraphModule({}, graph).forward
    return lambda images: forward(images, *bound)


class _Recorder(TorchFunctionMode):
    def __init__(self, example: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.graph = fx.Graph()
        self.nodes = WeakIdKeyDictionary()
        self._track(example, self.graph.placeholder("images"))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d:
            return self._convolution(*args, **kwargs)
        result = func(*args, **kwargs)
        name = func.__name__
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor) and name != "__setitem__":
            return result
        inputs: Any = map_aggregate((args, kwargs), self._argument)
        leaves: list[Any] = []
        map_aggregate(inputs, leaves.append)
        if any(map(is_variable, leaves)) or func in _FACTORIES:
            if name == "__get__":
                node = self.graph.call_function(getattr, (*inputs[0], func.__self__.__name__))
            elif getattr(Tensor, name, None) is func:
                node = self.graph.call_method(name, *inputs)
            else:
                node = self.graph.call_function(func, *inputs)
            self._track(result, node)
        return result

    def _argument(self, value: Any) -> Any:
        return self.nodes.get(value, value) if isinstance(value, Tensor) else value

    def _track(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
            node.meta["shape"] = tuple(result.shape)
        elif isinstance(result, tuple | list):
            for position, item in enumerate(result):
                self._track(item, self.graph.call_method("__getitem__", (node, position)))

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """Record a convolution without computing it: only shapes steer a CNN's forward pass."""
        stride, padding, dilation = (
            (value, value) if isinstance(value, int) else tuple(value)
            for value in (stride, padding, dilation)
        )
        geometry = Geometry(
            stride, padding, dilation, groups, weight.shape[2:], input.shape, input.device.type
        )
        if min(geometry.output_size) < 1:
            raise RuntimeError("a convolution's kernel is larger than its input")
        shape = (len(input), *geometry.output_size, len(weight))
        result = input.new_zeros(shape, dtype=self.dtype).permute(0, 3, 1, 2)
        node = self.graph.call_function(F.conv2d, tuple(map(self._argument, (input, weight, bias))))
        node.meta["geometry"] = geometry
        self._track(result, node)
        return result
