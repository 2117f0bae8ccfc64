"""Files kept beside the tables: content-addressed blobs, checkpoints and intents."""

import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cxrflow import locations
from cxrflow.errors import CxrflowError
from cxrflow.hashing import canonical_json, content_hash

DIGEST = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Artifacts:
    folder: str

    def location(self, digest: str) -> str:
        if not DIGEST.fullmatch(digest):
            raise CxrflowError(f"{digest!r} is not the hash of an artifact.")
        return f"{self.folder}/{digest}"

    def digests(self) -> set[str]:
        return {name for name in locations.names_in(self.folder) if DIGEST.fullmatch(name)}

    def put(self, data: bytes) -> str:
        digest = content_hash(data)
        locations.write_bytes(self.location(digest), data)
        return digest

    def read(self, digest: str) -> bytes:
        data = _read_if_present(self.location(digest))
        if data is None or content_hash(data) != digest:
            raise _damaged(self.location(digest), "missing" if data is None else "altered")
        return data

    def fault(self, digest: str) -> str | None:
        """``missing`` or ``altered``, unless the artifact is intact."""
        if (data := _read_if_present(self.location(digest))) is None:
            return "missing"
        return None if content_hash(data) == digest else "altered"

    def restore(self, digest: str, data: bytes) -> None:
        """Put back pretrained weights that were lost."""
        if content_hash(data) != digest:
            raise CxrflowError(
                f"These weights differ from those that {self.location(digest)} held. "
                "Restore that file from a backup."
            )
        self.put(data)

    def path(self, digest: str) -> Path:
        """A local file whose hash has been checked, for arrays and weights."""
        path = self.unchecked_path(digest)
        if _hash_of(path, path.stat().st_ctime_ns) != digest:
            raise _damaged(path, "altered")
        return path

    def unchecked_path(self, digest: str) -> Path:
        """For reading a header alone. An artifact on S3 is downloaded once to each machine."""
        if not locations.is_remote(self.folder):
            if not locations.is_file(self.location(digest)):
                raise _damaged(self.location(digest), "missing")
            return Path(self.location(digest))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        local = Artifacts(str(cache / "cxrflow"))
        if not locations.is_file(local.location(digest)):
            local.put(self.read(digest))
        return local.unchecked_path(digest)

    def put_json(self, value: object) -> str:
        return self.put(canonical_json(value))

    def json(self, digest: str) -> Any:
        return json.loads(self.read(digest))

    def put_arrays(self, arrays: dict[str, np.ndarray]) -> str:
        return self.put(safetensors.numpy.save(arrays))

    def arrays(self, digest: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(self.path(digest))


@functools.lru_cache(maxsize=64)
def _hash_of(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_if_present(location: str) -> bytes | None:
    try:
        return locations.read_bytes(location)
    except FileNotFoundError:
        return None


def _damaged(location: locations.Location, fault: str) -> CxrflowError:
    return CxrflowError(
        f"The store's file {location} is {fault}. Run `cxrflow verify --repair`, "
        "or restore it from a backup."
    )


@dataclass(frozen=True)
class Checkpoints:
    """The last finished epoch of each fine-tuning that has no weights yet, by training key."""

    folder: str

    def save(self, training: str, data: bytes) -> None:
        locations.write_bytes(f"{self.folder}/{training}", data)

    def load(self, training: str) -> bytes | None:
        return _read_if_present(f"{self.folder}/{training}")

    def discard(self, training: str) -> None:
        locations.remove(f"{self.folder}/{training}")


@dataclass(frozen=True)
class Intent:
    """A write-ahead record, in JSON, of work that must be finished even after a crash."""

    location: str

    def record(self, work: object) -> None:
        locations.write_bytes(self.location, canonical_json(work))

    def pending(self) -> Any:
        data = _read_if_present(self.location)
        return None if data is None else json.loads(data)

    def clear(self) -> None:
        locations.remove(self.location)
