"""A distributed feature store and batch system for chest X-rays.

Names are imported on first use, so that ``import cxrflow`` and ``--help`` stay quick.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cxrflow.errors import CxrflowError

if TYPE_CHECKING:
    from cxrflow import heads
    from cxrflow.graph.user.definition import step
    from cxrflow.imaging.decoding import read_image
    from cxrflow.nets.backbone import Backbone
    from cxrflow.workspace import Workspace

__version__ = "0.3.0"
__all__ = ["Backbone", "CxrflowError", "Workspace", "heads", "open", "read_image", "step"]

_HOMES = {
    "step": "cxrflow.graph.user.definition",
    "Backbone": "cxrflow.nets.backbone",
    "Workspace": "cxrflow.workspace",
    "read_image": "cxrflow.imaging.decoding",
}


def open(store: str | os.PathLike[str] | None = None, *, progress: bool = True) -> "Workspace":
    """Open a store: by default ``CXRFLOW_STORE``, or else ``./cxrflow-store``.

    The first job creates it. Jobs show their progress on stderr unless ``progress`` is false.
    """
    from cxrflow.workspace import Workspace

    return Workspace(store or os.environ.get("CXRFLOW_STORE") or "cxrflow-store", progress=progress)


def __getattr__(name: str) -> Any:
    if name == "heads":
        return importlib.import_module("cxrflow.heads")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'cxrflow' has no attribute {name!r}")
