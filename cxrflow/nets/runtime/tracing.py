"""Recording the tensor operations of one forward pass as a graph.

torch.fx's own tracer patches every module in the process while it runs, which breaks other
threads, and it stops at control flow on shapes. Watching a real pass at a fixed input shape does
neither. A pass that could take another path for other pixels is refused.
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

from cxrflow.errors import CxrflowError

# What these return may be written to later, so each pass needs its own.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand)
# Any other call that gives no tensor may hand a value to Python. `__get__` reads an attribute.
_METADATA = frozenset(
    {"__get__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride", "type"}
    | {"is_contiguous", "is_floating_point", "is_complex", "element_size", "get_device"}
    | {"sym_size", "sym_numel"}
)
# Otherwise values can decide a shape only by way of a mask or an integer.
_SHAPED_BY_FLOATS = frozenset({"unique", "unique_consecutive", "arange", "range"})


class Untraceable(BaseException):
    """No one graph stands for this forward pass. A network's own `except` must not swallow it."""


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


def record(
    forward: Callable[[Tensor], Tensor],
    example: Tensor,
    dtype: torch.dtype,
    *,
    gradients: bool = False,
) -> fx.Graph:
    """The graph of `forward` for inputs shaped like `example`, with convolutions in `dtype`.

    Whatever depends neither on the input nor on a tensor that needs a gradient is computed now,
    and stands in the nodes' arguments as a tensor. Each node's `meta["shape"]` is that of its
    result. A convolution's node has the arguments (input, weight, bias) and `meta["geometry"]`,
    and a linear layer's has the same arguments.

    Raises `Untraceable` if values could steer the pass, whichever way they do for `example`, or if
    `gradients` are wanted and the pass has rules of its own for them.
    """
    recorder = _Recorder(example, dtype, gradients)
    try:
        with torch.set_grad_enabled(gradients), torch.random.fork_rng(devices=[]), recorder:
            result = forward(example)
    except (CxrflowError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If the fault is the pass's own, it will show when run eagerly.
        raise Untraceable(f"recording it failed: {error}") from error
    if result not in recorder.nodes:
        raise Untraceable("its result was made out of the recorder's sight")
    recorder.graph.output(recorder.nodes[result])
    return recorder.graph


def is_variable(argument: Any) -> bool:
    """Whether a node's argument can differ from one pass to the next."""
    return isinstance(argument, fx.Node) or getattr(argument, "requires_grad", False)


def to_function(graph: fx.Graph) -> Callable[[Tensor], Tensor]:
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


def _linear_arguments(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple:
    return input, weight, bias


class _Recorder(TorchFunctionMode):
    def __init__(self, example: Tensor, dtype: torch.dtype, gradients: bool) -> None:
        super().__init__()
        self.dtype, self.gradients = dtype, gradients
        self.graph = fx.Graph()
        self.nodes = WeakIdKeyDictionary()
        self._track(example, self.graph.placeholder("images"))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            args, kwargs = _linear_arguments(*args, **kwargs), {}
        name, leaves = func.__name__.partition(".")[0], list[Any]()  # ATen's are name.overload.
        map_aggregate((args, kwargs), leaves.append)
        variables = [leaf for leaf in leaves if self._varies(leaf)]
        if variables:
            self._check_call(name, args, kwargs, variables)
        if func is F.conv2d:
            return self._convolution(*args, **kwargs)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor) and name != "__setitem__":
            if variables and name not in _METADATA:
                raise Untraceable(f"{name} reads a tensor's values")
        elif variables or func in _FACTORIES:
            inputs: Any = map_aggregate((args, kwargs), self._argument)
            if name == "__get__":
                node = self.graph.call_function(getattr, (*inputs[0], func.__self__.__name__))
            elif getattr(Tensor, name, None) is func:
                node = self.graph.call_method(name, *inputs)
            else:
                node = self.graph.call_function(func, *inputs)
            self._track(result, node)
        return result

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and is_variable(self._argument(value))

    def _check_call(self, name: str, args: tuple, kwargs: dict, variables: list[Tensor]) -> None:
        if name in _SHAPED_BY_FLOATS or not all(
            value.is_floating_point() or value.is_complex() for value in variables
        ):
            raise Untraceable(f"values may decide the shape or the path after {name}")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if in_place and args else kwargs.get("out")
        if written is not None and not self._varies(written):
            raise Untraceable(f"{name} writes into a tensor that was taken for fixed")
        if self.gradients and not torch.is_grad_enabled():
            raise Untraceable(f"{name} runs under no_grad or in an autograd function")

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
        if input.shape[1] != weight.shape[1] * groups:
            raise RuntimeError("a convolution's input has the wrong number of channels")
        if isinstance(padding, str):
            raise Untraceable("a convolution's padding is given by name")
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
