"""PNG files, through libraries that are faster than Pillow and keep all 16 bits of colour."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from cxrflow.imaging.grey import Decoded, to_grey, upright
from cxrflow.imaging.pictures import exif_orientation
from cxrflow.imaging.refusals import RefusedImage, check_frames, check_shape, truncated

_GREY = 0
_HEADER_END = 33


def decode_png(data: bytes) -> Decoded:
    from imagecodecs import DeflateError, png_decode

    depth, orientation, packed = 0, None, []
    plain = damaged = False
    for kind, body, checksum in _chunks(data):
        if kind == b"IHDR":
            width, height, depth, colours, interlaced = struct.unpack_from(">IIBBxxB", body)
            check_shape(height, width)
            plain = colours == _GREY and depth in (8, 16) and not interlaced
        elif kind == b"acTL":
            check_frames(int.from_bytes(body[:4]))
        elif kind == b"eXIf":
            orientation = exif_orientation(bytes(body))
        elif kind == b"tRNS":
            plain = False
        elif kind == b"IDAT":
            damaged |= zlib.crc32(body, zlib.crc32(kind)) != checksum
            packed.append(body)
    # libpng would notice too, but imagecodecs then never frees the picture it had begun.
    if damaged:
        raise RefusedImage("unreadable: the PNG data fails its checksum; copy it again")
    samples = None
    if plain:
        with suppress(DeflateError):  # libpng is left to judge any irregular stream.
            samples = _plain_grey(data[:_HEADER_END], b"".join(packed), height, width, depth)
    grey = to_grey(png_decode(data) if samples is None else samples)
    return Decoded(upright(grey, orientation), "PNG", depth)


def _plain_grey(header: bytes, packed: bytes, height: int, width: int, depth: int) -> np.ndarray:
    """The usual radiograph, in half of libpng's time.

    kornia-rs is quick at undoing the row filters, but ignores the checksum of the zlib stream.
    So libdeflate inflates and checks that, and kornia-rs is given it back uncompressed.
    """
    from imagecodecs import deflate_decode, deflate_encode
    from kornia_rs import io

    rows = deflate_encode(deflate_decode(packed, out=height * (1 + width * depth // 8)), 0)
    file = b"".join([header, *_chunk_parts(b"IDAT", rows), *_chunk_parts(b"IEND", b"")])
    read = io.decode_image_png_u8 if depth == 8 else io.decode_image_png_u16
    return read(file, (height, width), "mono")


def _chunk_parts(kind: bytes, body: bytes | bytearray) -> list[bytes | bytearray]:
    return [len(body).to_bytes(4), kind, body, zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)]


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
