import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrflow.imaging.decoding import RefusedImage, decode
from cxrflow.imaging.grey import to_grey


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@given(
    depth=st.sampled_from([1, 2, 4, 8, 16]),
    width=st.integers(32, 45),
    rows=st.sampled_from([40, 40, 39, 41]),
    pieces=st.integers(1, 4),
    junk=st.sampled_from([b"", b"", b"\0\0\0"]),
    transparent=st.booleans(),
)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_a_grey_png_reads_as_libpng_alone_reads_it(depth, width, rows, pieces, junk, transparent):
    rng = np.random.default_rng(width)
    filtered = rng.integers(0, 256, (rows, 1 + (width * depth + 7) // 8), np.uint8)
    filtered[:, 0] %= 5
    packed = np.frombuffer(zlib.compress(filtered) + junk, np.uint8)
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIB4x", width, 40, depth))
    data += chunk(b"tRNS", b"\0\0") * transparent
    data += b"".join(chunk(b"IDAT", part.tobytes()) for part in np.array_split(packed, pieces))
    data += chunk(b"IEND", b"")
    try:
        pixels = decode(data).pixels
    except RefusedImage:
        assert rows < 40
    else:
        np.testing.assert_array_equal(pixels, to_grey(imagecodecs.png_decode(data)))


@pytest.mark.parametrize("depth", [8, 16])
def test_a_stream_that_was_damaged_before_its_chunk_was_sealed_is_refused(depth):
    filtered = np.random.default_rng(0).integers(0, 5, (40, 1 + 5 * depth), np.uint8)
    packed = bytearray(zlib.compress(filtered, 0))
    packed[20] ^= 64
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIB4x", 40, 40, depth))
    with pytest.raises(RefusedImage, match="damaged"):
        decode(data + chunk(b"IDAT", bytes(packed)) + chunk(b"IEND", b""))
