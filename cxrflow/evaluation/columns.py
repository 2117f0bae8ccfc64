"""Reading a table column, whose cells may be text, numbers or missing."""

from collections.abc import Sequence

import numpy as np

Column = Sequence[str | float | None]


def as_text(column: Column) -> np.ndarray:
    """Each cell without outer spaces, as objects (n,); "" where it is missing."""
    cells = ("" if cell is None else str(cell).strip() for cell in column)
    return np.array(["" if cell.lower() == "nan" else cell for cell in cells], object)


def as_numbers(text: np.ndarray) -> np.ndarray | None:
    """float64 (n,) with NaN where missing, or None unless every other cell is a finite number."""
    try:
        numbers = np.array([float(cell or "nan") for cell in text])
    except ValueError:
        return None
    return None if np.isinf(numbers).any() else numbers
