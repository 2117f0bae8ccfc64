"""From the bytes of any supported file to pixels, or to a refusal that gives the cause."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL.Image import DecompressionBombError

from cxrflow.imaging.formats import HEAD_BYTES, MAX_PIXELS, format_of
from cxrflow.imaging.grey import Decoded
from cxrflow.imaging.pictures import decode_bmp, decode_jpeg, decode_webp
from cxrflow.imaging.png import decode_png
from cxrflow.imaging.quiet import quiet
from cxrflow.imaging.refusals import OUT_OF_MEMORY, RefusedImage, check_file_size

__all__ = ["Decoded", "RefusedImage", "decode", "read_image"]


_PEAK_BYTES = 16 * MAX_PIXELS


def _decode_dicom(data: bytes) -> Decoded:
    from cxrflow.imaging.dicom.reading import decode_dicom  # pydicom is slow to import

    return decode_dicom(data)


def _decode_tiff(data: bytes) -> Decoded:
    from cxrflow.imaging.tiff import decode_tiff

    return decode_tiff(data)


_DECODERS = {
    "BMP": decode_bmp,
    "DICOM": _decode_dicom,
    "JPEG": decode_jpeg,
    "PNG": decode_png,
    "TIFF": _decode_tiff,
    "WEBP": decode_webp,
}


def decode(data: bytes) -> Decoded:
    """Decode a file's bytes. Any number of threads may call this at once.

    RefusedImage is permanent for these bytes. Transient errors, such as MemoryError, propagate.
    """
    if not data:
        raise RefusedImage("empty: the file has no bytes")
    check_file_size(len(data))
    found = format_of(data[:HEAD_BYTES])
    if found is None:
        raise RefusedImage("not an image: the content is not PNG, JPEG, TIFF, WebP, BMP or DICOM")
    try:
        with quiet(), np.errstate(all="ignore"):
            decoded = _DECODERS[found](data)
    except (RefusedImage, ImportError, MemoryError):
        raise
    except DecompressionBombError:
        raise RefusedImage("too large: more pixels than Pillow's MAX_IMAGE_PIXELS allows") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # Pillow's own OSErrors have no number.
            raise
        _require_memory()
        # Damage surfaces as almost any exception, and its text may quote a patient's details.
        raise RefusedImage(
            f"unreadable: the {found} data is damaged or of a kind that is not supported "
            f"({type(error).__name__}); export it again"
        ) from None
    pixels = np.require(decoded.pixels, requirements=["C", "W"])
    if pixels.min() == pixels.max():
        raise RefusedImage("flat: every pixel has the same value")
    return replace(decoded, pixels=pixels)


def _require_memory() -> None:
    """Codecs report a failed allocation as damage, so that is trusted only if memory is free.

    The pages are never touched, so this uses none.
    """
    try:
        np.empty(_PEAK_BYTES, np.uint8)
    except MemoryError:
        raise MemoryError("decoding failed with little memory to spare") from None


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """The picture in a file as uint8 (height, width): upright, bone white, full size."""
    try:
        check_file_size(Path(path).stat().st_size)
        return decode(Path(path).read_bytes()).pixels
    except OSError as error:
        raise RefusedImage(f"unreadable: {error.strerror} ({path})") from None
    except MemoryError:
        raise RefusedImage(f"unreadable: {OUT_OF_MEMORY} ({path})") from None
    except RefusedImage as refusal:
        raise RefusedImage(f"{refusal} ({path})") from None
