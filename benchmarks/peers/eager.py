"""timm models and a dataset, as any PyTorch script has them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor

from benchmarks.peers.pillow import read


def pretrained(backbone: str) -> Any:
    return timm.create_model(f"{backbone}.tv_in1k", pretrained=True, num_classes=0).eval()


def normalised(pixels: Tensor, model: Any) -> Tensor:
    mean, std = (model.pretrained_cfg[key] for key in ("mean", "std"))
    grey = pixels.float() / 255
    return torch.stack([(grey - m) / s for m, s in zip(mean, std, strict=True)], 1)


class Radiographs(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], sizes: Iterable[int]) -> None:
        self.paths, self.sizes = paths, set(sizes)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[int, np.ndarray]:
        return read(self.paths[index], self.sizes)
