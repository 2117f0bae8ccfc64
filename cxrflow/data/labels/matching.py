"""Find the image file that each name in a table or list refers to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cxrflow.data.sources.names import EXTENSION
from cxrflow.data.spelling import fold, part_named, tidy
from cxrflow.errors import CxrflowError

_EXTENSION = re.compile(EXTENSION)


class FileIndex:
    """The images under a root, looked up by the ends of their paths.

    Keys ignore case, spacing and extension. Files that share a key are told apart by `_distance`.
    """

    def __init__(self, root: str, relative_paths: Sequence[str]) -> None:
        self._root = root
        self._paths = [tidy(path) for path in relative_paths]
        self._prefix = fold(root).rstrip("/") + "/"
        self._keys = [_key(path) for path in self._paths]
        self._by_depth: dict[int, dict[str, list[int]]] = {}

    def match(self, source: Path, names: Sequence[tuple[int, str]]) -> dict[int, list[int]]:
        """Map a file's position to those of the (line, name) pairs from `source` that mean it."""
        wanted = [normalise(name) for _, name in names]
        keys = [_key(name) for name in wanted]
        found = [self._ending_in(key) for key in keys]
        self._add_moved(keys, found)

        claims: dict[int, list[tuple[int, int]]] = defaultdict(list)
        doubtful = []
        for row, files in enumerate(found):
            if len(files) == 1:
                claims[files[0]].append((_distance(wanted[row], self._paths[files[0]]), row))
            elif files:
                doubtful.append(row)
        for row in doubtful:
            distance, files = self._nearest(wanted[row], found[row])
            if len(files) > 1:
                line, name = names[row]
                shown = ", ".join(self._paths[file] for file in files[:3])
                raise CxrflowError(
                    f"{source}, line {line}: {name!r} is ambiguous: it fits {len(files)} files "
                    f"({shown}). Give its path below {self._root}."
                )
            claims[files[0]].append((distance, row))

        matches = {}
        for file, rows in claims.items():
            nearest = min(rows)[0]
            matches[file] = sorted(row for distance, row in rows if distance == nearest)
        self._check_zeros(source, names, [r for r, files in enumerate(found) if not files], matches)
        if self._paths and not matches:
            example = next((name for _, name in names if name), "")
            raise CxrflowError(
                f"{source} names none of the images in {self._root}: it has {example!r} where the "
                f"folder has {self._paths[0]!r}. Check the folder and, for a table, --path-column."
            )
        return matches

    def _ending_in(self, key: str) -> list[int]:
        depth = key.count("/") + 1
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file, own in enumerate(self._keys):
                index["/".join((self._prefix + own).rsplit("/", depth)[-depth:])].append(file)
        return self._by_depth[depth].get(key, [])

    def _add_moved(self, keys: list[str], found: list[list[int]]) -> None:
        """Match paths written where the root had another place or name, by cutting their start."""
        pairs = list(zip(keys, found, strict=True))
        lost = [row for row, (key, files) in enumerate(pairs) if not files and "/" in key]
        # If some rows name the root itself, the rest are about other folders.
        if not lost or any(files and len(key) > len(self._keys[files[0]]) for key, files in pairs):
            return
        by_key = defaultdict(list)
        for file, key in enumerate(self._keys):
            by_key[key].append(file)
        root_part = part_named(Path(self._root).name)
        for row in lost:
            rest = keys[row]
            while "/" in rest and not found[row]:
                cut, rest = rest.split("/", 1)
                # train/1.png is not the 1.png of a root called test.
                if rest in by_key and not (root_part and part_named(cut) not in (None, root_part)):
                    found[row] = by_key[rest]

    def _nearest(self, name: str, files: list[int]) -> tuple[int, list[int]]:
        distances = [_distance(name, self._paths[file]) for file in files]
        least = min(distances)
        files = [file for file, distance in zip(files, distances, strict=True) if distance == least]
        # A name that is a file's whole path below the root means that file.
        return least, [file for file in files if self._keys[file] == _key(name)] or files

    def _check_zeros(
        self,
        source: Path,
        names: Sequence[tuple[int, str]],
        lost: list[int],
        matches: dict[int, list[int]],
    ) -> None:
        """Stop at a row 123 with no file beside a file 00123 with no row."""
        padded = {}
        for file, key in enumerate(self._keys):
            if file not in matches and (stem := key.rpartition("/")[2]).startswith("0"):
                padded[stem.lstrip("0") or "0"] = file
        for row in lost:
            line, name = names[row]
            if name.isdigit() and name in padded:
                raise CxrflowError(
                    f"{source}, line {line}: no image is called {name!r}, but there is "
                    f"{self._paths[padded[name]]!r}. Spreadsheets drop leading zeros: format the "
                    "column as text and restore them."
                )


def normalise(name: str) -> str:
    """A name with forward slashes, and without the dots and slashes that may lead it."""
    name = tidy(name).replace("\\", "/")
    if "/" in name:
        name = posixpath.normpath(name).lstrip("/")
        while name.startswith("../"):
            name = name[3:]
    return name


def _stem(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if _EXTENSION.fullmatch(dot + extension) else path


def _key(path: str) -> str:
    return fold(_stem(path))


def _distance(name: str, path: str) -> int:
    """0 if a name is spelt as the path is; 1 is added for another case, 2 for another extension."""
    if path.endswith(name):
        return 0
    shared = min(name.count("/"), path.count("/")) + 1
    name, path = ("/".join(text.rsplit("/", shared)[-shared:]) for text in (name, path))
    stem, own = _stem(name), _stem(path)
    other_extension = stem != name and name[len(stem) :].lower() != path[len(own) :].lower()
    return (stem != own) + 2 * other_extension
