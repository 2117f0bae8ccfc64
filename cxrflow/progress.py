"""Progress on stderr: bars on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
        started = time.monotonic()
        done = 0

        def status() -> str:
            elapsed = max(time.monotonic() - started, 1e-6)
            if not done:
                return f"0/{total:,} {unit}"
            rate = done / elapsed
            pace = f"{rate:,.1f}/s" if rate >= 1 else f"{duration(1 / rate)} each"
            left = f", {duration((total - done) / rate)} left" if done < total else ""
            return f"{done:,}/{total:,} {unit}, {pace}{left}"

        display = _bar if self.shown and sys.stderr.isatty() else self._lines
        with display(title, total) as show:

            def advance(amount: int) -> None:
                nonlocal done
                done += amount
                show(done, status())

            yield advance

    @contextmanager
    def _lines(self, title: str, total: int) -> Iterator[Callable[[int, str], None]]:
        printed = time.monotonic()

        def show(done: int, status: str) -> None:
            nonlocal printed
            if done >= total or time.monotonic() - printed >= _SECONDS_BETWEEN_LINES:
                printed = time.monotonic()
                self.note(f"{title}: {status}")

        yield show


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
