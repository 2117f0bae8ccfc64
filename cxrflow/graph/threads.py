"""One batch to a core."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cxrflow.graph.steps import Step


@contextmanager
def single_threaded(pending: Sequence[Step]) -> Iterator[None]:
    """Keep each library to one thread while this process runs a batch on every core.

    Splitting one small batch over cores is slower, and would make the last bits of a result
    depend on the machine's size.
    """
    from threadpoolctl import threadpool_limits

    with ExitStack() as limits:
        if any(step.uses_torch for step in pending):
            from cxrflow.nets.devices import torch_threads

            limits.enter_context(torch_threads(1))
        limits.enter_context(threadpool_limits(1, user_api="blas"))
        yield
