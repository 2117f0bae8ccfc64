"""Time ResNet-50 extraction beside a plain PyTorch loop: same files, same cores, same run.

    python benchmarks/extraction.py FOLDER_OF_1024_PX_PNGS

Each side is a whole process, so start-up counts. Weights are downloaded beforehand.
"""

import argparse
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from machine import describe_machine

import cxrflow

BACKBONE = "resnet50"


def multiply(originals: list[Path], folder: Path, count: int) -> list[Path]:
    """Copies that differ in a text chunk, so that each has an id of its own and is computed."""
    folder.mkdir()
    paths = [folder / f"{number:06}.png" for number in range(count)]
    for number, path in enumerate(paths):
        png, chunk = originals[number % len(originals)].read_bytes(), b"tEXtn\0%06d" % number
        framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(png[:-12] + framed + png[-12:])
    return paths


def timed(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=2_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        paths = multiply(sorted(options.folder.glob("*.png")), work / "images", options.images)
        cxrflow.open(work / "warm-up", progress=False).extract(paths[0], backbone=BACKBONE)

        loop = Path(__file__).with_name("dataloader_loop.py")
        peer = timed(loop, work / "images", work / "peer.npy")
        expected = np.load(work / "peer.npy")
        print(describe_machine())
        print(f"DataLoader loop, eager fp32: {peer:.1f} s, {len(paths) / peer:.1f} images/s")
        for engine in ("auto", "ray"):
            command = ["extract", work / "images", "--backbone", BACKBONE, "--engine", engine]
            ours = timed("-m", "cxrflow", *command, "--store", work / engine)
            store = cxrflow.open(work / engine)
            ids = store.query("select image_id from files order by path")[0].to_pylist()
            features = store.features(BACKBONE, ids)
            norms = np.linalg.norm(features, axis=1) * np.linalg.norm(expected, axis=1)
            cosine = ((features * expected).sum(axis=1) / norms).min()
            print(
                f"cxrflow --engine {engine}: {ours:.1f} s, {len(paths) / ours:.1f} images/s, "
                f"{peer / ours:.2f}x; least cosine to the loop {cosine:.5f}"
            )
            if cosine < 0.999:
                sys.exit("The features do not agree.")


if __name__ == "__main__":
    main()
