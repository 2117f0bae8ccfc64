import io
import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from cxrflow.imaging.decoding import RefusedImage, decode


@pytest.fixture(scope="session")
def picture():
    """uint8 (48, 40) with every level in reach, unlike any flip or turn of itself."""
    down, across = np.mgrid[:48, :40]
    values = 3 * down + across + 40 * np.sin(down / 5) * np.cos(across / 4)
    values = np.rint((values - values.min()) * 255 / np.ptp(values)).astype(np.uint8)
    values.flags.writeable = False
    return values


@pytest.fixture(scope="session")
def deep(picture):
    """The picture in 12 bits of a uint16."""
    return picture.astype(np.uint16) * 16


@pytest.fixture(scope="session")
def saved():
    def save(image, kind, **options):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image.copy()
        stream = io.BytesIO()
        image.save(stream, kind, **options)
        return stream.getvalue()

    return save


@pytest.fixture(scope="session")
def dicom():
    def build(samples, syntax=uid.ExplicitVRLittleEndian, frame=None, bare=False, **elements):
        """A file of `samples`, or of the compressed `frame`. An element of None is left out."""
        colour = samples.ndim == 3
        bits = elements.get("BitsStored") or (12 if samples.itemsize == 2 else 8 * samples.itemsize)
        order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
        defaults = {
            "SOPClassUID": uid.ComputedRadiographyImageStorage,
            "SOPInstanceUID": "1.2.3",
            "Rows": samples.shape[0],
            "Columns": samples.shape[1],
            "SamplesPerPixel": 3 if colour else 1,
            "PlanarConfiguration": 0 if colour else None,
            "PhotometricInterpretation": "RGB" if colour else "MONOCHROME2",
            "BitsAllocated": 8 * samples.itemsize,
            "BitsStored": bits,
            "HighBit": bits - 1,
            "PixelRepresentation": int(samples.dtype.kind == "i"),
            "PixelData": samples.astype(samples.dtype.newbyteorder(order)).tobytes(),
        }
        dataset = pydicom.Dataset()
        dataset.update({k: v for k, v in (defaults | elements).items() if v is not None})
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
        if frame is not None:
            dataset.PixelData = encapsulate([frame], fragments_per_frame=2)
        elif syntax == uid.RLELossless:
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
        stream = io.BytesIO()
        dataset.save_as(stream, enforce_file_format=True)
        data = stream.getvalue()
        return data[144 + struct.unpack_from("<I", data, 140)[0] :] if bare else data

    return build


