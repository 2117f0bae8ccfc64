"""DICOM files: the header, the allow-list of tags, and the way to the pixel data."""

import io
import struct
import zlib

from pydicom import Dataset, FileMetaDataset, uid
from pydicom.filereader import data_element_generator, read_dataset, read_preamble
from pydicom.multival import MultiValue

from cxrflow.imaging.dicom.display import display
from cxrflow.imaging.dicom.samples import read_samples
from cxrflow.imaging.formats import MAX_FILE_BYTES, TAGS
from cxrflow.imaging.grey import Decoded
from cxrflow.imaging.refusals import RefusedImage, check_file_size, check_shape, truncated

_PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_UNDEFINED_LENGTH = 0xFFFFFFFF


def decode_dicom(data: bytes) -> Decoded:
    try:
        dataset = _read(data)
    except (EOFError, OSError, struct.error):  # pydicom's ways of running out of bytes
        raise truncated() from None
    samples, photometric = read_samples(dataset)
    depth = dataset.get("BitsStored") or dataset.BitsAllocated
    return Decoded(display(samples, photometric, dataset), "DICOM", int(depth), _tags(dataset))


def _read(data: bytes) -> Dataset:
    """Read in steps. `dcmread` inflates without a limit and returns nothing for a cut file."""
    stream = io.BytesIO(data)
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, vr, length: tag >> 16 != 2)
    syntax = meta.get("TransferSyntaxUID")
    if not syntax:
        big = data.startswith(b"\x00\x08", stream.tell())
        syntax = uid.ExplicitVRBigEndian if big else uid.ExplicitVRLittleEndian
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        data = _inflate(stream.read())
        stream = io.BytesIO(data)

    dataset = _read_header(stream, len(data), syntax != uid.ExplicitVRBigEndian)
    check_shape(
        dataset.get("Rows") or 0,
        dataset.get("Columns") or 0,
        int(dataset.get("NumberOfFrames") or 1),
        dataset.get("SamplesPerPixel") or 1,
    )
    implicit, little = dataset.original_encoding
    element = next(data_element_generator(stream, bool(implicit), bool(little)))
    if not element.value:
        raise truncated() if getattr(element, "length", 0) else _no_pixels()
    if len(element.value) < getattr(element, "length", 0) < _UNDEFINED_LENGTH:
        raise truncated()
    dataset[element.tag] = element
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _read_header(stream: io.BytesIO, size: int, little_endian: bool) -> Dataset:
    """The elements before the pixel data, at which `stream` is left."""
    last_tag, end = 0, 0

    def stop(tag: int, vr: str | None, length: int) -> bool:
        nonlocal last_tag, end
        last_tag = tag
        end = size if length == _UNDEFINED_LENGTH else stream.tell() + length
        return tag in _PIXEL_TAGS or tag == 0  # zeros are space that a copy has yet to fill

    # pydicom tells implicit from explicit VR by the first element, whatever it is told here.
    dataset = read_dataset(stream, False, little_endian, stop_when=stop)
    if last_tag in _PIXEL_TAGS:
        return dataset
    raise _no_pixels() if last_tag and end == size else truncated()


def _no_pixels() -> RefusedImage:
    return RefusedImage("no pixels: the DICOM file holds a header but no picture")


def _inflate(deflated: bytes) -> bytes:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    data = inflater.decompress(deflated, MAX_FILE_BYTES + 1)
    check_file_size(len(data))
    if not inflater.eof:
        raise truncated()
    return data


def _tags(dataset: Dataset) -> dict[str, str]:
    tags = {}
    for name, keyword in TAGS.items():
        value = dataset.get(keyword)
        parts = value if isinstance(value, MultiValue) else [value]
        if text := "\\".join(part for part in parts if isinstance(part, str)).strip(" \0"):
            tags[name] = text
    return tags
