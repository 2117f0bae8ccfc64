"""What the cells of a label table mean: findings, their values, and ids."""

import ast
import re
from collections.abc import Collection, Mapping

from cxrflow.data.spelling import fold
from cxrflow.errors import CxrflowError

POSITIVE, NEGATIVE, UNCERTAIN, BLANK = range(4)
"""A finding's value, as the place of its list in ``images.STATEMENTS``."""
VALUE_NAMES = ("positive", "negative", "uncertain", "blank")

# "None" and "unknown" are not here: people use them as classes.
MISSING = frozenset({"", "-", "?", "na", "n/a", "#n/a", "nan", "<na>", "null", "\\n"})
_NUMBERS = {1.0: POSITIVE, 0.0: NEGATIVE, -1.0: UNCERTAIN}
_WORDS = (
    dict.fromkeys(["true", "t", "yes", "y", "x", "✓", "pos", "positive", "present"], POSITIVE)
    | dict.fromkeys(["false", "f", "no", "n", "neg", "negative", "absent"], NEGATIVE)
    | dict.fromkeys([*MISSING, "none"], BLANK)
    | dict.fromkeys(["uncertain", "u", "?"], UNCERTAIN)
)
_SIGNS = str.maketrans(",\u2212\u2013", ".--")
# Data frames write 1 as 1.0 in any column that has a gap.
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0")
_LIST = re.compile(r"\[.*\]|\{.*\}|\(\s*['\"].*\)|\(\)", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_OUTSIDE_BRACKETS = r"(?![^(]*\))"
_SURE_SIGNS = re.compile(rf"\||[;\n]{_OUTSIDE_BRACKETS}")
_DOUBTFUL_SIGNS = re.compile(rf"[,+](?=\s*\w){_OUTSIDE_BRACKETS}")
_ANY_SIGN = re.compile(f"{_SURE_SIGNS.pattern}|{_DOUBTFUL_SIGNS.pattern}")


def value_of(cell: str) -> int | None:
    """What a cell in a finding's own column says, or None if it is no such cell."""
    text = fold(cell)
    try:
        return _WORDS[text] if text in _WORDS else _NUMBERS.get(float(text.translate(_SIGNS)))
    except ValueError:
        return None


def whole(cell: str) -> str:
    found = _WHOLE_FLOAT.fullmatch(cell)
    return found[1] if found else cell


def findings_in(cells: Collection[str], source: object) -> dict[str, list[str]]:
    """The findings that each of a column's distinct cells lists."""
    if any("|" in cell for cell in cells):
        pieces = {cell: _items(cell) if _is_list(cell) else cell.split("|") for cell in cells}
    elif any(map(_is_list, cells)):
        pieces = {cell: _items(cell) if _is_list(cell) else [cell] for cell in cells}
    elif any(map(_SURE_SIGNS.search, cells)):
        pieces = {cell: _SURE_SIGNS.split(cell) for cell in cells}
    else:
        pieces = {cell: _DOUBTFUL_SIGNS.split(whole(cell)) for cell in cells}
        if not _are_findings(pieces, source):
            pieces = {cell: [cell] for cell in cells}
    known = {fold(name) for names in pieces.values() for name in names}

    def apart(name: str) -> list[str]:
        """A column that several people filled in can mix its signs."""
        parts = _ANY_SIGN.split(whole(name.strip()))
        return parts if known.issuperset(map(fold, parts)) else [name]

    return {
        cell: [whole(n.strip()) for name in names for n in apart(name) if fold(n) not in MISSING]
        for cell, names in pieces.items()
    }


def _is_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def _items(cell: str) -> list[str]:
    """From a list as Python, JSON, NumPy or PostgreSQL writes one."""
    inner = cell[1:-1]
    if not (quoted := _QUOTED.findall(inner)) or inner.lstrip()[0] not in "'\"":
        return [item.strip(" \"'") for item in inner.split(",")]
    try:
        return [ast.literal_eval(item.replace("\\/", "/")) for item in quoted]
    except (SyntaxError, ValueError):
        return [item[1:-1] for item in quoted]


def _are_findings(pieces: Mapping[str, list[str]], source: object) -> bool:
    """Tell `Effusion, Mass` from `Pneumonia, viral`: a finding also stands first or alone."""
    several = {cell: list(map(fold, names)) for cell, names in pieces.items() if len(names) > 1}
    alone = {fold(names[0]) for names in pieces.values() if len(names) == 1}
    first = alone | {names[0] for names in several.values()}
    later = {name for names in several.values() for name in names[1:]}
    if later and 2 * len(later & first) >= len(later):
        return True
    for cell, names in several.items():
        if alone.intersection(names):
            raise CxrflowError(
                f"{source}: {cell!r} could be one class or {len(names)} findings. Write several "
                "findings as A|B, or take the sign out of the class's name."
            )
    return False
