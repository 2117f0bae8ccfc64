"""Reading a table column, whose cells may be text, numbers or missing."""

from collections.abc import Sequence

import numpy as np

Column = Sequence[str | float | None]
MISSING = "(missing)"
CONFLICTING = "(conflicting)"


def agreed(column: Column) -> str | None:
    """The one value of the cells that are filled, None if none is, and else `CONFLICTING`."""
    values = set(as_text(column)) - {""}
    return CONFLICTING if len(values) > 1 else next(iter(values), None)


def as_text(column: Column) -> np.ndarray:
    """Each cell without outer spaces, as objects (n,); "" where it is missing."""
    cells = ("" if cell is None else str(cell).strip() for cell in column)
    return np.array(["" if cell.lower() == "nan" else cell for cell in cells], object)


def as_numbers(text: np.ndarray) -> np.ndarray | None:
    """float64 (n,) with NaN where missing or conflicting; None unless the rest are finite."""
    try:
        numbers = np.array([np.nan if cell in ("", CONFLICTING) else float(cell) for cell in text])
    except ValueError:
        return None
    return None if np.isinf(numbers).any() else numbers
