"""What the markers of a JPEG or JPEG-LS stream say, and whether the stream is complete.

libjpeg fills in missing data without an error, so completeness has to be checked here.
"""

import struct
from dataclasses import dataclass

from cxrflow.imaging.refusals import RefusedImage, check_shape, truncated

_JFIF, _START_OF_SCAN, _JPEG_LS = 0xE0, 0xDA, 0xF7
_START_OF_FRAME = {*range(0xC0, 0xD0), _JPEG_LS} - {0xC4, 0xC8, 0xCC}
_END_OF_IMAGE = b"\xff\xd9"


@dataclass(frozen=True)
class JpegHeader:
    precision: int
    channels: int
    lossless: bool
    jfif: bool


def check_jpeg(data: bytes) -> JpegHeader:
    """Read the header of a stream, refusing one that is too large or has no end."""
    at, jfif, header = 2, False, None
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 10:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker in (0x00, 0xFF):  # filler between segments
            at += 1
            continue
        jfif |= marker == _JFIF
        if marker in _START_OF_FRAME:
            precision, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
            check_shape(height, width, channels=channels)
            header = JpegHeader(precision, channels, marker & 3 == 3, jfif)
        if marker == _START_OF_SCAN:
            if header is None:
                raise RefusedImage("unreadable: the JPEG data has no frame header")
            # Searching from here passes over the end of an embedded thumbnail.
            if data.find(_END_OF_IMAGE, at) >= 0:
                return header
            break
        at += 2 + length
    raise truncated()
