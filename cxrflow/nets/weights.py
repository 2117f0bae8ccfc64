"""Weights files: making one from pretrained weights, and reading a fine-tuned output layer."""

from pathlib import Path

import numpy as np
from safetensors import safe_open

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import canonical_name, read_config


def fetch_weights(backbone: str, file: Path | None = None) -> bytes:
    """A weights file for a timm name, `hf-hub:ID` or `hf:ID`, or for a timm checkpoint in `file`.

    This reads no path from `backbone` and runs no code, so the name may come from a store.
    """
    from cxrflow.nets.importing.pretrained import pretrained_weights  # torch takes seconds

    return pretrained_weights(canonical_name(backbone), file)


def folder_weights(name: str, folder: Path) -> bytes:
    """A weights file for the model that timm or transformers saved in `folder`."""
    from cxrflow.nets.importing.pretrained import repository_weights
    from cxrflow.nets.importing.repository import Repository

    return repository_weights(name, Repository(folder))


def output_layer(weights: Path) -> tuple[np.ndarray, np.ndarray]:
    """Float32 W (classes, d) and b (classes,), such that logits = pooled @ W.T + b."""
    config = read_config(weights)
    if config.classes is None:
        raise CxrflowError(
            f"{config.backbone} has no output layer, because it is not fine-tuned. "
            "Give the network a training schedule, or use a head that is fitted on its features."
        )
    with safe_open(weights, "numpy") as file:
        return file.get_tensor("output.weight"), file.get_tensor("output.bias")
