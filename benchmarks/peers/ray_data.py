"""Ray Data's recipe for batch inference: read, map, then `map_batches` on an actor pool."""

import io
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from benchmarks.peers.extraction import SIZES, main
from benchmarks.peers.pillow import read
from cxrflow.engine.cluster import embedded


def preprocess(row: dict[str, Any], sizes: set[int]) -> dict[str, Any]:
    pixels = read(io.BytesIO(row["bytes"]), sizes)
    return {"path": row["path"], **{str(size): pixels[size] for size in sizes}}


class Backbones:
    def __init__(self, names: list[str]) -> None:
        from benchmarks.peers.eager import pretrained

        self.models = {name: pretrained(name) for name in names}

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import torch

        from benchmarks.peers.eager import normalised

        result = {"path": batch["path"], "began": np.full(len(batch["path"]), time.time())}
        with torch.inference_mode():
            for name, model in self.models.items():
                pixels = torch.tensor(batch[str(SIZES[name])])
                result[name] = model(normalised(pixels, model)).numpy()
        return result


def extract(paths: list[Path], options: Namespace) -> tuple[dict[str, np.ndarray], float]:
    embedded.start()  # `ray.init` would be slower, and would ask which cloud it is on.
    files = ray.data.read_binary_files(str(paths[0].parent), include_paths=True)
    pixels = files.map(preprocess, fn_args=({SIZES[name] for name in options.backbones},))
    rows = pixels.map_batches(
        Backbones,
        fn_constructor_args=(options.backbones,),
        batch_size=options.batch,
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_cpus=0.5,  # A pool that held every core would leave none for reading.
    ).take_all()
    seconds = time.time() - min(row["began"] for row in rows)
    rows.sort(key=lambda row: row["path"])
    return {name: np.stack([row[name] for row in rows]) for name in options.backbones}, seconds


if __name__ == "__main__":
    main(extract)
