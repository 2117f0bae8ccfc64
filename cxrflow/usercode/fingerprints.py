"""The fingerprint of a user's object: its data, its code, and all that the code refers to.

Comments, docstrings, layout, the file's name and unused neighbours do not count. What an installed
library defines counts by its name.
"""

import ast
import copyreg
import dis
import functools
import importlib
import importlib.util
import inspect
import linecache
import logging
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cxrflow.hashing import content_hash, fingerprint

CORE_LIBRARIES = frozenset({"cxrflow", "numpy", "timm", "torch", "torchvision", "transformers"})
"""Libraries wherever they lie, even in a checkout."""

_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint_code(
    value: object, stand_in: Callable[[Any], Any] = lambda value: value
) -> tuple[str, list[ModuleType]]:
    """The fingerprint, and the user's modules that it reached.

    ``stand_in`` sees each object first, and may give another to count in its place.
    """
    walk = _Walk(stand_in)
    return fingerprint(walk.describe(value)), list(walk.modules)


@functools.cache
def code_text(code: CodeType) -> str:
    """The source without its comments, which outlasts a Python release, or else the bytecode.

    A source counts only if it compiles to this very code: the file may have been edited since.
    """
    linecache.checkcache(code.co_filename)
    found = _definitions("".join(linecache.getlines(code.co_filename))).get(code)
    if found is not None:
        return found
    constants = [
        code_text(c) if isinstance(c, CodeType) else _Walk().describe(c) for c in code.co_consts
    ]
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    return repr((code.co_code, code.co_exceptiontable, constants, code.co_names, arguments))


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[CodeType, str]:
    """The text of each function that ``source`` compiles to, whole or as a notebook does."""
    try:
        tree = ast.parse(source)
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        compiled = [compile(unit, "", "exec", dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError):
        return {}
    nodes: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            node.body = node.body[ast.get_docstring(node) is not None :]
            line = min(part.lineno for part in (node, *node.decorator_list))
            nodes.setdefault((node.name, line), []).append(node)
        elif isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
    return {
        code: ast.unparse(found[0])
        for unit in compiled
        for code in _nested(unit)
        if len(found := nodes.get((code.co_name, code.co_firstlineno), [])) == 1
    }


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_library(name: str | None, file: str | None = None) -> bool:
    """Of a module. One with no file is built in, or else a notebook's or the prompt's."""
    top = (name or "").partition(".")[0]
    if top == "__main__":
        return False
    if top in CORE_LIBRARIES:
        return True
    file = file or getattr(sys.modules.get(name or ""), "__file__", None)
    if file is None:
        return top in sys.stdlib_module_names or _is_installed_package(top)
    return not file.endswith(".py") or any(map(Path(file).is_relative_to, _INSTALLED))


def _is_installed_package(name: str) -> bool:
    folders = getattr(sys.modules.get(name), "__path__", ())
    return any(Path(folder).is_relative_to(root) for folder in folders for root in _INSTALLED)


class _Walk:
    """Turns objects into JSON that is the same in every process."""

    def __init__(self, stand_in: Callable[[Any], Any] = lambda value: value) -> None:
        self.modules: dict[ModuleType, None] = {}
        self._stand_in = stand_in
        self._seen: dict[int, tuple[int, object]] = {}  # Holding an object keeps its id its own.

    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if type(value) in (bytes, bytearray):
            return content_hash(value)
        if type(value) is tuple:
            return [self.describe(item) for item in value]
        if type(value) in (set, frozenset):
            members = sorted(value, key=lambda item: repr(_Walk(self._stand_in).describe(item)))
            return ["set", *map(self.describe, members)]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        other = self._stand_in(value)
        return {"": self.describe(self._parts(value) if other is value else other)}

    def _parts(self, value: Any) -> Any:
        if type(value) is list:
            return tuple(value)
        if type(value) is dict:
            return tuple(value.items())
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, logging.Logger):  # It is named after the file.
            return "logger"
        if inspect.isroutine(value) and hasattr(value, "__wrapped__"):  # staticmethod, lru_cache
            return type(value), value.__wrapped__
        return self._state(value)

    def _state(self, value: Any) -> Any:
        """What pickle would save of it."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # A lock or an open file has no state that decides a result.
            return type(value)
        if isinstance(reduced, str):
            return type(value), reduced
        return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced)

    def _is_users(self, module: str | None) -> bool:
        if _is_library(module):
            return False
        if module in sys.modules:
            self.modules[sys.modules[module]] = None
        return True

    def _class(self, kind: type) -> Any:
        if not self._is_users(kind.__module__):
            return kind.__module__.partition(".")[0], kind.__qualname__
        members = [
            (name, member)
            for name, member in sorted(vars(kind).items())
            # The rest is Python's own bookkeeping, some of it added on first use.
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        ]
        return kind.__name__, kind.__bases__, *members

    def _function(self, function: FunctionType) -> Any:
        code, home = function.__code__, function.__globals__.get("__name__")
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                cells.append(cell.cell_contents)
        if not self._is_users(home):
            # A decorator's wrapper or a factory's product is known only by what it closes over.
            is_own = _is_library(function.__module__) and "<locals>" not in function.__qualname__
            name = str(home).partition(".")[0], function.__qualname__
            return name if is_own else (name, *cells)
        used = self._used(code, function.__globals__)
        defaults = function.__defaults__, function.__kwdefaults__
        return code_text(code), tuple(cells), defaults, *used

    def _used(self, code: CodeType, scope: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The globals that ``code`` reads, and what it may read from modules of the user's."""
        steps = [step for part in _nested(code) for step in dis.get_instructions(part)]
        loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        found = [(name, scope[name]) for name in sorted(loaded & scope.keys() - {"__name__"})]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                name = (
                    "." * steps[at - 2].argval + step.argval
                    if steps[at - 2].argval
                    else step.argval
                )
                found += _imported(name, scope.get("__package__"))
        names = {name for part in _nested(code) for name in part.co_names}
        opened = set()
        for name, value in found:  # This grows on the way.
            yield name, value
            if isinstance(value, ModuleType) and value not in opened:
                opened.add(value)
                if self._is_users(value.__name__):
                    found += [(key, vars(value)[key]) for key in sorted(names & vars(value).keys())]


def _imported(name: str, package: str | None) -> list[tuple[str, ModuleType]]:
    """The user's module that a function imports when it runs. A library is left unloaded."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, package)
        top = importlib.util.find_spec(name.partition(".")[0])
        place = top and (
            top.origin or f"{next(iter(top.submodule_search_locations or ()), '')}/.py"
        )
        if place and not _is_library(name, place):
            return [(name, importlib.import_module(name))]
    return []