@pytest.fixture(scope="session")
def encodings(picture, deep, saved, dicom):
    """The picture as a file of every kind that is read."""
    grey, tiff, jpeg = Image.fromarray(picture), imagecodecs.tiff_encode, imagecodecs.jpeg8_encode
    rgb, deep_rgb = np.dstack([picture] * 3), np.dstack([deep] * 3)
    opaque = np.full_like(deep, 65535)
    signed = deep.astype(np.int16) - 2048
    neutral = np.full_like(picture, 128)
    shuffled = Image.fromarray(picture ^ 0x55).convert("P")
    shuffled.putpalette(np.repeat(np.arange(256, dtype=np.uint8) ^ 0x55, 3).tobytes())
    thumbnail = grey.resize((10, 12))
    palette = {}
    for colour in ("Red", "Green", "Blue"):
        table = (np.arange(256, dtype="<u2") ^ 0x55) * 257
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{colour}PaletteColorLookupTableData"] = table.tobytes()

    def j2k(samples, container="j2k"):
        return imagecodecs.jpeg2k_encode(samples, codecformat=container, reversible=True)

    def lossless(samples):
        return jpeg(samples, lossless=True, predictor=1, bitspersample=12)

    return {
        "png": saved(picture, "PNG"),
        "png 12 in 16": saved(deep, "PNG"),
        "png 16": saved(deep * 16, "PNG"),
        "png rgb": saved(rgb, "PNG"),
        "png rgba": saved(grey.convert("RGBA"), "PNG"),
        "png palette": saved(shuffled, "PNG"),
        "png deep rgb": imagecodecs.png_encode(deep_rgb),
        "png deep grey and alpha": imagecodecs.png_encode(np.dstack([deep, opaque])),
        "jpeg": saved(picture, "JPEG", quality=98),
        "jpeg progressive": saved(rgb, "JPEG", quality=98, progressive=True),
        "jpeg cmyk": saved(grey.convert("CMYK"), "JPEG", quality=98),
        "jpeg 12": jpeg(deep, level=98, bitspersample=12),
        "jpeg mpo": saved(grey, "MPO", quality=98, save_all=True, append_images=[thumbnail.copy()]),
        "webp": saved(picture, "WEBP", lossless=True),
        "webp lossy": saved(picture, "WEBP", quality=100),
        "bmp": saved(picture, "BMP"),
        "bmp rgb": saved(rgb, "BMP"),
        "bmp palette": saved(shuffled, "BMP"),
        "tiff": saved(picture, "TIFF"),
        "tiff lzw": saved(deep, "TIFF", compression="tiff_lzw"),
        "tiff big-endian": saved(deep.astype(">u2"), "TIFF"),
        "tiff bigtiff": saved(deep, "TIFF", big_tiff=True),
        "tiff float": saved(picture / np.float32(255) - 3, "TIFF"),
        "tiff double": tiff(picture * 1e6),
        "tiff signed": tiff(signed),
        "tiff 32": tiff(deep.astype(np.uint32) << 16),
        "tiff tiled": tiff(deep, tile=(16, 16), compression="deflate"),
        "tiff deep rgb": tiff(deep_rgb, photometric="rgb"),
        "tiff planes": tiff(np.stack([picture] * 3), photometric="rgb", planarconfig="separate"),
        "tiff white is zero": tiff(4095 - deep, photometric="miniswhite"),
        "tiff jpeg white is zero": tiff(
            255 - picture, photometric="miniswhite", compression="jpeg", level=98
        ),
        "tiff jpeg cmyk": saved(grey.convert("CMYK"), "TIFF", compression="jpeg", quality=98),
        "tiff palette": saved(shuffled, "TIFF"),
        "tiff cmyk": saved(grey.convert("CMYK"), "TIFF"),
        "tiff ycbcr": saved(grey.convert("YCbCr"), "TIFF"),
        "tiff grey and alpha": saved(grey.convert("LA"), "TIFF"),
        "tiff jpeg": saved(picture, "TIFF", compression="jpeg", quality=98),
        "tiff thumbnail last": saved(grey, "TIFF", save_all=True, append_images=[thumbnail.copy()]),
        "tiff thumbnail first": saved(
            thumbnail, "TIFF", save_all=True, append_images=[grey.copy()]
        ),
        "dicom": dicom(deep),
        "dicom 8": dicom(picture),
        "dicom implicit": dicom(deep, uid.ImplicitVRLittleEndian),
        "dicom big-endian": dicom(deep, uid.ExplicitVRBigEndian),
        "dicom deflated": dicom(deep, uid.DeflatedExplicitVRLittleEndian),
        "dicom bare": dicom(deep, bare=True),
        "dicom bare implicit": dicom(deep, uid.ImplicitVRLittleEndian, bare=True),
        "dicom bare big-endian": dicom(deep, uid.ExplicitVRBigEndian, bare=True),
        "dicom meta without preamble": dicom(deep)[132:],
        "dicom tiff preamble": b"II*\0" + dicom(deep)[4:],
        "dicom signed": dicom(signed),
        "dicom overlay bits": dicom(deep | (deep & 16) << 11),
        "dicom float": dicom(
            deep.astype("<f4"), PixelData=None, FloatPixelData=deep.astype("<f4").tobytes()
        ),
        "dicom rgb": dicom(rgb),
        "dicom rgb planes": dicom(rgb, PlanarConfiguration=1, PixelData=picture.tobytes() * 3),
        "dicom ybr": dicom(
            np.dstack([picture, neutral, neutral]), PhotometricInterpretation="YBR_FULL"
        ),
        "dicom palette": dicom(
            picture ^ 0x55, PhotometricInterpretation="PALETTE COLOR", **palette
        ),
        "dicom rle": dicom(deep, uid.RLELossless),
        "dicom rle signed": dicom(signed, uid.RLELossless),
        "dicom rle rgb": dicom(rgb, uid.RLELossless),
        "dicom jpeg": dicom(picture, uid.JPEGBaseline8Bit, jpeg(picture, level=98)),
        "dicom jpeg ybr": dicom(
            rgb, uid.JPEGBaseline8Bit, jpeg(rgb, level=98), PhotometricInterpretation="YBR_FULL_422"
        ),
        "dicom jpeg ybr called rgb": dicom(rgb, uid.JPEGBaseline8Bit, jpeg(rgb, level=98)),
        "dicom jpeg rgb": dicom(
            rgb, uid.JPEGBaseline8Bit, saved(rgb, "JPEG", quality=98, keep_rgb=True)
        ),
        "dicom jpeg 12": dicom(deep, uid.JPEGExtended12Bit, jpeg(deep, level=98, bitspersample=12)),
        "dicom jpeg lossless": dicom(deep, uid.JPEGLosslessSV1, lossless(deep)),
        "dicom jpeg lossless signed": dicom(
            signed, uid.JPEGLosslessSV1, lossless(signed.view(np.uint16) & 4095)
        ),
        "dicom jpeg-ls": dicom(deep, uid.JPEGLSLossless, imagecodecs.jpegls_encode(deep)),
        "dicom jpeg 2000": dicom(deep, uid.JPEG2000Lossless, j2k(deep)),
        "dicom jpeg 2000 signed": dicom(signed, uid.JPEG2000Lossless, j2k(signed)),
        "dicom jpeg 2000 in jp2": dicom(deep, uid.JPEG2000Lossless, j2k(deep, "jp2")),
        "dicom jpeg 2000 colour": dicom(
            rgb, uid.JPEG2000Lossless, j2k(rgb), PhotometricInterpretation="YBR_RCT"
        ),
        "dicom htj2k": dicom(deep, uid.HTJ2KLossless, imagecodecs.htj2k_encode(deep)),
    }


@pytest.fixture(scope="session")
def cause():
    def refuse(data):
        with pytest.raises(RefusedImage) as refusal:
            decode(data)
        return str(refusal.value).partition(":")[0]

    return refuse
