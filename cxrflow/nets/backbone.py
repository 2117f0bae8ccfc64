"""The forms in which a user names a backbone. This imports torch only for a user's own module."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cxrflow.errors import CxrflowError
from cxrflow.nets.specs import InputSettings
from cxrflow.usercode.files import load_named, user_traceback

_NAME = re.compile(r"\w[\w.+-]{0,99}")
_CODE = re.compile(r"(.+\.py):\w+")


class Backbone:
    """Your own network, for use wherever a backbone's name goes.

    ``module`` is a ``torch.nn.Module``, or a program or file from ``torch.export``. It takes
    float32 images (n, ``channels``, ``size``, ``size``), and its ``method`` returns vectors, tokens
    or maps. Grey levels from 0 to 1 are scaled by ``mean`` and ``std``, or spread over ``range``.
    ``layers`` names the stages that statistics and maps are read from.

    Each job takes the module as it then is, and never changes it. Creating a ``Backbone`` also lets
    this process run stored models that were made from the same code.
    """

    def __init__(
        self,
        module: Any,
        *,
        name: str,
        size: int | None = None,
        channels: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        range: tuple[float, float] | None = None,
        method: str = "forward",
        layers: Sequence[str] | None = None,
    ) -> None:
        from cxrflow.nets.importing.given import name_code

        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise CxrflowError(f"A backbone's name has letters, digits and _ . + -, not {name!r}.")
        try:
            self._settings = InputSettings(size, channels, mean, std, range, layers)
        except (TypeError, ValueError) as error:
            raise CxrflowError(f"The backbone {name}: {error}.") from None
        self.module, self.name, self._method = module, name, method
        name_code(module, name, method)

    def __repr__(self) -> str:
        return f"cxrflow.Backbone(name={self.name!r})"

    def capture(self) -> tuple[str, Callable[[], bytes]]:
        """The fingerprint of its code, weights and settings, and the maker of its weights file."""
        from cxrflow.nets.importing.given import capture

        return capture(self.module, self.name, self._settings, self._method)


def load_backbone(text: str) -> Backbone:
    """Run the file of ``FILE.py:NAME``, where NAME is a ``Backbone`` or a function giving one."""
    found = load_named(text)
    if callable(found) and not isinstance(found, type) and not hasattr(found, "forward"):
        try:
            found = found()
        except Exception as error:
            raise CxrflowError(f"Calling {text} failed.\n{user_traceback(error)}") from error
    if not isinstance(found, Backbone):
        raise CxrflowError(
            f"{text} is a {type(found).__name__}, not a cxrflow.Backbone. Add a line such as "
            '`mine = cxrflow.Backbone(module, name="mine", size=224)`, and name that.'
        )
    return found


def names_code(text: str) -> bool:
    return _CODE.fullmatch(text) is not None


def backbone_path(text: str) -> str | None:
    """The file or folder that a backbone's text names, if it is no name in timm or on the hub."""
    if found := _CODE.fullmatch(text):
        return found[1]
    if text.startswith(("hf:", "hf-hub:")):
        place = text.partition(":")[2]
        return place if place.startswith((".", "~")) or Path(place).is_absolute() else None
    before = text.partition("=")[0]
    is_path = text.endswith((".pt2", ".py")) or "/" in before or os.sep in before or before == "."
    return text if is_path else None
