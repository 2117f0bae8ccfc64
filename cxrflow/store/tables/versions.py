"""Opening a Lance table at its newest intact version, and creating one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import lance
import pyarrow as pa

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.store.tables import lance_private


class DamagedTable(CxrflowError):
    def __init__(self, location: str, cause: object) -> None:
        self.cause = str(cause).partition(", location:")[0].partition(", /")[0]
        super().__init__(f"{location} is damaged ({self.cause}). Run `cxrflow verify --repair`.")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CxrflowError, (str(self),)


def open_dataset(location: str, session: lance.Session | None) -> lance.LanceDataset | None:
    """The newest version of a table, or None until its first commit has landed."""
    try:
        return lance.dataset(location, session=session, storage_options=_options(location))
    except ValueError as error:
        # Lance raises the same type when the storage fails, which must never read as empty.
        if lance_private.NO_TABLE.search(str(error)):
            return None
        with _locked(f"{location}/{lance_private.VERSIONS_FOLDER}"):
            return _last_intact(location, error)


def create_dataset(location: str, schema: pa.Schema, session: lance.Session) -> lance.LanceDataset:
    # Lance's own "create" lets the later of two racing writers overwrite the earlier.
    # A commit that insists on being version 1 fails for the loser instead.
    lost = None
    try:
        lance.LanceDataset.commit(
            location,
            lance.LanceOperation.Overwrite(schema, []),
            read_version=0,
            max_retries=0,
            storage_options=_options(location),
        )
    except OSError as error:
        lost = error
    if (dataset := open_dataset(location, session)) is None:
        raise lost or OSError(f"The new table {location} has gone.")
    return dataset


def _options(location: str) -> dict[str, str]:
    if not locations.is_remote(location):
        return {"local_fsync": "true"}
    from cxrflow.s3 import lance_options

    return lance_options()


def _last_intact(location: str, failure: Exception) -> lance.LanceDataset | None:
    """Step back over the versions that a power cut tore, and free their numbers for new commits."""
    sizes = {file.location: file.size for file in locations.files_under(location)}
    manifests = sorted(filter(lance_private.MANIFEST.search, sizes), key=lance_private.version_of)
    torn: list[str] = []
    dataset = None
    for manifest in reversed(manifests):
        dataset = _open_manifest(location, manifest)
        if dataset is not None and (not torn or _has_its_files(dataset, location, sizes)):
            break
        torn.append(manifest)
    else:
        if not torn or lance_private.version_of(torn[-1]) > 1:
            raise DamagedTable(location, "no version of it is whole") from failure
        dataset = None
    with suppress(OSError, CxrflowError):  # A read-only store can still be read.
        for manifest in reversed(torn):
            locations.remove(manifest)
    return dataset


def _open_manifest(location: str, manifest: str) -> lance.LanceDataset | None:
    """None only if the fault lies in the manifest's own bytes."""
    if not locations.read_bytes(manifest).endswith(lance_private.MANIFEST_MAGIC):
        return None
    try:
        version = lance_private.version_of(manifest)
        return lance.dataset(location, version, storage_options=_options(location))
    except ValueError as error:
        if lance_private.BAD_MANIFEST.search(str(error)):
            return None
        raise OSError(f"Cannot open {location}: {error}") from error


def _has_its_files(dataset: lance.LanceDataset, location: str, sizes: dict[str, int]) -> bool:
    for fragment in dataset.get_fragments():
        data, deletions = lance_private.data_files(fragment), lance_private.deletion_files(fragment)
        if any(sizes.get(f"{location}/{path}") != size for path, size in data.items()):
            return False
        if not all(sizes.get(f"{location}/{path}") for path in deletions):
            return False
    folders = (
        f for index in dataset.describe_indices() for f in lance_private.index_folders(index)
    )
    indices = tuple(f"{location}/{folder}/" for folder in folders)
    return all(size for path, size in sizes.items() if path.startswith(indices))


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep a second process from deleting the commit that the first made under a freed number."""
    if locations.is_remote(folder):
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
