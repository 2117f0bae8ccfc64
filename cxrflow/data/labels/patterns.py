"""The regular expressions with which a user finds a class or a patient in each path."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cxrflow.data.spelling import tidy
from cxrflow.errors import CxrflowError

_Role = Literal["label", "patient"]


@dataclass(frozen=True)
class PathPattern:
    role: _Role
    pattern: re.Pattern[str]

    @classmethod
    def of(cls, role: _Role, text: str | None) -> "PathPattern | None":
        if not text:
            return None
        try:
            pattern = re.compile(text)
        except re.error as error:
            raise CxrflowError(
                f"--{role}-pattern '{text}' is not a regular expression: {error}. "
                "An example is '^([^_]+)_'."
            ) from None
        if pattern.groups > 1 and role not in pattern.groupindex:
            raise CxrflowError(
                f"--{role}-pattern '{text}' has {pattern.groups} groups. "
                f"Keep one, or mark the {role} as (?P<{role}>...)."
            )
        return cls(role, pattern)

    def find(self, paths: Sequence[str]) -> list[str | None]:
        """What it finds in each file's name or, if it fits no name, in its relative path."""
        group = self.pattern.groupindex.get(self.role, self.pattern.groups)
        for texts in ([path.rpartition("/")[2] for path in paths], paths):
            found = [m and (tidy(m[group] or "") or None) for m in map(self.pattern.search, texts)]
            if any(found) or not paths:
                return found
        raise CxrflowError(
            f"--{self.role}-pattern '{self.pattern.pattern}' finds no {self.role} in any path, "
            f"such as {paths[0]!r}. Correct it or leave it out."
        )
