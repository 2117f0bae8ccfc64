"""From a DICOM frame's stored values to the grey levels that a viewer would show."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut

from cxrflow.imaging.grey import extent, finite, luma, map_levels, to_grey, to_levels

Curve = Callable[[np.ndarray], np.ndarray]

# A stored window or VOI table is believed if it leaves this share of the picture between black
# and white, and spreads the picture over this many grey levels.
_LEAST_SHARE_SHOWN = 0.05
_LEAST_SPREAD = 32
_PROBE_SIDE = 128


def display(samples: np.ndarray, photometric: str, dataset: Dataset) -> np.ndarray:
    """uint8 (rows, columns) with bone white, from (rows, columns) or (rows, columns, 3) samples."""
    if samples.ndim == 3:
        return to_grey(samples[..., 0] if photometric.startswith("YBR") else samples)
    if photometric == "PALETTE COLOR":
        return to_grey(luma(apply_color_lut(samples, dataset)))

    shown = _without_padding(samples, dataset)
    modality = _modality_curve(dataset)
    voi = _choose_voi(samples, shown, modality, dataset)
    # MONOCHROME1 files state INVERSE as well, for the same single inversion.
    invert = photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"

    def curve(values: np.ndarray) -> np.ndarray:
        levels = voi(modality(values))
        return 255 - levels if invert else levels

    pixels = map_levels(samples, curve)
    return pixels if shown is None else pixels * shown


def _without_padding(samples: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Where the samples belong to the picture, or None if that is everywhere."""
    ends = _numbers(dataset, "PixelPaddingValue")
    if not ends or samples.dtype.kind == "f":
        return finite(samples)
    ends += _numbers(dataset, "PixelPaddingRangeLimit")
    # The cast mends a value that was written as unsigned for signed samples, or the reverse.
    limits = np.array(ends, np.int64).astype(samples.dtype)
    return (samples < limits.min()) | (samples > limits.max())


def _modality_curve(dataset: Dataset) -> Curve:
    for item in dataset.get("ModalityLUTSequence") or []:
        if (table := _table(item, dataset)) is not None:
            return partial(_look_up, *table)
    slope = [*_numbers(dataset, "RescaleSlope"), 1.0][0] or 1.0
    intercept = [*_numbers(dataset, "RescaleIntercept"), 0.0][0]
    return lambda values: values * slope + intercept


def _choose_voi(
    samples: np.ndarray, shown: np.ndarray | None, modality: Curve, dataset: Dataset
) -> Curve:
    """The first stored VOI curve that shows the picture, or else a line over its whole range."""
    step = max(min(samples.shape) // _PROBE_SIDE, 1)
    probe = samples[::step, ::step]
    probe = probe if shown is None else probe[shown[::step, ::step]]
    probe = modality(probe.astype(np.float64))
    for voi in _stored_vois(dataset):
        levels = voi(probe)
        darkest, lightest = extent(levels)
        between = np.count_nonzero((levels > 0) & (levels < 255))
        if lightest - darkest >= _LEAST_SPREAD and between >= _LEAST_SHARE_SHOWN * levels.size:
            return voi

    # As in the other formats, eight bits are taken to be grey levels already.
    stored = (0.0, 255.0)
    if samples.dtype != np.uint8:
        stored = extent(samples if shown is None else samples[shown])
    low, high = extent(modality(np.linspace(*stored, 1 << 16)))
    return partial(to_levels, low=low, high=high)


def _stored_vois(dataset: Dataset) -> Iterator[Curve]:
    for item in dataset.get("VOILUTSequence") or []:
        if (table := _table(item, dataset)) is not None:
            first, entries = table
            yield partial(_look_up, first, to_levels(entries, *extent(entries)))
    function = dataset.get("VOILUTFunction")
    centres, widths = _numbers(dataset, "WindowCenter"), _numbers(dataset, "WindowWidth")
    for centre, width in zip(centres, widths, strict=False):
        if width > 0:
            yield partial(_window, centre, width, function)


def _window(centre: float, width: float, function: str | None, values: np.ndarray) -> np.ndarray:
    if function == "SIGMOID":
        return to_levels(np.tanh(2 * (values - centre) / width), -1, 1)
    low = centre - width / 2
    return to_levels(values, low, low + width - (function != "LINEAR_EXACT"))


def _table(item: Dataset, dataset: Dataset) -> tuple[float, np.ndarray] | None:
    """The first input value and the entries of a lookup table, or None if it is blank."""
    descriptor, data = item.get("LUTDescriptor"), item.get("LUTData")
    if not descriptor or not data:
        return None
    count, first = descriptor[0] % (1 << 16) or 1 << 16, descriptor[1]
    if isinstance(data, bytes):
        order = "<" if dataset.original_encoding[1] else ">"
        data = np.frombuffer(data, "u1" if len(data) < 2 * count else f"{order}u2")
    if first >= 1 << 15 and dataset.get("PixelRepresentation") == 1:
        first -= 1 << 16
    return first, np.array(data, np.float64, ndmin=1)[:count]


def _look_up(first: float, entries: np.ndarray, values: np.ndarray) -> np.ndarray:
    return entries.take(np.rint(values - first).astype(np.intp), mode="clip")


def _numbers(dataset: Dataset, keyword: str) -> list[float]:
    """An element's values; none if it is absent, blank or not numeric."""
    try:
        value = dataset.get(keyword)
        numbers = [float(part) for part in (value if isinstance(value, MultiValue) else [value])]
    except (TypeError, ValueError):
        return []
    return numbers if np.isfinite(numbers).all() else []
