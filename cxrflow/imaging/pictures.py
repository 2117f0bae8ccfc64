"""PNG, JPEG, WebP and BMP files.

Pillow's format classes are built directly, because `Image.open` would apply a size limit that
belongs to the calling program.
"""

import io
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, WebPImagePlugin

from cxrflow.imaging.grey import Decoded, to_grey, upright
from cxrflow.imaging.jpeg import check_jpeg
from cxrflow.imaging.refusals import RefusedImage, check_frames, check_shape, truncated

_BMP_RUN_LENGTH = (1, 2)


def decode_png(data: bytes) -> Decoded:
    """libpng is faster than Pillow, and keeps all 16 bits of colour and of grey with alpha."""
    from imagecodecs import png_decode

    depth, orientation = 0, None
    damaged = False
    for kind, body, checksum in _png_chunks(data):
        if kind == b"IHDR":
            width, height, depth = struct.unpack_from(">IIB", body)
            check_shape(height, width)
        elif kind == b"acTL":
            check_frames(int.from_bytes(body[:4]))
        elif kind == b"eXIf":
            orientation = _orientation(bytes(body))
        elif kind == b"IDAT":
            damaged |= zlib.crc32(body, zlib.crc32(kind)) != checksum
    # libpng would notice too, but imagecodecs then never frees the picture it had begun.
    if damaged:
        raise RefusedImage("unreadable: the PNG data fails its checksum; copy it again")
    return Decoded(upright(to_grey(png_decode(data)), orientation), "PNG", depth)


def decode_jpeg(data: bytes) -> Decoded:
    """Only the first picture is read: phones append previews and depth maps to it."""
    header = check_jpeg(data)
    if header.precision != 8:
        from imagecodecs import jpeg8_decode

        return Decoded(to_grey(jpeg8_decode(data)), "JPEG", header.precision)
    return Decoded(_pixels(JpegImagePlugin.JpegImageFile(io.BytesIO(data))), "JPEG", 8)


def decode_webp(data: bytes) -> Decoded:
    if len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise truncated()
    try:
        image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    except Image.DecompressionBombError:  # this class checks Pillow's limit for itself
        raise RefusedImage("too large: more pixels than Pillow allows in a WebP file") from None
    check_shape(image.height, image.width, image.n_frames)
    return Decoded(_pixels(image), "WEBP", 8)


def decode_bmp(data: bytes) -> Decoded:
    image = BmpImagePlugin.BmpImageFile(io.BytesIO(data))
    check_shape(image.height, image.width)
    # Writers of uncompressed files often get the stated file size wrong; the rows cannot be.
    tile = image.tile[0]
    end = int.from_bytes(data[2:6], "little")
    if image.info["compression"] not in _BMP_RUN_LENGTH and isinstance(tile.args, tuple):
        end = tile.offset + tile.args[1] * image.height
    if len(data) < end:
        raise truncated()
    return Decoded(_pixels(image), "BMP", 8)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, int]]:
    """The type, body and checksum of each chunk before the end marker, which must be there."""
    at, view = 8, memoryview(data)
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if kind == b"IEND":
            return
        if not kind.isalpha() or end + 4 > len(data):
            break
        yield kind, view[at + 8 : end], int.from_bytes(view[end : end + 4])
        at = end + 4
    raise truncated()


def _pixels(image: Image.Image) -> np.ndarray:
    orientation = _orientation(image.info.get("exif", b""))
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    return upright(to_grey(np.asarray(image)), orientation)


def _orientation(exif: bytes) -> object:
    """Viewers show a picture whose EXIF block is broken as it is stored, and so do we."""
    if not exif:
        return None
    tags = Image.Exif()
    try:
        tags.load(exif)
    except (SyntaxError, struct.error):
        return None
    return tags.get(ExifTags.Base.Orientation)
