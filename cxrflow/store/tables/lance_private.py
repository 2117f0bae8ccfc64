"""All that cxrflow knows of Lance beyond its API: a table's files, and the text of its errors.

pyproject.toml therefore admits one major release of pylance at a time. Paths start at the table.
"""

import re
from typing import Any

import lance

VERSIONS_FOLDER = "_versions"
MANIFEST = re.compile(r"/(\d{20})\.manifest\Z")
MANIFEST_MAGIC = b"LANC"
TEMPORARY_FILE = re.compile(r"/\.tmp[^/]*$|#\d+$")

# The type of an exception does not tell these apart.
NO_TABLE = re.compile(r"\ADataset at path .* was not found", re.DOTALL)
BAD_MANIFEST = re.compile(r"corrupt|protobuf|invalid format", re.IGNORECASE)
BAD_FILE = re.compile(r"not found:|corrupt|invalid range|Error\(Arrow", re.IGNORECASE)
STORAGE_FAILURE = re.compile(r"os error|S3 error")


def version_of(manifest: str) -> int:
    """Names count down from the largest 64-bit number, so the newest version sorts first."""
    return 2**64 - 1 - int(manifest.rpartition("/")[2].partition(".")[0])


def data_files(fragment: lance.LanceFragment) -> dict[str, int | None]:
    """With the size that the manifest records for each."""
    return {f"data/{file.path}": file.file_size_bytes for file in fragment.metadata.files}


def deletion_files(fragment: lance.LanceFragment) -> list[str]:
    file = fragment.metadata.deletion_file
    return [str(file.path(fragment.fragment_id))] if file else []


def index_folders(index: Any) -> list[str]:
    return [f"_indices/{segment.uuid}" for segment in index.segments]
