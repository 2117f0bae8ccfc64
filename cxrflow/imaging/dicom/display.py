"""From a DICOM frame's stored values to the grey levels that a viewer would show."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut

from cxrflow.imaging.grey import extent, finite, luma, map_levels, to_grey, to_levels

Curve = Callable[[np.ndarray], np.ndarray]

# A stored window or VOI LUT is used if it leaves this share of the picture between black
# and white, and spreads the picture over this many grey levels.
_MIN_UNCLIPPED_SHARE = 0.05
_MIN_LEVELS = 32
# But not if it clips this share to one end, and that holds so many times the variation it shows.
_MUCH_CLIPPED, _MOST_HIDDEN = 0.25, 4
_PROBE_SIDE = 128
# Of a detector's linear signal: the share of dead or hot pixels, and the useful dynamic range.
_OUTLIERS, _DYNAMIC_RANGE = 0.001, 1000


def display(samples: np.ndarray, photometric: str, dataset: Dataset) -> np.ndarray:
    """uint8 (rows, columns) with bone white, from (rows, columns) or (rows, columns, 3) samples."""
    if samples.ndim == 3:
        return to_grey(samples[..., 0] if photometric.startswith("YBR") else samples)
    if photometric == "PALETTE COLOR":
        return to_grey(luma(apply_color_lut(samples, dataset)))

    shown = _without_padding(samples, dataset)
    step = max(min(samples.shape) // _PROBE_SIDE, 1)
    probe = samples[::step, ::step].astype(np.float64)
    probe = probe.ravel() if shown is None else probe[shown[::step, ::step]]
    # MONOCHROME1 files state INVERSE as well, for the same single inversion.
    invert = photometric == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    if probe.size and _is_linear_signal(dataset):
        curve = _attenuation_curve(probe, invert, dataset)
    else:
        modality = _modality_curve(probe, dataset)
        voi = _choose_voi(samples, shown, probe, modality, dataset)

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
    # The cast repairs a value that was written as unsigned for signed samples, or the reverse.
    limits = np.array(ends, np.int64).astype(samples.dtype)
    return (samples < limits.min()) | (samples > limits.max())


def _is_linear_signal(dataset: Dataset) -> bool:
    """Many processed images still say LIN, so that alone does not tell."""
    raw = dataset.get("PresentationIntentType") == "FOR PROCESSING"
    raw |= dataset.get("SOPClassUID") == uid.DigitalXRayImageStorageForProcessing
    return raw and dataset.get("PixelIntensityRelationship") == "LIN"


def _attenuation_curve(probe: np.ndarray, invert: bool, dataset: Dataset) -> Curve:
    """Levels that follow the negative logarithm of the beam's intensity, as a film's do."""
    sign = [*_numbers(dataset, "PixelIntensityRelationshipSign"), 0][0] or (1 if invert else -1)
    magnitude_bits = (dataset.get("BitsStored") or 0) - (dataset.get("PixelRepresentation") == 1)
    no_beam = 0 if sign > 0 else max(2**magnitude_bits - 1, probe.max())
    weakest, strongest = np.quantile(sign * (probe - no_beam), [_OUTLIERS, 1 - _OUTLIERS])
    weakest = max(weakest, strongest / _DYNAMIC_RANGE)

    def curve(values: np.ndarray) -> np.ndarray:
        intensity = np.maximum(sign * (values - no_beam), weakest)
        return to_levels(-np.log(intensity), -np.log(strongest), -np.log(weakest))

    return curve


def _modality_curve(probe: np.ndarray, dataset: Dataset) -> Curve:
    for item in dataset.get("ModalityLUTSequence") or []:
        if (table := _read_lut(item, probe, dataset)) is not None:
            return partial(_apply_lut, *table)
    slope = [*_numbers(dataset, "RescaleSlope"), 1.0][0] or 1.0
    intercept = [*_numbers(dataset, "RescaleIntercept"), 0.0][0]
    return lambda values: values * slope + intercept


def _choose_voi(
    samples: np.ndarray,
    shown: np.ndarray | None,
    probe: np.ndarray,
    modality: Curve,
    dataset: Dataset,
) -> Curve:
    """The first stored VOI curve that shows the picture, or else a line over its whole range."""
    values = modality(probe)
    for voi in _stored_vois(values, dataset):
        if _is_usable(voi, values, selective=dataset.get("Modality") == "CT"):
            return voi

    # As in the other formats, eight bits are taken to be grey levels already.
    stored = (0.0, 255.0)
    if samples.dtype != np.uint8:
        stored = extent(samples if shown is None else samples[shown])
    low, high = extent(modality(np.linspace(*stored, 1 << 16)))
    return partial(to_levels, low=low, high=high)


def _is_usable(voi: Curve, values: np.ndarray, selective: bool) -> bool:
    """A curve may clip a plain background, but one left from other data clips the anatomy.

    So does a `selective` one, which is meant to show a single tissue.
    """
    levels = voi(values)
    darkest, lightest = extent(levels)
    below, above = (levels == end for end in voi(np.array([-1e15, 1e15])))
    between = values[~(below | above)]
    if lightest - darkest < _MIN_LEVELS or between.size < _MIN_UNCLIPPED_SHARE * values.size:
        return False
    return selective or not any(
        end.mean() >= _MUCH_CLIPPED and _variation(values[end]) > _MOST_HIDDEN * _variation(between)
        for end in (below, above)
    )


def _variation(values: np.ndarray) -> float:
    """Area times interquartile range, to which markers and noise add little."""
    return values.size * float(np.ptp(np.quantile(values, [0.25, 0.75])))


def _stored_vois(values: np.ndarray, dataset: Dataset) -> Iterator[Curve]:
    for item in dataset.get("VOILUTSequence") or []:
        if (table := _read_lut(item, values, dataset)) is not None:
            first, entries = table
            bits = [*item.LUTDescriptor, 0][2]
            if bits <= 16 and entries.max() < 2**bits:
                yield partial(_apply_lut, first, to_levels(entries, 0, 2**bits - 1))
            # For a LUT that misstates its bits, as 16 over entries of 12 often does.
            yield partial(_apply_lut, first, to_levels(entries, *extent(entries)))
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


def _read_lut(
    item: Dataset, values: np.ndarray, dataset: Dataset
) -> tuple[float, np.ndarray] | None:
    """The first input value and the entries of a lookup table for `values`, or None if blank."""
    descriptor, data = item.get("LUTDescriptor"), item.get("LUTData")
    if not descriptor or not data:
        return None
    count, first = descriptor[0] % (1 << 16) or 1 << 16, descriptor[1] % (1 << 16)
    if isinstance(data, bytes):
        order = "<" if dataset.original_encoding[1] else ">"
        data = np.frombuffer(data, "u1" if len(data) < 2 * count else f"{order}u2")
    if first >= 1 << 15:
        # Implicit VR does not say whether it is signed, and writers of explicit VR get it wrong.
        readings = (first - (1 << 16), first)
        first = max(readings, key=lambda at: np.sum((values >= at) & (values < at + count)))
    return first, np.array(data, np.float64, ndmin=1)[:count]


def _apply_lut(first: float, entries: np.ndarray, values: np.ndarray) -> np.ndarray:
    return entries.take(np.rint(values - first).astype(np.intp), mode="clip")


def _numbers(dataset: Dataset, keyword: str) -> list[float]:
    """An element's values; none if it is absent, blank or not numeric."""
    try:
        value = dataset.get(keyword)
        numbers = [float(part) for part in (value if isinstance(value, MultiValue) else [value])]
    except (TypeError, ValueError):
        return []
    return numbers if np.isfinite(numbers).all() else []
