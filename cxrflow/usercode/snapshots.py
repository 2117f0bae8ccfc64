"""A copy of a user's object with its code, as it is now, that any process can load.

Loading one runs that code. So a snapshot goes from a driver to its workers, and never to a store.
"""

import functools
import io
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import cloudpickle

_CACHED: Any = type(functools.cache(len))
_registering = threading.Lock()


def snapshot(
    value: object, modules: Sequence[ModuleType], left_out: Callable[[Any], Any] = lambda _: None
) -> bytes:
    """A pickle that holds the code of ``modules``. ``left_out`` gives pickle's persistent ids."""
    by_value = {"__main__", *(module.__name__ for module in modules)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            return left_out(obj)

        def reducer_override(self, obj: Any) -> Any:
            # These are pickled by name, which would need the user's file.
            if isinstance(obj, _CACHED) and obj.__module__ in by_value:
                return _cached, (obj.__wrapped__, obj.cache_parameters())
            reduced = super().reducer_override(obj)
            if not (isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) > 2):
                return reduced
            # With its tracking id, loading in this process would overwrite the user's own class.
            make, (*arguments, _, extra), *state = reduced
            return make, (*arguments, None, extra), *state

    with _registering, ExitStack() as registered, io.BytesIO() as file:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        Pickler(file).dump(value)
        return file.getvalue()


def _cached(function: Callable, parameters: dict[str, Any]) -> Callable:
    return functools.lru_cache(**parameters)(function)
