"""Checks of the parameters and arrays that heads are given."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np

from cxrflow.errors import CxrflowError


class InputError(CxrflowError, ValueError):
    """Bad input to a head. Also a ValueError, which is what scikit-learn's tools expect."""


@contextmanager
def input_errors() -> Iterator[None]:
    """Turn the refusals of scikit-learn's validators into InputError."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise InputError(f"{name} must be a finite number above 0, not {value!r}.")
    return float(value)


def check_candidates(name: str, values: Any) -> list[float]:
    """One positive number or several, as an ascending list."""
    candidates = {check_positive(name, value) for value in np.ravel(values).tolist()}
    if not candidates:
        raise InputError(f"{name} is empty. Give at least one value.")
    return sorted(candidates)


def check_integers(name: str, values: Any, rows: int) -> np.ndarray:
    """One integer for each row, as int64 (rows,)."""
    values = np.asarray(values)
    if values.shape != (rows,) or (rows and values.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must hold one integer for each of the {rows} rows, "
            f"but is {values.dtype} of shape {values.shape}."
        )
    return values.astype(np.int64)


def check_indices(name: str, values: Any, rows: int, count: int, lowest: int = 0) -> np.ndarray:
    """A position among `count` classes or atoms for each row, as int64 (rows,)."""
    values = check_integers(name, values, rows)
    if ((values < lowest) | (values >= count)).any():
        raise InputError(f"{name} must hold numbers from {lowest} to {count - 1}.")
    return values


def check_excluded(name: str, values: Any, rows: int, atoms: int) -> np.ndarray:
    """An atom's number, or -1 for none, for each row. None means -1 throughout."""
    return check_indices(name, np.full(rows, -1) if values is None else values, rows, atoms, -1)


def check_matrix(name: str, values: Any, dtype: type, width: int | None = None) -> np.ndarray:
    """Finite values (n, width). Unlike `check_array`, it spares scoring scikit-learn's import."""
    values = np.asarray(values, dtype)
    if values.ndim != 2 or not values.shape[1] or width not in (None, values.shape[1]):
        raise InputError(f"{name} must have the shape (n, {width or 'd'}), not {values.shape}.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} hold NaN or infinity. Check the images and weights behind them.")
    return values


def check_device(name: Any) -> str:
    """The kind of a device such as "cpu", "cuda" or "cuda:1"."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device must be 'cpu' or 'cuda', not {name!r}.")
    return str(name).partition(":")[0]
