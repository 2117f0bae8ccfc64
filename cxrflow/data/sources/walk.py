"""List the files of a source without opening any of them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from cxrflow.errors import CxrflowError
from cxrflow.locations import STORE_MARKER

CLUTTER = frozenset({"__MACOSX", "DICOMDIR", "dicomdir", "Dicomdir", "$RECYCLE.BIN", "@eaDir"})
# One slash is enough, because a Path collapses the two.
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_INT64_MASK = 2**63 - 1
_FILE = pa.struct({"path": pa.string(), "size": pa.int64(), "stamp": pa.int64()})

_FolderId = tuple[int, int]


@dataclass(frozen=True)
class Listing:
    """The path, size and stamp of the files under `root`, sorted by path.

    A stamp is an int64 that changes when its file does. `skipped` counts the files left out by
    their path or type, and `unreadable` holds (path, cause) for what could not be looked at.
    """

    root: str
    files: pa.Table
    skipped: int
    unreadable: list[tuple[str, str]]

    @classmethod
    def of(
        cls,
        root: str,
        files: list[tuple[str, int, int]],
        skipped: int,
        unreadable: list[tuple[str, str]],
    ) -> "Listing":
        rows = pa.Table.from_struct_array(pa.array(files, _FILE))
        return cls(root, rows.sort_by("path"), skipped, sorted(unreadable))

    @property
    def paths(self) -> list[str]:
        return self.files["path"].to_pylist()


def find_files(source: Path | str) -> Listing:
    """List a folder, or one file. Links below the root are followed but keep their own paths."""
    given, source = str(source), Path(source)
    walk = _Walk()
    try:
        status = source.stat()
        root = (source if source.is_dir() else source.parent).resolve()
        if not _is_utf8(str(root / source.name)):
            raise CxrflowError(f"The path {_escape(str(source))} is not valid UTF-8. Rename it.")
        if source.is_file():
            walk.files.append((str(root / source.name), status.st_size, _stamp(status)))
        elif not source.is_dir():
            raise CxrflowError(f"{source} is neither a file nor a folder. Give one of those.")
        elif (root / STORE_MARKER).is_file():
            raise CxrflowError(f"{source} is a cxrflow store. Give the folder of images instead.")
        else:
            walk.run(root)
    except OSError as error:
        if _URI.match(given):
            raise CxrflowError(
                f"{given} is a URI, and a source must be on a file system. "
                "Mount or copy it, and give that folder."
            ) from None
        raise CxrflowError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    return Listing.of(str(root), walk.files, walk.skipped, walk.unreadable)


class _Walk:
    """A walk in progress. Each folder waits with its ancestors, which is how loops are seen."""

    def __init__(self) -> None:
        self.files: list[tuple[str, int, int]] = []
        self.skipped = 0
        self.unreadable: list[tuple[str, str]] = []
        self._waiting: list[tuple[str, frozenset[_FolderId]]] = []

    def run(self, root: Path) -> None:
        # A link to a folder above the root is a loop too, and would bring in the root's siblings.
        self._visit(str(root), frozenset(_identify(f.stat()) for f in (root, *root.parents)))
        while self._waiting:
            folder, ancestors = self._waiting.pop()
            try:
                self._visit(folder, ancestors)
            except OSError as error:
                self.unreadable.append((folder, f"the folder cannot be listed: {error.strerror}"))

    def _visit(self, folder: str, ancestors: frozenset[_FolderId]) -> None:
        if os.access(f"{folder}/{STORE_MARKER}", os.F_OK):
            return
        folders = []
        for entry in os.scandir(folder):
            name = entry.name
            if name[0] == "." or name in CLUTTER:
                self._skip(entry)
            elif not name.isascii() and not _is_utf8(name):
                self.unreadable.append((_escape(entry.path), "the name is not valid UTF-8"))
            else:
                try:
                    status = entry.stat()
                except OSError as error:
                    kind = "broken link" if entry.is_symlink() else "cannot be read"
                    self.unreadable.append((entry.path, f"{kind}: {error.strerror}"))
                    continue
                if entry.is_file():
                    self.files.append((entry.path, status.st_size, _stamp(status)))
                elif entry.is_dir():
                    folders.append((entry, _identify(status)))
                else:
                    self.skipped += 1
        for entry, identity in folders:
            if identity not in ancestors:
                self._waiting.append((entry.path, ancestors | {identity}))

    def _skip(self, entry: os.DirEntry[str]) -> None:
        """Count a file or a link as one, and a folder as the files in it."""
        if not entry.is_dir(follow_symlinks=False):
            self.skipped += 1
            return
        for _, folders, files in os.walk(entry.path):
            if STORE_MARKER in files:
                folders.clear()
            else:
                self.skipped += len(files)


def _stamp(status: os.stat_result) -> int:
    # The change time catches a rewrite that restores the modification time, as `cp -p` does.
    return (status.st_mtime_ns + 1_000_003 * status.st_ctime_ns) & _INT64_MASK


def _identify(status: os.stat_result) -> _FolderId:
    return status.st_dev, status.st_ino


def _escape(path: str) -> str:
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def _is_utf8(path: str) -> bool:
    return _escape(path) == path
