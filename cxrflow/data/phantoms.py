"""Synthetic chest radiographs with planted findings, for the demo and for tests.

Positions are in body coordinates: x runs to the picture's right and y downwards, each from about
-1 to 1. Brightness runs from 0 (air) to 1.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cxrflow.errors import CxrflowError

FINDINGS = ("normal", "opacity", "effusion")
SIZE = 256

_ANATOMY, _EXPOSURE, _FINDING, _CLASS, _VISITS = range(5)

DEMO_DATASET = "synthetic-phantoms"


def write_phantoms(folder: Path, patients: int = 60, seed: int = 0) -> None:
    """Write 1 to 3 PNGs a patient into a folder per finding, keeping files that are there."""
    if patients < 1 or seed < 0:
        raise CxrflowError(
            f"Phantoms need 1 patient or more and a seed of 0 or more, not {patients} and {seed}."
        )
    for patient in range(1, patients + 1):
        # Each run of three patients has every finding, in shuffled order. Names ignore the seed,
        # so one name can never turn up in two class folders.
        run, place = divmod(patient - 1, len(FINDINGS))
        finding = FINDINGS[_random(_CLASS, run).permutation(len(FINDINGS))[place]]
        for visit in range(_random(_VISITS, patient).integers(1, 4)):
            path = folder / finding / f"{patient:08d}_{visit:03d}.png"
            if not path.exists():
                _write(draw_phantom(patient, visit, finding, seed), path)


def draw_phantom(
    patient: int, visit: int = 0, finding: str = "normal", seed: int = 0
) -> np.ndarray:
    """One radiograph, uint8 (256, 256). The finding changes only the pixels in `lung_mask`."""
    if finding not in FINDINGS:
        raise CxrflowError(f"Unknown finding {finding!r}. Choose from: {', '.join(FINDINGS)}.")
    exposure = _random(_EXPOSURE, seed, patient, visit)
    chest = _chest(_random(_ANATOMY, seed, patient), exposure)
    filled = _plant(finding, chest, _random(_FINDING, seed, patient, visit))
    picture = chest.tissue + 0.5 * chest.lungs * filled
    picture += chest.bones * (1 - picture)
    picture = np.clip(picture, 0, 1) ** exposure.uniform(0.85, 1.2) * exposure.uniform(0.9, 1.05)
    picture += 0.03 + 0.012 * exposure.standard_normal(picture.shape, np.float32)
    return np.clip(picture * 255, 0, 255).astype(np.uint8)


def lung_mask(patient: int, visit: int = 0, seed: int = 0) -> np.ndarray:
    """Where the lungs show in that radiograph, bool (256, 256)."""
    exposure = _random(_EXPOSURE, seed, patient, visit)
    return _chest(_random(_ANATOMY, seed, patient), exposure).lungs > 0


@dataclass(frozen=True)
class _Chest:
    """Maps (256, 256) of a healthy chest."""

    x: np.ndarray
    y: np.ndarray
    lungs: np.ndarray
    tissue: np.ndarray
    bones: np.ndarray


def _chest(anatomy: np.random.Generator, exposure: np.random.Generator) -> _Chest:
    x, y = _pose(exposure)
    vary = anatomy.uniform
    x, y = x / vary(0.9, 1.06), y / vary(0.92, 1.04)
    x = x + vary(-0.035, 0.035) * np.sin(3 * y + vary(0, 6))  # a curve of the spine
    out = np.abs(x)

    shoulders = _ramp(y + 0.92 - 0.3 * out, 0.07)
    flank = vary(0.84, 0.95) + 0.5 * _ramp(-0.5 - y, 0.25)
    body = np.maximum(shoulders * _ramp(flank - out, 0.09), _ramp(vary(0.2, 0.27) - out, 0.06))
    tissue = body * (vary(0.42, 0.52) - 0.2 * out**2 + 0.2 * _ramp(y - 0.5, 0.4))
    tissue += body * 0.17 * _ramp(0.25 - out, 0.3)

    cage = 1 - (out / 0.76) ** 2 * np.sqrt(out / 0.76) - (np.maximum(0.3 - y, 0) / 1.12) ** 3
    base = vary(0.43, 0.53) + exposure.uniform(-0.05, 0.05)  # a breath lowers the diaphragm
    dome = base + 0.04 * np.sign(x) + vary(1.0, 1.5) * (out - 0.36) ** 2
    heart = _oval(x - vary(0.08, 0.14) - 0.18 * (y - 0.3), y - 0.33, vary(0.26, 0.35), 0.36, 0.14)
    arch = _oval(x - 0.08, y + vary(0.24, 0.32), 0.12, 0.11, 0.4)
    middle = _ramp(out - vary(0.09, 0.12) - 0.25 * np.maximum(-0.55 - y, 0), 0.05)
    lungs = _ramp(cage - 0.08, 0.13) * _ramp(dome - y, 0.03) * middle * (1 - heart) * (1 - arch)

    hila = np.exp(-((out - 0.2) ** 2 / 0.03 + y**2 / 0.09))
    vessels = _ramp(0.1 - np.abs(_clouds(exposure, 22)), 0.3)
    air = vary(0.1, 0.16) + 0.17 * hila + vessels * (0.04 + 0.17 * hila) + 0.1 * (1 - cage) ** 2
    tissue += lungs * (air - tissue) + 0.07 * heart + 0.018 * body * _clouds(exposure, 7)
    tissue -= 0.2 * _ramp(0.03 - out, 0.025) * _ramp(-0.25 - y, 0.12)  # trachea
    gas = exposure.uniform(0.03, 0.25) * _oval(x - 0.38, y - base - 0.22, 0.14, 0.08, 0.7)
    return _Chest(x, y, lungs, tissue - gas, _bones(out, y, cage, lungs, anatomy) * body)


def _bones(
    out: np.ndarray, y: np.ndarray, cage: np.ndarray, lungs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Ribs, spine, clavicles and shoulders; `out` is the distance from the midline."""
    vary = rng.uniform
    pitch, phase = vary(36, 44), vary(0, 6)
    behind = _ramp(np.sin(pitch * (y - vary(0.7, 1.0) * (out - 0.22) ** 2) + phase) - 0.3, 0.45)
    in_front = _ramp(np.sin(0.8 * pitch * (y + 0.75 * out**2) + phase) - 0.45, 0.5)
    ribs = (vary(0.11, 0.16) * behind + 0.06 * in_front * _ramp(out - 0.35, 0.15)) * (
        _ramp(cage + 0.06, 0.08) * (0.45 + 0.55 * lungs) * _ramp(0.85 - y, 0.25)
    )
    wall = 0.13 * _ramp(0.05 - np.abs(cage), 0.09) * _ramp(out - 0.2, 0.1)
    spine = _ramp(0.075 - out, 0.025) * (0.1 + 0.12 * _ramp(np.sin(1.4 * pitch * y) + 0.75, 0.4))
    line = y + vary(0.5, 0.56) + vary(0.2, 0.34) * out - 0.02 * np.sin(9 * out)
    clavicles = _ramp(0.028 - np.abs(line), 0.016) * _ramp(0.37 - np.abs(out - 0.47), 0.03)
    shoulders = _oval(out - 0.95, y + 0.52, 0.12, 0.13, 0.3)
    return ribs + wall + spine + 0.24 * clavicles + 0.2 * shoulders


