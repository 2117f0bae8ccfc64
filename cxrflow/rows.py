"""The array interface that lets fitting code stream from data larger than memory."""

from typing import Protocol

import numpy as np


class Rows(Protocol):
    """An array that is read by lists of row numbers. A NumPy array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...
