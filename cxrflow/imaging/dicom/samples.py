"""The stored values of a DICOM frame, whatever its compression.

imagecodecs is called directly: registering it as a pydicom plugin would change how the calling
program's own pydicom reads files.
"""

import math
import struct
from contextlib import suppress

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array

from cxrflow.imaging.jpeg import check_jpeg
from cxrflow.imaging.refusals import RefusedImage, check_frames, check_shape, truncated

_JPEG_2000_START, _JPEG_2000_DATA, _JPEG_2000_END = b"\xff\x4f\xff\x51", b"\xff\x93", b"\xff\xd9"


def read_samples(dataset: Dataset) -> tuple[np.ndarray, str]:
    """Samples (rows, columns) or (rows, columns, 3), and their photometric interpretation."""
    syntax = dataset.file_meta.TransferSyntaxUID
    photometric = str(dataset.get("PhotometricInterpretation", "")).strip().upper()
    if syntax in uid.UncompressedTransferSyntaxes:
        samples = _native(dataset)
    elif syntax == uid.RLELossless:
        samples = _rle(dataset)
    elif syntax in uid.JPEG2000TransferSyntaxes:
        samples = _with_sign(_jpeg_2000(_frame(dataset)), dataset)
        photometric = "RGB" if photometric in ("YBR_ICT", "YBR_RCT") else photometric
    elif syntax in uid.JPEGLSTransferSyntaxes:
        frame = _frame(dataset)
        check_jpeg(frame)
        samples = _with_sign(imagecodecs.jpegls_decode(frame), dataset)
    elif syntax in uid.JPEGTransferSyntaxes:
        samples, photometric = _jpeg(_frame(dataset), photometric)
        samples = _with_sign(samples, dataset)
    else:
        name = syntax.name if syntax in uid.AllTransferSyntaxes else "this transfer syntax"
        raise RefusedImage(f"unreadable: {name} is not supported; export it uncompressed")

    shape = (dataset.Rows, dataset.Columns)
    if samples.shape not in (shape, (*shape, 3)):
        raise RefusedImage("unreadable: the pixel data is not of the size that the header gives")
    return samples, photometric


def _native(dataset: Dataset) -> np.ndarray:
    if "PixelData" in dataset:
        channels = 2 if dataset.PhotometricInterpretation == "YBR_FULL_422" else None
        channels = channels or dataset.SamplesPerPixel
        frame_bits = dataset.Rows * dataset.Columns * channels * dataset.BitsAllocated
        frames = 8 * len(dataset.PixelData) // frame_bits
        if not frames:
            raise truncated()
        check_frames(frames)
    return pixel_array(dataset, raw=True)


def _frame(dataset: Dataset) -> bytes:
    frames = list(generate_frames(dataset.PixelData, number_of_frames=1))
    check_frames(len(frames))
    return frames[0]


def _rle(dataset: Dataset) -> np.ndarray:
    """pydicom's own decoder is a Python loop, which is slow and holds the GIL."""
    frame = _frame(dataset)
    dtype = np.dtype(f"<u{dataset.BitsAllocated // 8}")
    shape = (dataset.SamplesPerPixel, dataset.Rows, dataset.Columns)
    # The decoder trusts the table of segments, so that is checked here.
    count, *offsets = struct.unpack_from("<16I", frame)
    bounds = [63, *offsets[:count], len(frame)]
    if count != shape[0] * dtype.itemsize or bounds != sorted(set(bounds)):
        raise RefusedImage("unreadable: the table of RLE segments is damaged")
    planes = _decode_rle(frame, dtype, math.prod(shape) * dtype.itemsize)
    samples = _stored_bits(np.frombuffer(planes, dtype).reshape(shape), dataset)
    return np.moveaxis(samples, 0, -1) if shape[0] > 1 else samples[0]


def _decode_rle(frame: bytes, dtype: np.dtype, size: int) -> bytes:
    """Zeros may pad a frame, but it has no end marker, and the first few of them may be data."""
    zeros = len(frame.rstrip(b"\0"))
    for end in (len(frame), *range(zeros, min(zeros + 4, len(frame)))):
        with suppress(imagecodecs.DicomrleError):
            if len(planes := imagecodecs.dicomrle_decode(frame[:end], dtype)) == size:
                return bytes(planes)
    raise RefusedImage("unreadable: the RLE data is not of the size that the header gives")


def _jpeg(frame: bytes, photometric: str) -> tuple[np.ndarray, str]:
    header = check_jpeg(frame)
    if header.channels != 3:
        return imagecodecs.jpeg8_decode(frame), photometric
    # Naming the same space twice turns off libjpeg's conversion, and with it its guess at the
    # space. A JFIF marker means YCbCr even where the DICOM header still says RGB.
    samples = imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB")
    return samples, "YBR_FULL" if header.jfif and not header.lossless else photometric


def _jpeg_2000(frame: bytes) -> np.ndarray:
    start = frame.index(_JPEG_2000_START)  # some writers wrap the stream in a JP2 container
    width, height, channels = struct.unpack_from(">II24xH", frame, start + 8)
    check_shape(height, width, channels=channels)
    # Padding may follow the end marker. Its bytes can occur in a header, but not in a tile's data.
    end = frame.find(_JPEG_2000_END, frame.rfind(_JPEG_2000_DATA))
    if end < 0:
        raise truncated()
    return imagecodecs.jpeg2k_decode(frame[start : end + 2], numthreads=1, planar=False)


def _with_sign(samples: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Give decompressed values the sign that the header states; most codecs know of none.

    Unsigned values are not masked: lossy coding overshoots BitsStored, and would wrap to black.
    """
    if (samples.dtype.kind == "i") == (dataset.get("PixelRepresentation") == 1):
        return samples
    return _stored_bits(samples, dataset)


def _stored_bits(samples: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Keep the low BitsStored bits of each sample, signed or not as the header says."""
    kind = "i" if dataset.get("PixelRepresentation") == 1 else "u"
    unused = max(8 * samples.itemsize - dataset.BitsStored, 0)
    return (samples.view(f"{kind}{samples.itemsize}") << unused) >> unused
