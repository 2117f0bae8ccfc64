"""PNG files, through libpng: it is faster than Pillow, and keeps all 16 bits of colour."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

from cxrflow.imaging.grey import Decoded, to_grey, upright
from cxrflow.imaging.pictures import exif_orientation
from cxrflow.imaging.refusals import RefusedImage, check_frames, check_shape, truncated

_GREY = 0


def decode_png(data: bytes) -> Decoded:
    from imagecodecs import DeflateError, deflate_decode, png_decode

    depth, orientation, grey_bytes = 0, None, 0
    head, packed = [data[:8]], []
    damaged = False
    for kind, body, checksum in _chunks(data):
        if kind == b"IHDR":
            width, height, depth, colours, interlaced = struct.unpack_from(">IIBBxxB", body)
            check_shape(height, width)
            if colours == _GREY and not interlaced:
                grey_bytes = height * (1 + (width * depth + 7) // 8)
        elif kind == b"acTL":
            check_frames(int.from_bytes(body[:4]))
        elif kind == b"eXIf":
            orientation = exif_orientation(bytes(body))
        elif kind == b"IDAT":
            damaged |= zlib.crc32(body, zlib.crc32(kind)) != checksum
            packed.append(body)
        if not packed:
            head += _framed(kind, body, checksum)
    # libpng would notice too, but imagecodecs then never frees the picture it had begun.
    if damaged:
        raise RefusedImage("unreadable: the PNG data fails its checksum; copy it again")
    if grey_bytes and packed:
        # libdeflate unpacks twice as fast as libpng, which is left to judge any irregular stream.
        with suppress(DeflateError):
            stored = zlib.compress(deflate_decode(b"".join(packed), out=grey_bytes), 0)
            data = b"".join([*head, *_framed(b"IDAT", stored), *_framed(b"IEND", b"")])
    return Decoded(upright(to_grey(png_decode(data)), orientation), "PNG", depth)


def _framed(kind: bytes, body: bytes | memoryview, checksum: int | None = None) -> list:
    checksum = zlib.crc32(body, zlib.crc32(kind)) if checksum is None else checksum
    return [len(body).to_bytes(4), kind, body, checksum.to_bytes(4)]


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, int]]:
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
