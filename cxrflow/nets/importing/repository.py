"""The files of a model on the Hugging Face hub or in a folder, read as data alone."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from cxrflow.errors import CxrflowError

_SHARD = re.compile(r"[\w.-]+\.safetensors")


def quieten_hub() -> None:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    huggingface_hub.utils.disable_progress_bars()
    for library in ("huggingface_hub", "timm"):
        logging.getLogger(library).setLevel(logging.ERROR)


@dataclass(frozen=True)
class Repository:
    place: str | Path
    """`OWNER/NAME` or `OWNER/NAME@REVISION` on the hub, or a folder."""

    def json(self, name: str) -> dict[str, Any]:
        _, path = self._first(name)
        try:
            return dict(json.loads(path.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError) as error:
            raise CxrflowError(f"{name} of {self.place} is not a JSON object: {error}.") from error

    def tensors(self) -> dict[str, Tensor]:
        name, path = self._first(
            "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
        )
        try:
            if name.endswith(".bin"):
                return dict(torch.load(path, "cpu", weights_only=True))
            shards = (
                set(self.json(name)["weight_map"].values()) if name.endswith(".json") else {name}
            )
            if not all(map(_SHARD.fullmatch, shards)):
                raise ValueError("a shard lies elsewhere")
            files = [safetensors.torch.load_file(self._first(shard)[1]) for shard in sorted(shards)]
            return {key: tensor for file in files for key, tensor in file.items()}
        except CxrflowError:
            raise
        except Exception as error:  # a damaged file can fail anywhere inside its reader
            raise CxrflowError(
                f"Could not read plain tensors from {name} of {self.place} "
                f"({type(error).__name__}). Download it again, or save it as safetensors."
            ) from error

    def _first(self, *names: str) -> tuple[str, Path]:
        if isinstance(self.place, Path):
            for name in names:
                if (self.place / name).is_file():
                    return name, self.place / name
            raise CxrflowError(
                f"{self.place} has no {names[0]}. Give a folder that holds what save_pretrained "
                "writes, for the model and for its image processor."
            )
        quieten_hub()
        repository, _, revision = self.place.partition("@")
        for name in names:
            try:
                found = huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
                return name, Path(found)
            except Exception as error:  # the hub client and its HTTP library share no error type
                cause = type(error).__name__
        raise CxrflowError(
            f"Could not download {names[0]} of {self.place} ({cause}). Check the name, log in if "
            "the model is gated, or download its files and give their folder as the backbone."
        )
