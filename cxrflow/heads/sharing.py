"""Sharing blocks of rows among the cores."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController


def share_out(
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
