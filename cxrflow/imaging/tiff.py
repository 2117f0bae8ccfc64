"""TIFF files: tags through Pillow, samples through imagecodecs.

Pillow's own decoder lets libtiff print to stderr, and drops the low byte of 16-bit colour.
"""

import io

import numpy as np
from imagecodecs import tiff_decode
from PIL import ExifTags
from PIL import TiffImagePlugin as tags
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Page

from cxrflow.imaging.grey import Decoded, to_grey, upright
from cxrflow.imaging.refusals import RefusedImage, check_shape, truncated

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR = 0, 1, 2, 3, 5, 6
_REDUCED_OR_MASK = 0b101
_JPEG = (6, 7)
_MIRRORED_AS: dict[object, int] = {5: 1, 6: 2, 7: 3, 8: 4}
_SEPARATE = 2
_MAX_PAGES = 1000
_EXTENT_TAGS = (tags.STRIPOFFSETS, tags.TILEOFFSETS, tags.STRIPBYTECOUNTS, tags.TILEBYTECOUNTS)
_NEEDED = (*_EXTENT_TAGS, tags.BITSPERSAMPLE, tags.SAMPLEFORMAT, tags.COLORMAP, tags.JPEGTABLES)


def decode_tiff(data: bytes) -> Decoded:
    pages = _pages(data)
    index = max(range(len(pages)), key=lambda number: _area(pages[number]))
    page = pages[index]
    height, width = page[tags.IMAGELENGTH], page[tags.IMAGEWIDTH]
    channels = page.get(tags.SAMPLESPERPIXEL, 1)
    frames = sum(not _is_preview(other, page) for other in pages)
    check_shape(height, width, frames, channels)
    if tags.TILEWIDTH in page:
        check_shape(page[tags.TILELENGTH], page[tags.TILEWIDTH])
    _check_complete(page, len(data))

    samples = tiff_decode(data, index=index)
    if samples.ndim == 3 and _is_planar(page, samples):
        samples = np.moveaxis(samples, 0, -1)
    if samples.shape[:2] != (height, width) or samples.dtype.kind not in "buif":
        raise RefusedImage("unreadable: the TIFF's samples are not one plain picture")
    orientation = page.get(ExifTags.Base.Orientation)
    photometric = page.get(tags.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
    if photometric in (_CMYK, _YCBCR) or page.get(tags.COMPRESSION) in _JPEG:
        # libtiff renders these for display, with half of an orientation: mirrored, never turned.
        pixels = upright(to_grey(samples), _MIRRORED_AS.get(orientation, orientation))
    else:
        pixels = _grey(samples, photometric, page)
    return Decoded(upright(pixels, orientation), "TIFF", page.get(tags.BITSPERSAMPLE, (1,))[0])


def _pages(data: bytes) -> list[Page]:
    header = data[:16] if b"+" in data[2:4] else data[:8]
    stream = io.BytesIO(data)
    pages: dict[int, Page] = {}
    offset = Page(header).next
    while offset and offset not in pages and len(pages) < _MAX_PAGES:
        page = Page(header)
        page.next = None  # stays so if the directory cannot be read to its end
        stream.seek(offset)
        page.load(stream)
        if page.next is None or not page:
            raise truncated()
        pages[offset], offset = page, page.next
    return list(pages.values())


def _is_planar(page: Page, samples: np.ndarray) -> bool:
    """Whether the channels come first. libtiff interleaves those that it renders."""
    if len(set(samples.shape)) > 1:
        return samples.shape[:2] != (page[tags.IMAGELENGTH], page[tags.IMAGEWIDTH])
    return page.get(tags.PLANAR_CONFIGURATION) == _SEPARATE


def _area(page: Page) -> int:
    return page.get(tags.IMAGELENGTH, 0) * page.get(tags.IMAGEWIDTH, 0)


def _is_preview(page: Page, largest: Page) -> bool:
    """Not every writer flags its thumbnail, so a page of under half the side counts as one."""
    flagged = page.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_OR_MASK
    return bool(flagged) or 4 * _area(page) < _area(largest)


def _check_complete(page: Page, size: int) -> None:
    # Pillow gives a tag no values if they lie past the end of the file.
    if any(not page[tag] for tag in _NEEDED if tag in page):
        raise truncated()
    offsets = page.get(tags.STRIPOFFSETS) or page.get(tags.TILEOFFSETS, ())
    counts = page.get(tags.STRIPBYTECOUNTS) or page.get(tags.TILEBYTECOUNTS, ())
    if any(offset + count > size for offset, count in zip(offsets, counts, strict=False)):
        raise truncated()


def _grey(samples: np.ndarray, photometric: int, page: Page) -> np.ndarray:
    if photometric == _PALETTE:
        colours = np.array(page[tags.COLORMAP]).reshape(3, -1).T
        colours = colours >> 8 if colours.max() > 255 else colours
        indices = samples if samples.ndim == 2 else samples[..., 0]
        return to_grey(colours.astype(np.uint8)[None])[0].take(indices)
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        raise RefusedImage("unreadable: the TIFF's colour space is not supported; use grey or RGB")
    if page.get(tags.BITSPERSAMPLE, (1,))[0] < 8:
        samples = samples.astype(np.uint16)  # so that its few levels are stretched
    return to_grey(samples, white_is_zero=photometric == _WHITE_IS_ZERO)
