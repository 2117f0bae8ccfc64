"""Metadata fields as numbers that a tree can split on."""

import re
from collections import Counter

import numpy as np

from cxrflow.evaluation.statistics.columns import Cells, as_numbers, as_text

_MOST_CATEGORIES = 64
_SMALL = 1000
_ID_NAME = re.compile(
    r"(?i:(\b|_)(u?id|index|row|no|number|accession|mrn|unnamed)(\b|_))|[a-z]I[Dd]\b"
)


def encode_field(name: str, column: Cells, groups: np.ndarray) -> np.ndarray | None:
    """float32 (n, columns), or None for a field that is empty or is an identifier throughout.

    An identifier says nothing of a new patient, though whether an image has one can.
    """
    text = as_text(column)
    missing = text == ""
    if missing.all():
        return None
    numbers = as_numbers(text)
    holders = _holders(text, groups)
    shared = sorted(
        (value for value in holders if holders[value] > 1), key=lambda v: (-holders[v], v)
    )
    # File sizes are all different too, so among numbers only the name marks an identifier.
    numbering = _ID_NAME.search(name) and len(shared) < len(holders) / 10
    if numbers is not None and not numbering:
        # Ranks keep the order of numbers that float32 would merge. NaN ranks last.
        return np.unique(numbers, return_inverse=True)[1][:, None].astype(np.float32)
    categories = [] if numbering else shared[:_MOST_CATEGORIES]
    if not categories and not missing.any():
        return None
    return np.stack([text == value for value in ("", *categories)], axis=1).astype(np.float32)


def identifies(name: str, column: Cells, groups: np.ndarray) -> bool:
    """Whether a value could point to a patient, by the column's name or by how few share one."""
    text = as_text(column)
    holders, numbers = _holders(text, groups), as_numbers(text)
    # Ages are seldom shared in a small test, and names and dates often are in a large one.
    measure = numbers is not None and not (np.abs(numbers) >= _SMALL).any()
    shared = sum(count > 1 for count in holders.values())
    return bool(_ID_NAME.search(name)) or shared < len(holders) / (10 if measure else 2)


def _holders(text: np.ndarray, groups: np.ndarray) -> Counter[str]:
    """How many groups have each value."""
    return Counter(value for value, _ in set(zip(text, groups.tolist(), strict=True)) if value)
