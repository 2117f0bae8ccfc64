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
    """The engines of one job: made when first picked, reused, and closed on exit."""

    def __init__(self, kind: Kind, device: str) -> None:
        if kind not in get_args(Kind):
            raise CxrflowError(f"There is no engine {kind!r}. Choose auto, inline or ray.")
        self.used: set[str] = set()
        self._kind = kind
        self._device = device
        self._made: dict[str, Engine] = {}

    def pick(self, large: bool) -> Engine:
        """The engine for the next piece of work; `large` says that it repays starting Ray."""
        name = self._kind
        if name == "auto":
            on_ray = large or os.environ.get("RAY_ADDRESS") or ray_is_initialised()
            name = "ray" if on_ray else "inline"
        if name not in self._made:
            self._made[name] = (RayEngine if name == "ray" else InlineEngine)(self._device)
        self.used.add(name)
        return self._made[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._made:
            self._made.popitem()[1].close()
