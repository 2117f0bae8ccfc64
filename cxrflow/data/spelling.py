"""When two ways of writing a class, a part or a header mean the same."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Part = Literal["train", "validation", "test"]

_PARTS: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}
_PART = re.compile(rf"(?:stage\d)?({'|'.join(_PARTS)})(?:set|data|dataset|split|images|imgs)?")
_NO_FINDING = re.compile(
    r"no(acute|significant)?(findings?|abnormality|abnormalities)|normal|healthy"
)
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
# Zero-width spaces and direction marks come along when text is pasted.
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


def tidy(text: str) -> str:
    """The text without outer spaces, in the composed Unicode form (macOS stores the other)."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return text.strip()


def fold(text: str) -> str:
    """A key that ignores case, spacing, Unicode form and a closing full stop."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", tidy(text))
    return " ".join(text.split()).rstrip(".").casefold()


def squeeze(text: str) -> str:
    """A key of letters and digits only: `Patient ID` and `patient_id` give `patientid`."""
    return _NOT_ALPHANUMERIC.sub("", fold(text))


def part_named(text: str) -> Part | None:
    """The part of a split that a folder name or a cell stands for, if any."""
    found = _PART.fullmatch(squeeze(text))
    return _PARTS[found[1]] if found else None


def is_no_finding(name: str) -> bool:
    """Whether a class says that every finding is absent, as `No Finding` and `normal` do."""
    return bool(_NO_FINDING.fullmatch(squeeze(name)))


def class_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its class's spelling: the first in code point order, so capitals win."""
    distinct = sorted(set(names), key=tidy)
    chosen: dict[str, str] = {}
    return {name: chosen.setdefault(fold(name), tidy(name)) for name in distinct}