def _plant(finding: str, chest: _Chest, rng: np.random.Generator) -> np.ndarray:
    """How far the finding fills the lungs at each pixel, from 0 to 1."""
    x, y = chest.x, chest.y
    filled = np.zeros_like(x)
    first = int(rng.choice([-1, 1]))
    if finding == "opacity":
        for side in (first, -first, first)[: rng.integers(2, 4)]:
            across, down = side * rng.uniform(0.36, 0.5), rng.uniform(-0.38, 0.08)
            radius = rng.uniform(0.12, 0.17)
            filled = np.maximum(filled, _oval(x - across, y - down, radius, radius, 0.5))
        filled *= np.clip(0.85 + 0.17 * _clouds(rng, 40), 0, 1)
    elif finding == "effusion":
        for side, level in ((first, rng.uniform(-0.05, 0.12)), (-first, rng.uniform(0.15, 0.4))):
            meniscus = level - 1.3 * np.maximum(np.abs(x) - 0.35, 0) ** 2
            filled += 0.85 * _ramp(y - meniscus, 0.05) * (side * x > 0)
    return filled


def _pose(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The body coordinates of each pixel, for a patient who never stands quite the same way."""
    steps = np.linspace(-1, 1, SIZE, dtype=np.float32) / rng.uniform(0.88, 1.03)
    across, down = steps[None] - rng.uniform(-0.06, 0.06), steps[:, None] - rng.uniform(-0.05, 0.05)
    tilt = rng.uniform(-0.06, 0.06)
    return across + tilt * down, down - tilt * across


def _ramp(depth: np.ndarray, width: float) -> np.ndarray:
    """A smooth step from exactly 0 at `depth` = -width to exactly 1 at `depth` = width."""
    rise = np.clip(depth * (0.5 / width) + 0.5, 0, 1)
    return rise * rise * (3 - 2 * rise)


def _oval(x: np.ndarray, y: np.ndarray, across: float, down: float, blur: float) -> np.ndarray:
    return _ramp(1 - (x / across) ** 2 - (y / down) ** 2, blur)


def _clouds(rng: np.random.Generator, cells: int) -> np.ndarray:
    """Smooth noise (256, 256) with about `cells` bumps a side."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def _random(*key: int) -> np.random.Generator:
    return np.random.default_rng(key)


def _write(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{uuid.uuid4().hex}.tmp")
    # Uncompressed, every file has one size, which therefore says nothing of its class.
    Image.fromarray(pixels).save(hidden, "PNG", compress_level=0)
    hidden.replace(path)
