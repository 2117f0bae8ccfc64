"""Clocks for calls and for whole processes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def timed(action: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def medians(repeats: int, *actions: Callable[[], object]) -> list[float]:
    """Each action's median seconds. They take turns, so that a slow spell falls on all alike."""
    rounds = [[timed(action)[0] for action in actions] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Keeps one side's allocator and thread settings from the other."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    """Of the process, or of the largest of its children."""
    output: str


def python(*arguments: object) -> Finished:
    """Run Python in a process of its own, start-up included."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        child = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=out, stderr=errors)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return Finished(seconds, usage.ru_maxrss * 1024, out.read())


def command(*arguments: object) -> Finished:
    return python("-m", "cxrflow", *arguments)
