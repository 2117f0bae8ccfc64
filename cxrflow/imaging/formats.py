"""Which files are images, and the versions and limits of decoding. Standard library only."""

# Raise this with any fix to decoding, and list what it can change in `store/outdated.py`.
DECODER_VERSION = 2
# Raise this only when every image gets other pixels, as from a new filter. It retires all models.
PREPROCESSING_VERSION = 1

TAGS = {
    "patient_id": "PatientID",
    "study_uid": "StudyInstanceUID",
    "instance_uid": "SOPInstanceUID",
    "view": "ViewPosition",
    "modality": "Modality",
    "body_part": "BodyPartExamined",
    "age": "PatientAge",
    "sex": "PatientSex",
    "manufacturer": "Manufacturer",
    "issuer": "IssuerOfPatientID",
}
"""The DICOM elements that are stored: each column's name, and its keyword."""

MAX_FILE_BYTES = 512 << 20
MAX_PIXELS = 100_000_000
MAX_SIDE = 30_000
HEAD_BYTES = 1024
SIGNATURE_SIDE = 32
SIGNATURE_BYTES = SIGNATURE_SIDE**2

_READ_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp")
_DICOM_SUFFIXES = (".dcm", ".dicom", ".dic", ".ima")
# Unsupported image formats are refused with a cause, and not skipped as other files are.
_UNREAD_SUFFIXES = (".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".pgm", ".ppm")

_BMP_HEADER_SIZES = (12, 40, 52, 56, 64, 108, 124)

_STORAGE = b"1.2.840.10008.5.1.4.1.1."
_CLASSES_WITHOUT_A_PICTURE = (
    b"1.2.840.10008.1.3.10.",  # DICOMDIR
    _STORAGE + b"9.",  # waveforms
    _STORAGE + b"11.",  # presentation states
    _STORAGE + b"66.",  # raw data, registrations, segmentations
    _STORAGE + b"88.",  # structured reports, key object selections
    _STORAGE + b"104.",  # encapsulated documents
)
# (0002,0002) in the file meta group, then (0008,0016) in either byte order.
_CLASS_TAGS = (b"\x02\x00\x02\x00", b"\x08\x00\x16\x00", b"\x00\x08\x00\x16")


def is_image(name: str, head: bytes) -> bool:
    """Whether a file should be decoded, given its name and its first HEAD_BYTES.

    A file that only claims to be an image counts, so that it is refused with a cause.
    """
    found = format_of(head)
    if found == "DICOM":
        return not _dicom_class(head).startswith(_CLASSES_WITHOUT_A_PICTURE)
    claims = name.lower().endswith(_READ_SUFFIXES + _DICOM_SUFFIXES + _UNREAD_SUFFIXES)
    return found is not None or claims


def format_of(head: bytes) -> str | None:
    """DICOM, PNG, JPEG, TIFF, WEBP or BMP for a file that starts with `head`, or else None."""
    # DICOM comes first because its preamble may hold the header of another format.
    if head[128:132] == b"DICM" or _starts_with_dicom_element(head):
        return "DICOM"
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WEBP"
    if head.startswith(b"BM") and int.from_bytes(head[14:18], "little") in _BMP_HEADER_SIZES:
        return "BMP"
    return None


def _starts_with_dicom_element(head: bytes) -> bool:
    """Without a preamble, DICOM opens with an early tag of group 2 or 8 and soon names a UID."""
    little = head[:2] in (b"\x02\x00", b"\x08\x00") and head[3:4] == b"\0"
    return (little or head.startswith(b"\x00\x08\x00")) and b"1.2.840.10008." in head[:HEAD_BYTES]


def _dicom_class(head: bytes) -> bytes:
    """The SOP class UID with a dot added, so that a prefix matches whole components only."""
    for tag in _CLASS_TAGS:
        at = head.find(tag)
        while at >= 0:
            value = head[at + 8 : at + 72]
            if value.startswith(b"1.2."):
                return value[: len(value) - len(value.lstrip(b"0123456789."))] + b"."
            at = head.find(tag, at + 1)
    return b""
