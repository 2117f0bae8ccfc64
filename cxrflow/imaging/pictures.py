"""JPEG, WebP and BMP files.

Pillow's format classes are built directly, so that no other of its readers sees the bytes.
"""

import io
import struct

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, WebPImagePlugin

from cxrflow.imaging.grey import Decoded, to_grey, upright
from cxrflow.imaging.jpeg import check_jpeg
from cxrflow.imaging.refusals import check_shape, truncated

_BMP_RUN_LENGTH = (1, 2)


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
    image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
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


def _pixels(image: Image.Image) -> np.ndarray:
    orientation = exif_orientation(image.info.get("exif", b""))
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGB")
    return upright(to_grey(np.asarray(image)), orientation)


def exif_orientation(exif: bytes) -> object:
    """Viewers show a picture whose EXIF block is broken as it is stored, and so do we."""
    if not exif:
        return None
    tags = Image.Exif()
    try:
        tags.load(exif)
    except (SyntaxError, struct.error):
        return None
    return tags.get(ExifTags.Base.Orientation)
