"""Writing to stdout: JSON, or lines and tables in which users' text stays text."""

import dataclasses
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TextIO, TypeVar

Result = TypeVar("Result")

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LIST_ITEMS = 12


def printable(text: str) -> str:
    """Escape control characters, with which a file's name could drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def metric(name: str, value: float | None) -> str:
    """As the report prints it: an area under a curve is a decimal, a proportion a percentage."""
    return f"{value:.3f}" if value is not None and name.endswith("_auc") else percent(value)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclasses.dataclass(frozen=True)
class Output:
    store: str | None
    as_json: bool
    options: Mapping[str, Any]
    """The command's other arguments and flags."""
    stream: TextIO | None = None

    def show(self, result: Result, describe: Callable[["Output", Result], None]) -> None:
        if self.as_json:
            print(json.dumps(_plain(result), indent=1))
        else:
            describe(self, result)

    def line(self, text: str = "") -> None:
        print(printable(text), file=self.stream)

    def command(self, *words: str) -> str:
        """A command line that can be pasted into a shell, and that uses the same store."""
        named = self.store is not None and self.store != os.environ.get("CXRFLOW_STORE")
        quoted = [
            f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
            for word in (*words, *(("--store", str(self.store)) if named else ()))
        ]
        return " ".join(["cxrflow", *quoted])

    def next(self, *words: str) -> None:
        self.line(f"\nNext: {self.command(*words)}")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [[_cell(value) for value in row] for row in [header, *rows]]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
            lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
        print("\n".join(lines))


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        more = f", ... {len(value):,} in all" if len(value) > _LIST_ITEMS else ""
        return "[" + ", ".join(map(_cell, value[:_LIST_ITEMS])) + more + "]"
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else repr(value)
    return "" if value is None else printable(str(value)).replace("\n", "\\n")


def _plain(value: Any) -> Any:
    if hasattr(value, "to_pylist"):
        value = value.to_pylist()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int) else str(value)
