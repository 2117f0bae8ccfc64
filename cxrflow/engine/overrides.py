"""Changes to process-wide settings, each undone when its block ends."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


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
    from ray._private import log, worker

    with (
        # This listener prints each worker's death to stdout, whatever the log settings.
        replaced(worker, "listen_error_messages", do_nothing),
        # Ray's loggers come and go with its imports and datasets, but share this handler class.
        replaced(log.PlainRayHandler, "emit", do_nothing),
    ):
        yield


def do_nothing(*args: object, **kwargs: object) -> None:
    """Stands in for a part of Ray that is switched off."""


def _export(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
