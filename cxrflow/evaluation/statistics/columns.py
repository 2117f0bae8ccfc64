"""A metadata column, whose cells may be text, numbers or missing, and its subgroups."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cxrflow.data.metadata import CONFLICTING
from cxrflow.errors import CxrflowError

Cells = Sequence[str | float | None]
MISSING = "(missing)"
_MOST_VALUES = 50
_MOST_UNBINNED_NUMBERS = 12
_NUMBER_BINS = 4


def as_text(column: Cells) -> np.ndarray:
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


def subgroups(values: Cells) -> dict[str, np.ndarray]:
    """A mask of rows for each value or range, in order, with the conflicting and missing last."""
    text = as_text(values)
    names, numbers = sorted(set(text) - {"", CONFLICTING, MISSING}), as_numbers(text)
    if numbers is not None and len(names) > _MOST_UNBINNED_NUMBERS:
        masks = _ranges(numbers)
    elif len(names) > _MOST_VALUES:
        raise CxrflowError(
            f"The column has {len(names):,} different values, and at most {_MOST_VALUES} can be "
            "listed. Choose a column with fewer, such as view, sex or site."
        )
    else:
        ordered = names if numbers is None else sorted(names, key=float)
        masks = {name: text == name for name in ordered}
    unknown = {CONFLICTING: text == CONFLICTING, MISSING: np.isin(text, ["", MISSING])}
    return masks | {name: rows for name, rows in unknown.items() if rows.any()}


def _ranges(numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Bins of about equal size, each named by the lowest and highest number in it."""
    cuts = np.nanquantile(numbers, np.arange(1, _NUMBER_BINS) / _NUMBER_BINS)
    ranges = {}
    for low, high in pairwise([-np.inf, *cuts, np.inf]):
        rows = (numbers > low) & (numbers <= high)
        if rows.any():
            ends = np.unique([numbers[rows].min(), numbers[rows].max()])
            ranges[" to ".join(np.format_float_positional(end, trim="-") for end in ends)] = rows
    return ranges
