"""Progress on stderr: bars on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

_SECONDS_BETWEEN_LINES = 10


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@dataclass(frozen=True)
class Progress:
    shown: bool = True

    def note(self, text: str) -> None:
        if self.shown:
            print(text, file=sys.stderr, flush=True)

    @contextmanager
    def count(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that adds to the amount done."""
        started = printed = time.monotonic()
        done = 0

        def advance(amount: int) -> None:
            nonlocal done, printed
            done, now = done + amount, time.monotonic()
            status = _status(done, total, unit, now - started)
            if update_bar is not None:
                update_bar(done, status)
            elif done >= total or now - printed >= _SECONDS_BETWEEN_LINES:
                printed = now
                self.note(f"{title}: {status}")

        on_terminal = self.shown and sys.stderr.isatty()
        with _bar(title, total) if on_terminal else nullcontext() as update_bar:
            yield advance


def _status(done: int, total: int, unit: str, seconds: float) -> str:
    if not done:
        return f"0/{total:,} {unit}"
    speed = done / max(seconds, 1e-6)
    throughput = f"{speed:,.1f}/s" if speed >= 1 else f"{duration(1 / speed)} each"
    left = f", {duration((total - done) / speed)} left" if done < total else ""
    return f"{done:,}/{total:,} {unit}, {throughput}{left}"


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich import console, progress

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[status]}"),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bars:
        bar = bars.add_task(title, total=total, status="starting")
        yield lambda done, status: bars.update(bar, completed=done, status=status)
