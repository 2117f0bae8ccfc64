"""Changes to process-wide settings. The context managers undo theirs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute. It must exist, so a name that Ray has dropped cannot go unnoticed."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables; None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    _export(values)
    try:
        yield
    finally:
        _export(before)


@contextmanager
def silenced() -> Iterator[None]:
    """Keep Ray off stdout and stderr, for a connection that is made inside the block."""
    from ray._private import log, ray_constants, worker

    connect = worker.connect

    def connect_quietly(*args: Any, **kwargs: Any) -> None:
        with _stderr_discarded():
            connect(*args, **kwargs)

    with (
        # This listener prints each worker's death to stdout, whatever the log settings.
        replaced(worker, "listen_error_messages", do_nothing),
        # Ray's loggers come and go with its imports and datasets, but share this handler class.
        replaced(log.PlainRayHandler, "emit", do_nothing),
        # Ray's C++ core writes its errors straight to stderr, routine ones included.
        environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}),
        # It announces that setting there too, as it connects.
        replaced(worker, "connect", connect_quietly),
        # This handler answers a plain SIGTERM with a native stack trace.
        replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def forbid_implicit_start() -> None:
    """Make a Ray call without a connection fail, for the rest of the process.

    By default it starts a cluster that is open to the network. A straggling thread of Ray Data
    could do that just after our connection has ended, so this one change is never undone.
    """
    from ray._private import auto_init_hook

    auto_init_hook.enable_auto_connect = False


def do_nothing(*args: object, **kwargs: object) -> None:
    """Stands in for a part of Ray that is switched off."""


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)


def _export(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
