"""Reading the JSON and the raw tensors of a file from `torch.export.save`.

`torch.export.load` unpickles parts of the file and evaluates others, so it is never called.
"""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.exported import DTYPES

_CHECKS = ("torch.ops.aten._assert_", "torch.ops.aten.sym_constrain_range")
_PLAIN = ("int", "ints", "float", "floats", "bool", "bools", "string", "strings", "int_lists")
_NAMES = ("parameter_name", "buffer_name", "tensor_constant_name")
_POSITIONAL = 1


@dataclass(frozen=True)
class Program:
    architecture: dict[str, Any]
    state: dict[str, Tensor]
    channels: int
    size: int
    """The side of the example that it was exported with."""
    settings: dict[str, Any]
    """From the extra file `cxrflow.json`."""


def read_program(data: bytes, name: str) -> Program:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = {
                member.partition("/")[2]: archive.read(member) for member in archive.namelist()
            }
        return _program(parts, name)
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CxrflowError(
            f"{name} is not a graph that cxrflow can read ({type(error).__name__}: {error}). Save "
            "it with torch.export.save in torch 2.9 or later. TorchScript and pickles can hold "
            "code, and are never loaded."
        ) from error


def _program(parts: Mapping[str, bytes], name: str) -> Program:
    module = json.loads(parts["models/model.json"])["graph_module"]
    payloads = {
        key: (folder, payload)
        for folder in ("weights", "constants")
        for key, payload in json.loads(parts[f"data/{folder}/model_{folder}_config.json"])[
            "config"
        ].items()
    }
    *held, given = module["signature"]["input_specs"]
    graph = _graph(module["graph"])
    sizes = module["graph"]["tensor_values"].get(graph["inputs"][-1], {}).get("sizes", [])
    if "user_input" not in given or any("user_input" in spec for spec in held) or len(sizes) != 4:
        raise CxrflowError(f"{name} must take one input, of images (n, c, h, w). Export it so.")
    batch, channels, height, width = (size.get("as_int") for size in sizes)
    if height != width or channels not in (1, 3):
        raise CxrflowError(
            f"{name} takes {channels} channels of {height} x {width} px. "
            "Export it for square images of one channel or three."
        )
    state, tensors = {}, []
    for number, spec in enumerate(held):
        [(kind, fields)] = spec.items()
        [key] = [fields[field] for field in _NAMES if field in fields]
        folder, payload = payloads[key]
        if payload["use_pickle"]:
            raise ValueError(f"{key} is pickled")
        tensor = _tensor(parts[f"data/{folder}/{payload['path_name']}"], payload["tensor_meta"])
        state[f"tensors.{number}"] = tensor
        tensors.append([list(tensor.shape), payload["tensor_meta"]["dtype"], kind == "parameter"])
    # A graph that was made functional returns what it changed, before its own results.
    [first, *_] = (
        n for n, s in enumerate(module["signature"]["output_specs"]) if "user_output" in s
    )
    graph["outputs"] = graph["outputs"][first : first + 1]
    _mark_layers(graph, module["graph"])
    architecture = {"kind": "exported", "graph": graph, "tensors": tensors}
    return Program(
        architecture | {"batch": batch, "side": height},
        state,
        channels,
        height or sizes[2]["as_expr"]["hint"]["as_int"],
        json.loads(parts.get("extra/cxrflow.json", "{}")),
    )


def _tensor(data: bytes, meta: Mapping[str, Any]) -> Tensor:
    sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
    dtype = DTYPES[meta["dtype"]]
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensor.float() if dtype in (torch.half, torch.bfloat16) else tensor


def _calls(graph: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [node for node in graph["nodes"] if not node["target"].startswith(_CHECKS)]


def _graph(graph: Mapping[str, Any]) -> dict[str, Any]:
    nodes = [_node(node) for node in _calls(graph)]
    outputs = [_argument(output) for output in graph["outputs"]]
    needed = set(_names(outputs))
    for node in reversed(nodes):  # A value is dropped after its last use, to free its memory.
        node["spent"] = sorted(set(_names([node["args"], *node["kwargs"].values()])) - needed)
        needed.update(node["spent"])
    inputs = [next(_names(_argument(given)), "") for given in graph["inputs"]]
    return {"inputs": inputs, "nodes": nodes, "outputs": outputs}


def _node(node: Mapping[str, Any]) -> dict[str, Any]:
    args, kwargs = [], {}
    for given in node["inputs"]:
        argument = _argument(given["arg"])
        if given["name"] in ("training", "train") and argument is True:
            raise CxrflowError(
                f"The graph was exported in training mode ({node['target']}), so an image's "
                "features would vary. Call eval() on the module, and export it again."
            )
        if given["kind"] == _POSITIONAL:
            args.append(argument)
        else:
            kwargs[given["name"]] = argument
    outputs = [_argument(output) for output in node["outputs"]]
    flat = outputs[0] if len(outputs) == 1 and isinstance(outputs[0], list) else outputs
    results = [next(_names(output), "") for output in flat]
    return {
        "target": node["target"],
        "args": args,
        "kwargs": kwargs,
        "results": results,
        "layers": [],
    }


def _argument(argument: Mapping[str, Any]) -> Any:
    [(key, content)] = argument.items()
    kind = key.removeprefix("as_")
    if kind in ("float", "floats"):  # Infinity and NaN are written as text.
        return float(content) if kind == "float" else [float(item) for item in content]
    if kind in _PLAIN:
        return content
    if kind == "none":
        return None
    if kind == "name":
        return {"value": content}
    if kind in ("tensor", "optional_tensor", "sym_int", "sym_float", "sym_bool"):
        return _argument(content)
    if kind in ("tensors", "optional_tensors", "sym_ints", "sym_floats", "sym_bools"):
        return [_argument(item) for item in content]
    if kind == "graph":
        return {"graph": _graph(content["graph"])}
    if kind in ("device", "scalar_type", "layout", "memory_format"):
        return {kind: None if kind == "device" else content}
    raise ValueError(f"an argument is of kind {kind}")


def _names(argument: Any) -> Iterator[str]:
    if isinstance(argument, list):
        for item in argument:
            yield from _names(item)
    elif isinstance(argument, dict) and "value" in argument:
        yield argument["value"]


def _mark_layers(graph: dict[str, Any], original: Mapping[str, Any]) -> None:
    """Name each layer of the module on the last node that it ran, inner layers first."""
    ended = {""}
    for node, source in reversed(list(zip(graph["nodes"], _calls(original), strict=True))):
        stack = source["metadata"].get("nn_module_stack", "").split(";")
        for layer in reversed([entry.split(",")[1] for entry in stack if "," in entry]):
            if layer not in ended and not layer.startswith("_"):
                node["layers"].append(layer)
                ended.add(layer)
