"""Arrays and lazy rows in bounded, ascending chunks: reading them, and working on them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from sklearn.utils import check_array
from threadpoolctl import ThreadpoolController

from cxrflow.heads.checks import input_errors
from cxrflow.rows import Rows

CHUNK_ROWS = 2048


def is_lazy(X: Any) -> bool:
    """Whether X is read by row numbers alone, unlike an array, data frame or sparse matrix."""
    return hasattr(X, "shape") and not hasattr(X, "__array__") and not hasattr(X, "toarray")


class Selection:
    """Some ascending rows of X, read only as they are indexed."""

    def __init__(self, X: Rows, rows: np.ndarray) -> None:
        self._X, self._rows, self.shape = X, rows, (len(rows), *X.shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._X[self._rows[rows]]


def spans(count: int, size: int = CHUNK_ROWS) -> Iterator[slice]:
    """Slices of at most `size` that cover 0 to `count`."""
    for start in range(0, count, size):
        yield slice(start, min(start + size, count))


def read(X: Rows, rows: np.ndarray) -> np.ndarray:
    """The given rows as finite float32, or float64 if that is how they are held."""
    with input_errors():
        return check_array(X[rows], dtype=[np.float32, np.float64], allow_nd=True, input_name="X")


def chunks(X: Rows, size: int = CHUNK_ROWS) -> Iterator[tuple[slice, np.ndarray]]:
    """One pass over X: each span of rows, with its values."""
    for span in spans(X.shape[0], size):
        yield span, read(X, np.arange(span.start, span.stop))


def sample_rows(count: int, limit: int, seed: int = 0) -> np.ndarray:
    """At most `limit` ascending row numbers. With one seed, a smaller sample lies in a larger."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def run_in_parallel(
    work: Callable[[slice], None],
    blocks: Sequence[slice],
    on_each_thread: Callable[[], None] | None = None,
) -> None:
    """Run `work` on each block, on as many threads as BLAS has been allowed.

    BLAS would spread only the products over the cores, and leave the steps between them on one.
    """
    threads = min((blas["num_threads"] for blas in _blas().info()), default=1) if blocks[1:] else 1
    if threads == 1:
        for block in blocks:
            work(block)
        return
    with _blas().limit(limits=1), ThreadPoolExecutor(threads, initializer=on_each_thread) as pool:
        list(pool.map(work, blocks))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
