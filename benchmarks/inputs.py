"""Large inputs, made from a few real radiographs or from a seed."""

import struct
import sys
import zlib
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench
from cxrflow.locations import read_bytes

_SIDES = slice(16, 24)  # Where a PNG's header has its width and height.


def originals(bench: Bench) -> list[Path]:
    """The PNGs of 1024 px in the data, in a seeded order."""
    found = [
        path
        for path in sorted(bench.data.rglob("*.png"))
        if read_bytes(path, _SIDES.stop)[_SIDES] == struct.pack(">II", 1024, 1024)
    ]
    if not found:
        sys.exit(f"There is no PNG of 1024 px in {bench.data}. Give NIH radiographs as published.")
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def distinct_png(png: bytes, number: int) -> bytes:
    """A copy that differs in a text chunk, so that it has an id of its own and is computed."""
    chunk = b"tEXtn\0%d" % number
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png[:-12] + framed + png[-12:]


def pngs(bench: Bench, count: int) -> Path:
    """A folder of `count` distinct files."""

    def make(folder: Path) -> None:
        sources = originals(bench)
        for number in range(count):
            png = sources[number % len(sources)].read_bytes()
            (folder / f"{number:06}.png").write_bytes(distinct_png(png, number))

    return bench.kept(f"pngs-{count}", make)


def vectors(count: int, length: int) -> np.ndarray:
    """Float32 rows like a network's pooled features: correlated, and never negative."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((256, length)) * 0.4 / np.sqrt(np.arange(1, 257))[:, None]
    rows = rng.standard_normal((count, 256), np.float32) @ directions.astype(np.float32)
    rows += 0.5 * rng.standard_normal((count, length), np.float32) + 0.5
    return np.maximum(rows, 0)


def dictionary_and_signals(bench: Bench) -> tuple[np.ndarray, np.ndarray]:
    atoms, signals = np.split(
        vectors(bench.scaled(7_750) + bench.scaled(5_000), 2_048), [bench.scaled(7_750)]
    )
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True), signals
