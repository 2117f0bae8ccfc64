"""The refusal of a file, and the checks that every format shares."""

from cxrflow.errors import CxrflowError
from cxrflow.imaging.formats import MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE

OUT_OF_MEMORY = "decoding failed with memory short; free some, or raise the limit, and try again"


class RefusedImage(CxrflowError):
    """A file that gives no usable picture.

    The message is the cause. It starts with `empty`, `truncated`, `not an image`, `no pixels`,
    `multi-frame`, `flat`, `too large` or `unreadable`, and quotes no text from the file.
    """


def truncated() -> RefusedImage:
    return RefusedImage("truncated: the file ends before its picture does; copy it again")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RefusedImage(f"too large: the limit is {MAX_FILE_BYTES >> 20} MiB a file")


def check_frames(frames: int) -> None:
    if frames > 1:
        raise RefusedImage(f"multi-frame: {frames} frames; export each as a file of its own")


def check_shape(height: int, width: int, frames: int = 1, channels: int = 1) -> None:
    """Refuse what a header announces, before any memory is allocated for it."""
    check_frames(frames)
    if height < 1 or width < 1:
        raise RefusedImage(f"no pixels: the header gives a size of {width} x {height}")
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise RefusedImage(
            f"too large: {width} x {height} pixels; "
            f"the limit is {MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
        )
    if channels > 5:  # CMYK with alpha
        raise RefusedImage(f"unreadable: {channels} channels; export it as grey or RGB")
