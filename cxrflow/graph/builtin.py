"""The steps that all models share: an image's metadata, its pixels, and a network's features."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from cxrflow.graph.step import Compute, FileStep, Step, Worker
from cxrflow.hashing import fingerprint
from cxrflow.imaging.formats import DECODER_VERSION, PREPROCESSING_VERSION, SIGNATURE_BYTES
from cxrflow.imaging.isolated import FULL_SIZE
from cxrflow.nets.named_code import NAMED_CODE, NamedCode
from cxrflow.nets.specs import Tap
from cxrflow.store import step_tables
from cxrflow.store.tables.arrays import ArrayColumn

KEPT_SIZE = 224
VERSIONS = {"decoder": DECODER_VERSION, "preprocessing": PREPROCESSING_VERSION}


def _load_metadata(worker: Worker) -> Compute:
    from cxrflow.imaging.signature import signature

    def compute(ids: list[str], inputs: list[Any]) -> dict[str, pa.Array]:
        rows = [
            {"image_id": image_id, "signature": signature(image.pixels[KEPT_SIZE])} | image.metadata
            for image_id, image in zip(ids, inputs[0], strict=True)
        ]
        table = pa.Table.from_pylist([row | VERSIONS for row in rows], step_tables.IMAGES.schema)
        return dict(zip(table.column_names, table.columns, strict=True))

    return compute


_SIGNATURE = ArrayColumn("signature", (SIGNATURE_BYTES,), "uint8")
IMAGES = FileStep(step_tables.IMAGES, _SIGNATURE, (), _load_metadata, KEPT_SIZE)


def pixels(size: int = KEPT_SIZE) -> Step:
    table = step_tables.pixels(fingerprint("pixels", size, PREPROCESSING_VERSION), size)
    column = ArrayColumn("pixels", (size, size), "uint8")
    return FileStep(table, column, (), partial(_load_pixels, size), size)


def _load_pixels(size: int, worker: Worker) -> Compute:
    return lambda ids, inputs: {"pixels": np.stack([image.pixels[size] for image in inputs[0]])}


def _load_originals(worker: Worker) -> Compute:
    def compute(ids: list[str], inputs: list[Any]) -> dict[str, Any]:
        images = [image.pixels[FULL_SIZE] for image in inputs[0]]
        return {"pixels": [p.tobytes() for p in images], "height": [len(p) for p in images]}

    return compute


def original_pixels(rows: pa.Table) -> list[np.ndarray]:
    """uint8 (height, width) for each row of ``ORIGINALS``."""
    return [
        np.frombuffer(pixels.as_buffer(), np.uint8).reshape(height.as_py(), -1).copy()
        for pixels, height in zip(rows["pixels"], rows["height"], strict=True)
    ]


_ORIGINALS = step_tables.originals(fingerprint("originals", PREPROCESSING_VERSION))
ORIGINALS = FileStep(_ORIGINALS, None, (), _load_originals, FULL_SIZE, stored=False)


def _load_paths(worker: Worker) -> Compute:
    return lambda ids, inputs: {}


PATHS = Step(step_tables.PATHS, None, (), _load_paths, stored=False)
"""A file of each image. The stage has these rows from its batch."""


def features_key(weights: str, tap: Tap, source: Step) -> str:
    where = {"pooled": None, "statistics": tap.stages, "map": tap.stride}[tap.kind]
    return fingerprint("features", source.name, weights, tap.kind, where)


def features(
    weights: str, tap: Tap, size: int, shape: tuple[int, ...], source: Step | None = None
) -> Step:
    source = source or pixels(size)
    key = features_key(weights, tap, source)
    if tap.kind == "map":
        table, column = step_tables.maps(key, shape), ArrayColumn("map", shape, "float16")
    else:
        table, column = step_tables.vectors(key, shape[0]), ArrayColumn("vector", shape)
    load = partial(_load_network, weights, tap, size, column.name, NAMED_CODE)
    return Step(table, column, (source,), load, uses_torch=True, is_network=True)


def _load_network(
    weights: str, tap: Tap, size: int, column: str, code: NamedCode, worker: Worker
) -> Compute:
    """``code`` is here to travel with the step: on arrival, it lets a worker build a module."""
    from cxrflow.nets.runtime.inference import Extractor

    path = worker.store.artifacts.path(weights)
    extractor = Extractor(path, tap, size, worker.device, worker.precision, worker.interactive)
    return lambda ids, inputs: {column: extractor(inputs[0])}
