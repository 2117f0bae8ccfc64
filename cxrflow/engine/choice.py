"""Which engine a piece of work gets."""

import os
from typing import Literal, Self, get_args

from cxrflow.engine.cluster.connection import ray_is_initialised
from cxrflow.engine.cluster.distributed import RayEngine
from cxrflow.engine.contract import Engine
from cxrflow.engine.inline import InlineEngine
from cxrflow.errors import CxrflowError

Kind = Literal["auto", "inline", "ray"]


class Engines:
    """The engines of one job. Ray starts with its first work, and is released on exit."""

    def __init__(self, kind: Kind, device: str) -> None:
        if kind not in get_args(Kind):
            raise CxrflowError(f"There is no engine {kind!r}. Choose auto, inline or ray.")
        self.used: set[str] = set()
        self._kind = kind
        self._inline, self._ray = InlineEngine(device), RayEngine(device)

    def pick(self, large: bool) -> Engine:
        """The engine for the next piece of work; `large` says that it is worth Ray's start-up."""
        prefers_ray = large or os.environ.get("RAY_ADDRESS") or ray_is_initialised()
        on_ray = prefers_ray if self._kind == "auto" else self._kind == "ray"
        engine: Engine = self._ray if on_ray else self._inline
        self.used.add(engine.name)
        return engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ray.close()
