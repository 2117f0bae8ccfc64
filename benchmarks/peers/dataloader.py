"""A PyTorch DataLoader loop in eager fp32."""

import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.peers.eager import Radiographs, normalised, pretrained
from benchmarks.peers.extraction import SIZES, main


@torch.inference_mode()
def extract(paths: list[Path], options: Namespace) -> tuple[dict[str, np.ndarray], float]:
    models = {name: pretrained(name) for name in options.backbones}
    started = time.perf_counter()
    images = Radiographs(paths, (SIZES[name] for name in models))
    parts: dict[str, list[np.ndarray]] = {name: [] for name in models}
    for pixels in DataLoader(images, options.batch, num_workers=options.workers):
        for name, model in models.items():
            parts[name].append(model(normalised(pixels[SIZES[name]], model)).numpy())
    return {name: np.concatenate(parts[name]) for name in models}, time.perf_counter() - started


if __name__ == "__main__":
    main(extract)
