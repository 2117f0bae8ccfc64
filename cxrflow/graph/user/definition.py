"""``@cxrflow.step``, and the steps that this process has defined."""

import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from cxrflow.errors import CxrflowError
from cxrflow.nets.backbone import Backbone
from cxrflow.store.catalogue import check_name
from cxrflow.usercode.files import load_named
from cxrflow.usercode.fingerprints import fingerprint_code
from cxrflow.usercode.snapshots import snapshot

Size: TypeAlias = int | Literal["full"] | None
Input: TypeAlias = "UserStep | Backbone | str"

_LARGEST = 4096
_defined: dict[tuple[str, str | None], "UserStep"] = {}


@dataclass(frozen=True, eq=False, repr=False)
class UserStep:
    """A decorated function or class. Calling it calls that, so it can be tested on arrays."""

    target: Callable[..., Any]
    name: str
    size: Size
    inputs: tuple[Input, ...]
    version: int | str | None
    gpu: bool

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.target(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        # A class's methods may reach its constants through its name, which now means this object.
        if name.startswith("__") or name == "target":
            raise AttributeError(name)
        return getattr(self.target, name)

    def __repr__(self) -> str:
        return f"<cxrflow step {self.name}>"

    def code(self) -> str:
        """The fingerprint of its code and version, with its helpers and constants as they are."""
        return fingerprint_code((self.target, self.version))[0]

    def snapshot(self) -> bytes:
        try:
            return snapshot(self.target, fingerprint_code(self.target)[1])
        except (TypeError, pickle.PicklingError) as error:
            raise CxrflowError(
                f"The step {self.name} uses an object that cannot be copied to a worker ({error}). "
                "Make the step a class, and create that object in its __init__."
            ) from error

    def register(self) -> None:
        _defined[self.name, getattr(self.target, "__module__", None)] = self


def step(
    target: Callable[..., Any] | None = None,
    /,
    *,
    size: Size = None,
    inputs: "Input | Sequence[Input]" = (),
    version: int | str | None = None,
    gpu: bool = False,
    name: str | None = None,
) -> Any:
    """Make a step of a function of a batch, or of a class that each worker creates once and calls.

    Its first argument is the pixels: uint8 (n, ``size``, ``size``), or for ``"full"`` a list of
    arrays at each image's own size. One more follows for each of ``inputs``: a step, a feature
    set's name, a backbone, or ``"path"``. With inputs and no size it gets no pixels.

    It returns an item for each image (a number, text, a vector or an array), or a dict of such
    columns. Change ``version`` when something that its code does not show has changed, such as a
    file that it reads. With ``gpu``, its keyword ``device`` is ``"cuda"`` where there is a GPU.
    """
    sources = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    side = "full" if size is None and not sources else size

    def define(target: Callable[..., Any]) -> UserStep:
        if isinstance(target, UserStep) or not callable(target):
            raise CxrflowError(
                f"A step is made of a function or a class, not {target!r}. "
                "Write @cxrflow.step(size=224) above one."
            )
        given: Any = sources
        made = UserStep(target, name or getattr(target, "__name__", ""), side, given, version, gpu)
        _check_settings(made)
        _check_signature(made)
        made.register()
        return made

    return define if target is None else define(target)


def load_step(text: str) -> UserStep:
    """Run the file of ``FILE.py:NAME``."""
    found = load_named(text)
    if not isinstance(found, UserStep):
        raise CxrflowError(f"{text} is not a step. Write @cxrflow.step(size=224) above it.")
    return found


def defined(name: str) -> Iterator[UserStep]:
    """The latest step of this name from each module."""
    return (found for found in list(_defined.values()) if found.name == name)


def takes_device(target: Callable[..., Any]) -> bool:
    return "device" in inspect.signature(target).parameters


def _check_settings(made: UserStep) -> None:
    check_name(made.name)
    size, what = made.size, f"The step {made.name}"
    if not made.name.isidentifier():
        raise CxrflowError(f"{what}: a step's name has only letters, digits and _.")
    if size not in (None, "full") and not (type(size) is int and 1 <= size <= _LARGEST):
        raise CxrflowError(f'{what}: size is a side from 1 to {_LARGEST}, or "full", not {size!r}.')
    if not isinstance(made.version, int | str | None):
        raise CxrflowError(f"{what}: version is a whole number or text, not {made.version!r}.")
    if not isinstance(made.gpu, bool):
        raise CxrflowError(f"{what}: gpu is True or False, not {made.gpu!r}.")
    for source in made.inputs:
        if not isinstance(source, UserStep | Backbone | str):
            raise CxrflowError(
                f'{what}: an input is a step, a feature set\'s name, a backbone or "path", not '
                f"{source!r}. Write @cxrflow.step above a function to make it a step."
            )
        if (source if isinstance(source, str) else source.name).lower() == made.name.lower():
            raise CxrflowError(f"{what} has an input of its own name. Rename one of them.")


def _check_signature(made: UserStep) -> None:
    target, what = made.target, f"The step {made.name}"
    given = ["pixels"] * (made.size is not None)
    given += [source if isinstance(source, str) else source.name for source in made.inputs]
    device = {"device": "cpu"} if takes_device(target) else {}
    if isinstance(target, type):
        if not any("__call__" in vars(base) for base in target.__mro__):
            raise CxrflowError(f"{what} is a class, so it needs a __call__ that takes the batch.")
        _check_call(f"{what} is created with no argument but device", target, [], device)
        target, device, arguments = target.__call__, {}, ["self", *given]
    else:
        arguments = given
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_lazy(target) for is_lazy in lazy):
        raise CxrflowError(f"{what} must return its columns: it cannot be async, or yield.")
    _check_call(f"{what} is called with ({', '.join(given)})", target, arguments, device)


def _check_call(rule: str, target: Any, arguments: list[str], keywords: dict[str, str]) -> None:
    try:
        inspect.signature(target).bind(*arguments, **keywords)
    except TypeError as error:
        raise CxrflowError(
            f"{rule}, which its signature does not allow ({error}). "
            "Match its parameters to size= and inputs=, and give any other a default."
        ) from None
