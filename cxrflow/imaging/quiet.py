"""Silence the decoding libraries in one thread, leaving the rest of the program as it was.

Their warnings can quote header values. `warnings.catch_warnings` swaps global state and is unsafe
among threads, so these filters stay installed and match only in a thread that is decoding.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOGGERS = ("imagecodecs", "pydicom", "pydicom.pixels.decoders.base", "pydicom.pixels.utils")

_decoding = ContextVar("decoding", default=False)
_installing = threading.Lock()


class _MatchesWhileDecoding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _decoding.get()


class _RaisedWhileDecoding(Warning, metaclass=_MatchesWhileDecoding):
    """A category that every warning belongs to inside `quiet`, and none outside."""


def _outside_decoding(record: logging.LogRecord) -> bool:
    return not _decoding.get()


@contextmanager
def quiet() -> Iterator[None]:
    """Drop this thread's warnings, and its log records from the decoding libraries."""
    with _installing:
        # The first matching filter wins, and the program may have added its own since.
        if not warnings.filters or warnings.filters[0][2] is not _RaisedWhileDecoding:
            warnings.simplefilter("ignore", _RaisedWhileDecoding)
            for name in _LOGGERS:
                logging.getLogger(name).addFilter(_outside_decoding)
    token = _decoding.set(True)
    try:
        yield
    finally:
        _decoding.reset(token)
