"""Files kept beside the tables: immutable blobs named by hash, and training checkpoints."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from cxrflow.atomic import replacing
from cxrflow.errors import CxrflowError
from cxrflow.hashing import canonical_json, content_hash


@dataclass(frozen=True)
class Artifacts:
    folder: Path

    def put(self, data: bytes) -> str:
        digest = content_hash(data)
        if not (self.folder / digest).exists():
            _write(self.folder / digest, data)
        return digest

    def path(self, digest: str) -> Path:
        path = self.folder / digest
        if not path.exists():
            raise CxrflowError(f"The store has lost the file {path}. Restore it from a backup.")
        return path

    def put_json(self, value: object) -> str:
        return self.put(canonical_json(value))

    def json(self, digest: str) -> Any:
        return json.loads(self.path(digest).read_bytes())

    def put_arrays(self, arrays: dict[str, np.ndarray]) -> str:
        return self.put(safetensors.numpy.save(arrays))

    def arrays(self, digest: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(self.path(digest))


@dataclass(frozen=True)
class Checkpoints:
    """The last finished epoch of each fine-tuning that has no weights yet, by training key."""

    folder: Path

    def save(self, training: str, data: bytes) -> None:
        _write(self.folder / training, data)

    def load(self, training: str) -> bytes | None:
        try:
            return (self.folder / training).read_bytes()
        except FileNotFoundError:
            return None

    def discard(self, training: str) -> None:
        (self.folder / training).unlink(missing_ok=True)


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as file:
        file.write(data)
