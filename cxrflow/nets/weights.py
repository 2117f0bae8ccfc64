"""Weights files: making one from pretrained weights, and reading a fine-tuned output layer."""

from pathlib import Path

import numpy as np
from safetensors import safe_open

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import canonical_name, read_config


def fetch_weights(backbone: str, file: Path | None = None) -> bytes:
    """A weights file for a timm CNN: its published weights, or those in a local checkpoint."""
    from cxrflow.nets.pretrained import pretrained_weights  # imports torch, which takes seconds

    return pretrained_weights(canonical_name(backbone), file)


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
