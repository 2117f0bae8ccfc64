"""``FILE.py:NAME``. This runs the file, so pass only what the user gave, never what a store has."""

import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from cxrflow.errors import CxrflowError
from cxrflow.hashing import fingerprint


def load_named(text: str) -> Any:
    """Run the file afresh, with its folder importable as a script's is, and give that name."""
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise CxrflowError(f"Expected FILE.py:NAME, not {text!r}.")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise CxrflowError(f"There is no file {path}. Check the path.")
    # Its own name could hide a library's, as `code.py` or `nets.py` would.
    module = ModuleType(f"cxrflow_user_{fingerprint(str(path))}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise CxrflowError(f"Running {path} failed.\n{user_traceback(error)}") from error
    if name not in vars(module):
        raise CxrflowError(f"{path} defines no {name!r}. Name something at the file's top level.")
    return vars(module)[name]


def user_traceback(error: BaseException) -> str:
    """From the frame below the one that caught it."""
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below)).rstrip()
