"""Files by location: a path of this machine, or an ``s3://`` URI."""

import errno
import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from cxrflow.errors import CxrflowError

Location = str | os.PathLike[str]

STORE_MARKER = "cxrflow-store.json"
"""The file by which a folder is known to be a store."""


@dataclass(frozen=True)
class File:
    location: str
    size: int
    modified: float


def is_remote(location: Location) -> bool:
    return os.fspath(location).startswith("s3://")


def absolute(location: Location) -> str:
    """The form that the store keeps: an absolute path, or a URI with no closing slash."""
    text = os.fspath(location)
    if is_remote(text):
        return text.rstrip("/")
    if "://" in text:
        raise CxrflowError(
            f"{text} is not a path or an s3:// URI. For other object stores, use their "
            "S3-compatible endpoint: an s3:// URI with AWS_ENDPOINT_URL."
        )
    return str(Path(text).expanduser().absolute())


def is_file(location: Location) -> bool:
    if not is_remote(location):
        return Path(location).is_file()
    return any(entry["uri"] == location for entry in islice(_s3().objects(location), 1))


def read_bytes(location: Location, limit: int | None = None) -> bytes:
    """The whole file, or its first ``limit`` bytes."""
    if is_remote(location):
        return bytes(_s3().read(location, limit))
    with Path(location).open("rb") as file:
        return file.read(limit)


@contextmanager
def replacing(location: Location) -> Iterator[BinaryIO]:
    """Yield a file whose content replaces ``location`` atomically and durably, if no error."""
    if is_remote(location):
        buffer = io.BytesIO()
        yield buffer
        _s3().write(location, buffer.getvalue())
        return
    path = Path(location).resolve()
    _make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(location: Location, data: bytes) -> None:
    with replacing(location) as file:
        file.write(data)


def touch(location: str) -> None:
    """Make an empty file, or set its time to now. That takes no space on a disk."""
    if is_remote(location):
        _s3().write(location, b"")
    else:
        Path(location).parent.mkdir(exist_ok=True)
        Path(location).touch()


def check_writable(location: Location) -> str:
    """The absolute form of an output file's location, checked before the work that fills it."""
    place = absolute(location)
    if not is_remote(place) and (
        Path(place).is_dir() or not os.access(Path(place).parent, os.W_OK)
    ):
        raise CxrflowError(f"Cannot write {place}. Name a file in a writable folder that exists.")
    return place


@contextmanager
def local_copy(location: Location) -> Iterator[Path]:
    """A path with the file's name and content, for libraries that need one."""
    if not is_remote(location):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / Path(location).name
        copy.write_bytes(read_bytes(location))
        yield copy


def names_in(folder: str) -> list[str]:
    """The files and folders directly in a folder; none if it does not exist."""
    if is_remote(folder):
        return list(_s3().names_in(folder))
    return [entry.name for entry in Path(folder).iterdir()] if Path(folder).is_dir() else []


def files_under(folder: str) -> list[File]:
    if is_remote(folder):
        found = _s3().objects(f"{folder}/")
        return [File(o["uri"], o["Size"], o["LastModified"].timestamp()) for o in found]
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                status = Path(parent, name).stat()
            except FileNotFoundError:  # A draft that has just been renamed.
                continue
            files.append(File(f"{parent}/{name}", status.st_size, status.st_mtime))
    return files


def remove(location: str) -> None:
    """Delete a file, or a folder with all in it. It need not exist."""
    if is_remote(location):
        _s3().delete([location, *(file.location for file in files_under(location))])
    elif os.path.lexists(location):
        if Path(location).is_dir():
            shutil.rmtree(location)
        else:
            Path(location).unlink(missing_ok=True)
        _sync_folder(Path(location).parent)


def sync_folders(folder: str) -> None:
    """fsync every directory under a folder, so that a library's deletions are durable."""
    for parent, _, _ in os.walk(folder):
        _sync_folder(Path(parent))


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """fsync a directory. Syncing a file does not make its directory entry durable."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A write-only folder cannot be opened, and some network file systems sync no folder.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _s3() -> ModuleType:
    from cxrflow import s3

    return s3
