"""How a worker's failure gets to the driver."""

import traceback
from dataclasses import dataclass
from typing import NoReturn, Self

from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError

from cxrflow.errors import CxrflowError

ATTEMPTS = 3
"""How often a batch or a task is tried when its worker dies. An exception is never retried."""


class WorkerTraceback(Exception):
    """Where, in a worker, an exception was raised."""


class WorkLost(CxrflowError):
    """Work that Ray gave up on, because its workers died or could not be reached."""


@dataclass(frozen=True)
class Failure:
    """An exception sent as a value, because Ray would rewrite its type and its message."""

    error: Exception
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        trace = "".join(traceback.format_exception(error))
        try:
            return cls(cloudpickle.loads(cloudpickle.dumps(error)), trace)
        except Exception:
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)

    def throw(self) -> NoReturn:
        raise self.error from WorkerTraceback(f"\n{self.trace}")


def lost(work: str, error: RayError) -> WorkLost:
    """The error for work that Ray could not finish in any attempt."""
    if isinstance(error, OutOfMemoryError):
        return WorkLost(
            f"Ray ran out of memory on {work}. Free some, or use fewer cores, and run it again."
        )
    return WorkLost(
        f"A Ray worker kept dying on {work} ({type(error).__name__}). Too little memory or a "
        "crash in native code can do that; --engine inline shows which."
    )
