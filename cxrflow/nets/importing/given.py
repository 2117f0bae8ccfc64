"""The weights file of what a user gave to `cxrflow.Backbone`."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cxrflow.errors import CxrflowError
from cxrflow.hashing import content_hash, fingerprint
from cxrflow.nets.architectures import modules
from cxrflow.nets.importing.probing import probed_weights
from cxrflow.nets.importing.pt2 import read_program
from cxrflow.nets.network import dump_tensors
from cxrflow.nets.specs import DescribedConfig, InputSettings

_USUAL_SIZE = 224


def capture(
    source: Any, name: str, given: InputSettings, method: str
) -> tuple[str, Callable[[], bytes]]:
    """The fingerprint of `source` as it is now, and a function that makes its weights file."""
    if isinstance(source, nn.Module):
        architecture = {"kind": "module", "code": name_code(source, name, method)}
        state, own = modules.stored_state(source), _declared_by(source)
    else:
        program = read_program(_exported_bytes(source), name)
        architecture, state = program.architecture, program.state
        try:
            own = InputSettings(**program.settings)
        except (TypeError, ValueError) as error:
            raise CxrflowError(f"cxrflow.json in {name} is not valid: {error}.") from error
        own = own.over(InputSettings(program.size, program.channels))
    try:
        settings = given.over(own)
        mean, std = settings.scaling()
    except ValueError as error:
        raise CxrflowError(f"The backbone {name}: {error}.") from None
    config = DescribedConfig(
        name, settings.size or _USUAL_SIZE, mean, std, architecture=architecture
    )
    key = fingerprint(content_hash(dump_tensors(state, vars(config))), settings.layers)
    return key, partial(probed_weights, config, state, settings.layers)


def name_code(source: Any, name: str, method: str) -> str | None:
    """Check what was given. A module's code may then run in this process and its workers."""
    if isinstance(source, str | Path | torch.export.ExportedProgram):
        return None
    if not isinstance(source, nn.Module):
        raise CxrflowError(
            f"The backbone {name} is a {type(source).__name__}. "
            "Give an instance of torch.nn.Module, or a program or file from torch.export."
        )
    if not callable(getattr(source, method, None)):
        raise CxrflowError(f"The module of {name} has no method {method!r}. Name one that it has.")
    return modules.name_code(source, name, method)


def _declared_by(module: nn.Module) -> InputSettings:
    """What a module says of its own input: by timm's config, and by its first convolution."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = 1 if first is not None and first.in_channels == 1 else 3
    published = getattr(module, "pretrained_cfg", None) or {}
    if len(published.get("mean", ())) != channels:
        return InputSettings(channels=channels)
    return InputSettings(published["input_size"][-1], channels, published["mean"], published["std"])


def _exported_bytes(source: Any) -> bytes:
    if isinstance(source, torch.export.ExportedProgram):
        torch.export.save(source, file := io.BytesIO())
        return file.getvalue()
    try:
        return Path(source).expanduser().read_bytes()
    except OSError as error:
        raise CxrflowError(f"Cannot read {source} ({error.strerror}). Check the path.") from error
