"""Clocks for calls and for whole processes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# A process's peak starts at its parent's, so the command needs a small parent.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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
    output: str


def python(*arguments: object) -> Finished:
    """Run Python in a process of its own, start-up included."""
    words, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[1]
    seconds, done = timed(lambda: subprocess.run(words, cwd=root, capture_output=True, text=True))
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return Finished(seconds, done.stdout)


def command(*arguments: object) -> Finished:
    return python("-m", "cxrflow", *arguments)


def time_and_peak(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and the most gigabytes that any one of its processes held."""
    done = python("-c", _PEAK, sys.executable, "-m", "cxrflow", *arguments)
    return done.seconds, int(done.output.split()[-1]) * 1024 / 1e9
