"""What a study is given, and what it reports."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True)
class Bench:
    given_data: Path | None
    work: Path
    scratch: Path
    scale: float
    precision: str

    @property
    def data(self) -> Path:
        if self.given_data is None or not self.given_data.is_dir():
            sys.exit("This study needs radiographs. Name their folder with --data.")
        return self.given_data

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder that `make` fills, unless an earlier run did."""
        folder, done = self.work.resolve() / name, self.work / f"{name}.done"
        if not done.exists():
            folder.mkdir(parents=True, exist_ok=True)
            make(folder)
            done.touch()
        return folder


@dataclass(frozen=True)
class Agreement:
    text: str
    holds: bool

    def __and__(self, other: "Agreement") -> "Agreement":
        return Agreement(f"{self.text}, {other.text}", self.holds and other.holds)


def cosine(pairs: Iterable[tuple[np.ndarray, np.ndarray]], least: float = 0.999) -> Agreement:
    """The worst row of any pair of our features and theirs."""
    found = np.min([_cosines(ours, theirs).min() for ours, theirs in pairs])
    return Agreement(f"least cosine {found:.5f}", found >= least)


def _cosines(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return np.vecdot(ours, theirs) / lengths


def equal(what: str, ours: object, theirs: object, least: float = 1.0) -> Agreement:
    share = np.mean(np.asarray(ours) == np.asarray(theirs))
    return Agreement(f"{share:.1%} equal {what}", share >= least)


@dataclass(frozen=True)
class Comparison:
    """Seconds for the same work. Against a `floor`, the ratio is the multiple of its time."""

    work: str
    peer: str
    ours: float
    theirs: float
    agreement: Agreement
    floor: bool = False

    def __str__(self) -> str:
        ratio = self.ours / self.theirs if self.floor else self.theirs / self.ours
        return (
            f"{self.work}: cxrflow {duration(self.ours)}; {self.peer} {duration(self.theirs)}; "
            f"{ratio:.2f}x {'the time' if self.floor else 'as fast'}; {self.agreement.text}"
            + ("" if self.agreement.holds else " (DISAGREES)")
        )


Report: TypeAlias = Iterator[Comparison | str]


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.{1 + (seconds < 10)}f} s"
