"""A user's `nn.Module`. A store has its tensors and its code's fingerprint, but not its code."""

import copy
import io
import pickle
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures.adapter import Adapter
from cxrflow.nets.named_code import NAMED_CODE
from cxrflow.usercode.fingerprints import CORE_LIBRARIES, code_text, fingerprint_code
from cxrflow.usercode.snapshots import snapshot


def name_code(module: nn.Module, name: str, method: str) -> str:
    """Let this process and its workers run the module's code as it is now. Gives its fingerprint.

    The values in its state dict are left out of both, so any weights can be loaded into it.
    """
    state = module.state_dict(keep_vars=True)
    if odd := [key for key, value in state.items() if type(value) not in (Tensor, nn.Parameter)]:
        raise CxrflowError(
            f"{odd[0]} of {name} is a {type(state[odd[0]]).__name__}, not a plain tensor. "
            "Run a lazy module once first, and give a quantised one in floating point."
        )
    slots = {
        id(tensor): (key, tuple(tensor.shape), _stored_type(tensor), type(tensor) is nn.Parameter)
        for key, tensor in state.items()
    }
    code, modules = fingerprint_code((module, method), lambda v: slots.get(id(v)) or _stand_in(v))
    if code not in NAMED_CODE:
        try:
            NAMED_CODE[code] = snapshot(
                (module, method), modules, lambda value: slots.get(id(value))
            )
        except Exception as error:  # Any object may refuse in its own way.
            raise CxrflowError(
                f"{name} cannot be copied to workers ({error}). Give an eager module that pickle "
                "can save, or a file from torch.export."
            ) from error
    return code


def _stored_type(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype


def stored_state(module: nn.Module) -> dict[str, Tensor]:
    """The state dict as its adapter has it."""
    state = module.state_dict(prefix="model.")
    return {key: tensor.to("cpu", _stored_type(tensor)) for key, tensor in state.items()}


def _stand_in(value: Any) -> Any:
    """Less what differs between two processes or two releases of torch."""
    if isinstance(value, Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return tuple(value.shape), str(value.dtype), data
    if not isinstance(value, nn.Module):
        return value
    attributes = [
        (key, tuple(found.values()) if "hook" in key and isinstance(found, dict) else found)
        for key, found in sorted(vars(value).items())
        if key != "training"
        and not (key[0] == "_" and (found is None or (isinstance(found, dict | set) and not found)))
    ]
    # An installed package's layers may change with its next release.
    methods = [
        code_text(member.__code__)
        for kind in type(value).__mro__
        if kind.__module__.partition(".")[0] not in CORE_LIBRARIES
        for _, member in sorted(vars(kind).items())
        if isinstance(member, FunctionType)
    ]
    return type(value), *attributes, *methods


class _WithTensors(pickle.Unpickler):
    """Gives a snapshot these tensors for its state dict, and empty ones for the rest."""

    def __init__(self, data: bytes, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._made = dict(tensors)  # Tied weights stay tied.

    def persistent_load(self, slot: Any) -> Tensor:
        key, shape, dtype, is_parameter = slot
        if key not in self._made:
            tensor = torch.empty(shape, dtype=dtype)
            self._made[key] = nn.Parameter(tensor, False) if is_parameter else tensor
        return self._made[key]


class _Module(Adapter):
    _marker: Tensor

    def __init__(self, architecture: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        module, method = _WithTensors(NAMED_CODE[architecture["code"]], tensors).load()
        super().__init__(module, architecture, method)
        self._architecture = architecture
        self.register_buffer("_marker", torch.empty(0), persistent=False)  # It shows the device.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Module":
        """In a plain copy, closures and globals would still lead to the original's layers."""
        tensors = copy.deepcopy(self.model.state_dict(keep_vars=True), memo)
        return _Module(self._architecture, tensors).to(self._marker).train(self.training)


def create(name: str, architecture: Mapping[str, Any]) -> Adapter:
    """Its weights are yet to be filled in."""
    if architecture["code"] not in NAMED_CODE:
        raise CxrflowError(
            f"The backbone {name} is Python code, which a store never holds or runs. Name it with "
            "--code FILE.py:NAME, or in Python create its cxrflow.Backbone first. If you did, the "
            "code has changed since these weights were stored: restore it, or train again."
        )
    return _Module(architecture, {}).to("cpu", torch.float32).eval()
