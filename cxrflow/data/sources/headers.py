"""What a few bytes of a file tell before it is hashed or decoded."""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.images import Values, among
from cxrflow.data.sources.names import has_extension
from cxrflow.imaging.formats import HEAD_BYTES, format_of, is_image
from cxrflow.imaging.quiet import quiet

IDS = ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "AccessionNumber", "PatientID")
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_HEADER_BYTES, _SAMPLE = 1 << 17, 8


def likely_images(paths: Values) -> Values:
    """The files with an image's extension, or with one under which a sample holds an image."""
    named = np.asarray(has_extension(paths))
    others = paths.filter(~named)
    endings = pc.replace_substring_regex(others, r"(?s)^.*?(\.[A-Za-z]{1,8})?$", r"\1")
    kept = []
    for ending in pc.unique(endings).to_pylist():
        own = others.filter(pc.equal(endings, ending))
        sample = own.take(np.unique(np.linspace(0, len(own) - 1, _SAMPLE).astype(int)))
        if any(is_image(path, _start(path, HEAD_BYTES)) for path in sample.to_pylist()):
            kept.append(ending)
    return paths.filter(
        named | among(paths, others.filter(among(endings, pa.array(kept, "string"))))
    )


def dicom_ids(paths: Sequence[str]) -> list[dict[str, str]]:
    """Those of ``IDS`` that each file's header has, if it is DICOM."""
    return [{} if path.lower().endswith(_PICTURES) else _ids(path) for path in paths]


def _ids(path: str) -> dict[str, str]:
    start = _start(path, _HEADER_BYTES)
    if format_of(start[:HEAD_BYTES]) != "DICOM":
        return {}
    from pydicom import dcmread

    try:
        with quiet():
            header = dcmread(
                io.BytesIO(start), stop_before_pixels=True, force=True, specific_tags=list(IDS)
            )
            return {name: str(header.get(name)).strip(" \0") for name in IDS if header.get(name)}
    except Exception:  # The decoder will refuse such a file, and give the cause.
        return {}


def _start(path: str, size: int) -> bytes:
    try:
        return locations.read_bytes(path, size)
    except OSError:
        return b""
