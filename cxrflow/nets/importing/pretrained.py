"""Pretrained weights: by timm's name, from a checkpoint, or from a repository or its folder.

Only this module uses private names of timm. pyproject.toml admits only tested releases.
"""

import difflib
import inspect
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.architectures import timm_models
from cxrflow.nets.importing.hugging_face import transformers_weights
from cxrflow.nets.importing.probing import check_finite
from cxrflow.nets.importing.repository import Repository, quieten_hub
from cxrflow.nets.network import dump_network
from cxrflow.nets.specs import DescribedConfig, NetworkConfig

_SUPPLY_A_FILE = (
    'Supply a local file: --backbone {name}=FILE for extract, or weights = "FILE" on the '
    "recipe's network."
)
# The names under which timm's model files keep the function that renames a foreign checkpoint.
_RENAMERS = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")


def pretrained_weights(name: str, file: Path | None) -> bytes:
    """The weights file of a model in timm's registry, or of `hf-hub:ID` or `hf:ID`."""
    source, _, repository = name.partition(":")
    if source in ("hf", "hf-hub") and file is None:
        return repository_weights(name, Repository(repository))
    _check_known(name)
    backbone = _download(name) if file is None else _read(name, file)
    published = backbone.pretrained_cfg
    size = backbone.fixed_side or published["input_size"][-1]
    config = NetworkConfig(name, size, tuple(published["mean"]), tuple(published["std"]))
    return dump_network(config, backbone.state_dict(prefix="backbone."))


def repository_weights(name: str, repository: Repository) -> bytes:
    """The weights file of a model that timm or transformers saved."""
    described = repository.json("config.json")
    if "architecture" not in described:
        return transformers_weights(name, repository, described)
    architecture = str(described["architecture"])
    _check_known(architecture)
    arguments = {
        key: value
        for key, value in (described.get("model_args") or {}).items()
        if key != "num_classes" and not key.endswith("_rate")
    }
    usual: Any = timm.models.get_pretrained_cfg(architecture)
    published = usual.to_dict() | described.get("pretrained_cfg", described)
    channels, _, size = published["input_size"]
    side = arguments.get("img_size", size)
    side, channels = (
        side if isinstance(side, int) else side[-1],
        arguments.get("in_chans", channels),
    )
    backbone = timm_models.create(architecture, arguments | {"in_chans": channels}, side)
    _load(backbone, repository.tensors(), name, architecture)
    mean, std = (tuple(published[key]) for key in ("mean", "std"))
    if not len(mean) == len(std) == channels:
        raise CxrflowError(
            f"{name} takes {channels} channels, but its config has {len(mean)} means. "
            "Create it with timm, and give it to cxrflow.Backbone with its own scaling."
        )
    built = {"kind": "timm", "name": architecture, "arguments": backbone.made_by[1]}
    config = DescribedConfig(name, side, mean, std, architecture=built)
    return dump_network(config, backbone.state_dict(prefix="backbone."))


def _check_known(name: str) -> None:
    known = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known)
        fix = f"Did you mean {' or '.join(close)}?" if close else _other_forms(name)
        if Path(name).is_dir():
            fix = f"For the folder of that name, write ./{name}."
        raise CxrflowError(f"Unknown backbone {name!r}. {fix}")


def _other_forms(name: str) -> str:
    if name.startswith(("hf:", "hf-hub:")):
        return "A repository brings its own weights, so give no file with it."
    return "Give a timm name like resnet50, hf:ID, hf-hub:ID, ./FOLDER, FILE.pt2 or FILE.py:NAME."


def _download(name: str) -> Any:
    quieten_hub()
    try:
        return timm_models.create(name, pretrained=True)
    except Exception as error:  # the hub client, its HTTP library and timm share no error type
        raise CxrflowError(
            f"Could not download pretrained weights for {name} ({type(error).__name__}). "
            + _SUPPLY_A_FILE.format(name=name)
        ) from error


def _read(name: str, file: Path) -> Any:
    try:
        state = timm.models.load_state_dict(str(file), weights_only=True)
    except Exception as error:  # a damaged file can fail anywhere inside torch's reader
        raise CxrflowError(
            f"Could not read weights from {file} ({type(error).__name__}). "
            "Give the path of a .safetensors file or a torch state dict."
        ) from error
    backbone = timm_models.create(name)
    # A transformer that was trained at another size keeps its position embeddings as they are.
    own, saved = getattr(backbone, "pos_embed", None), state.get("pos_embed")
    if backbone.fixed_side and isinstance(own, Tensor) and saved is not None and saved.ndim == 3:
        grids = math.isqrt(own.shape[1]), math.isqrt(saved.shape[1])
        if grids[0] != grids[1]:
            backbone = timm_models.create(name, side=backbone.fixed_side // grids[0] * grids[1])
    _load(backbone, state, str(file), name)
    return backbone


def _load(backbone: Any, state: Mapping[str, Tensor], source: str, name: str) -> None:
    classifier = backbone.pretrained_cfg["classifier"] or ()
    unused = ("AuxLogits", *([classifier] if isinstance(classifier, str) else classifier))
    prefixes = tuple(f"{layer}." for layer in unused)
    wanted = backbone.state_dict()
    try:
        state = _renamed(dict(state), backbone)
        backbone.load_state_dict(
            {key: state[key] for key in state if key in wanted or not key.startswith(prefixes)}
        )
    except Exception as error:  # timm's renaming can fail anywhere on another model's tensors
        cause = str(error).splitlines()[:2][-1].strip()[:120] if str(error) else repr(error)
        raise CxrflowError(
            f"{source} does not fit {name} ({cause}). Name the backbone that it was saved from."
        ) from error
    check_finite(wanted, source)


def _renamed(state: dict[str, Tensor], backbone: Any) -> dict[str, Tensor]:
    model_file = vars(sys.modules[type(backbone).__module__])
    for renamer in filter(None, map(model_file.get, _RENAMERS)):
        takes_model = len(inspect.signature(renamer).parameters) > 1
        return renamer(state, backbone) if takes_model else renamer(state)
    return state
