"""The state of a fine-tuning between two epochs, as safetensors with a JSON header."""

import json
from dataclasses import asdict, dataclass
from typing import Self

import safetensors.torch
from torch import Tensor

from cxrflow.errors import CxrflowError
from cxrflow.nets.network import dump_tensors
from cxrflow.nets.specs import METADATA_KEY, Epoch


@dataclass(frozen=True)
class Checkpoint:
    """`network` and `best` hold only what may differ from the base; `optimizer` is by parameter."""

    settings: str
    history: list[Epoch]
    network: dict[str, Tensor]
    best: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]

    def dump(self) -> bytes:
        groups = {"network": self.network, "best": self.best}
        groups |= {str(position): state for position, state in self.optimizer.items()}
        tensors = {
            f"{group}/{name}": tensor
            for group, state in groups.items()
            for name, tensor in state.items()
        }
        history = [asdict(epoch) for epoch in self.history]
        return dump_tensors(tensors, {"settings": self.settings, "history": history})

    @classmethod
    def load(cls, data: bytes) -> Self:
        groups: dict[str, dict[str, Tensor]] = {}
        try:
            for key, tensor in safetensors.torch.load(data).items():
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = tensor
            # safetensors reads metadata from files only. Its header is a length and then JSON.
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            description = json.loads(header["__metadata__"][METADATA_KEY])
            history = [Epoch(**fields) for fields in description["history"]]
            network, best = groups.pop("network"), groups.pop("best", {})
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise CxrflowError(
                f"This is not a whole fine-tuning checkpoint ({error}). Delete it and train again."
            ) from error
        optimizer = {int(position): state for position, state in groups.items()}
        return cls(description["settings"], history, network, best, optimizer)
