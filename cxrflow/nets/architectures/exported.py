"""A graph from torch.export, run by an interpreter that calls listed operators and nothing else.

A graph is JSON: the names of its `inputs`, its `nodes`, and its `outputs`. A node has a `target`,
`args`, `kwargs`, the names of its `results`, and the `layers` of the original module that it ends.
An argument is a plain value, a list, or a dict whose one key says what it is.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.architectures.operators import find_operator

DTYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64}
DTYPES |= {6: torch.half, 7: torch.float, 8: torch.double, 12: torch.bool, 13: torch.bfloat16}
"""By their numbers in torch.export's format, as are the other constants."""

_CONSTANTS: dict[str, Mapping[int, Any]] = {
    "scalar_type": DTYPES | {6: torch.float, 10: torch.cfloat, 13: torch.float},
    "layout": {7: torch.strided},
    "memory_format": {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format},
}


def _cond(holds: Any, then: Callable, otherwise: Callable, operands: Sequence[Any]) -> Any:
    return (then if holds else otherwise)(*operands)


def _with_gradients(enabled: bool, graph: Callable, *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled and torch.is_grad_enabled()):
        return graph(*operands)


_CONTROL: dict[str, Callable] = {
    "torch.ops.higher_order.cond": _cond,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_gradients,
    # The job chooses the precision, so the four settings before the graph are passed over.
    "torch.ops.higher_order.wrap_with_autocast": lambda *given: given[4](*given[5:]),
}


class _Exported(Adapter):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        super().__init__(nn.Identity(), architecture)
        self.batch, self.only_side = architecture["batch"], architecture["side"]
        self._graph = architecture["graph"]
        self.tensors = nn.Module()
        for number, (shape, dtype, is_parameter) in enumerate(architecture["tensors"]):
            tensor = torch.empty(shape, dtype=_CONSTANTS["scalar_type"][dtype])
            if is_parameter:
                self.tensors.register_parameter(str(number), nn.Parameter(tensor, False))
            else:
                self.tensors.register_buffer(str(number), tensor)
        # An empty layer stands for each of the module's own, so that hooks can read its output.
        for layer in (layer for node in self._graph["nodes"] for layer in node["layers"]):
            parent = self.model
            for name in layer.split("."):
                if not hasattr(parent, name):
                    parent.add_module(name, nn.Identity())
                parent = parent.get_submodule(name)

    def run(self, images: Tensor) -> Any:
        count = len(self._graph["inputs"]) - 1
        tensors = [getattr(self.tensors, str(number)) for number in range(count)]
        return self._interpret(self._graph, images.device, *tensors, images)

    def _interpret(self, graph: Mapping[str, Any], device: torch.device, *inputs: Any) -> list[Any]:
        values = dict(zip(graph["inputs"], inputs, strict=True))

        def read(argument: Any) -> Any:
            if isinstance(argument, list):
                return [read(item) for item in argument]
            if not isinstance(argument, dict):
                return argument
            [(kind, content)] = argument.items()
            if kind == "graph":
                return partial(self._interpret, content, device)
            if kind == "value":
                return values[content]
            return device if kind == "device" else _CONSTANTS[kind][content]

        for node in graph["nodes"]:
            function = _CONTROL.get(node["target"]) or find_operator(node["target"])
            keywords = {name: read(argument) for name, argument in node["kwargs"].items()}
            result = function(*read(node["args"]), **keywords)
            results = list(result) if isinstance(result, tuple | list) else [result]
            for layer in node["layers"]:
                results[0] = self.model.get_submodule(layer)(results[0])
            values.update(zip(node["results"], results, strict=False))
            for name in node["spent"]:
                del values[name]
        return read(graph["outputs"])


def create(architecture: Mapping[str, Any]) -> Adapter:
    """Its weights are yet to be filled in."""
    return _Exported(architecture).eval()
