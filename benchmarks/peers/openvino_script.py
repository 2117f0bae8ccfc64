"""OpenCV and OpenVINO, tuned for throughput, with models that were converted beforehand."""

import sys
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from benchmarks.peers.extraction import SIZES, main

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing reports on us.
import openvino as ov  # noqa: E402


def convert(backbones: list[str], folder: Path) -> None:
    """Save each model with its normalisation built in, so that it takes grey bytes."""
    import torch

    from benchmarks.peers.eager import normalised, pretrained

    class FromGrey(torch.nn.Module):
        def __init__(self, name: str) -> None:
            super().__init__()
            self.model = pretrained(name)

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            return self.model(normalised(pixels, self.model))

    for name in backbones:
        example = torch.zeros(1, SIZES[name], SIZES[name], dtype=torch.uint8)
        model = ov.convert_model(FromGrey(name).eval(), example_input=example)
        ov.save_model(model, folder / f"{name}.xml", compress_to_fp16=False)


def extract(paths: list[Path], options: Namespace) -> tuple[dict[str, np.ndarray], float]:
    cv2.setNumThreads(1)
    core, models, local = ov.Core(), {}, threading.local()
    precision = {"fp32": "f32", "bf16": "bf16"}[options.precision]
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": precision}
    for name in options.backbones:
        model = core.read_model(options.converted / f"{name}.xml")
        model.reshape([options.batch, SIZES[name], SIZES[name]])
        models[name] = core.compile_model(model, "CPU", settings)

    def run(start: int) -> list[np.ndarray]:
        if not hasattr(local, "requests"):
            local.requests = {name: model.create_infer_request() for name, model in models.items()}
        some = paths[start : start + options.batch]
        images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in some]
        images += images[:1] * (options.batch - len(some))
        pixels = {
            size: np.stack(
                [cv2.resize(i, (size, size), interpolation=cv2.INTER_AREA) for i in images]
            )
            for size in {SIZES[name] for name in models}
        }
        return [local.requests[name].infer(pixels[SIZES[name]])[0][: len(some)] for name in models]

    run(0)  # The first call can deadlock if two threads make it at once.
    started = time.perf_counter()
    with ThreadPoolExecutor(options.workers) as threads:
        parts = zip(*threads.map(run, range(0, len(paths), options.batch)), strict=True)
    features = dict(zip(models, map(np.concatenate, parts), strict=True))
    return features, time.perf_counter() - started


if __name__ == "__main__":
    main(extract)
