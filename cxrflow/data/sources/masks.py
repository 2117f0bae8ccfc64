"""Tell the masks that come with a dataset from its radiographs, opening only a few files."""

import io
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow import locations
from cxrflow.data.images import Values, among, counts, mapped, positions
from cxrflow.data.sources.names import below, folders_of, has_extension, names_of, stems_of
from cxrflow.imaging.formats import MAX_FILE_BYTES
from cxrflow.imaging.quiet import quiet

_SUSPECT = re.compile(r"(?i)mask|seg|label|annot|gt|truth|lung|roi|contour")
_PLAIN = re.compile(r"(?i)((lung|manual|left|right|binary|train|val|test)[ _-]?)?masks?")
# Beside such a folder, `mask` is a class of patients who wear one.
_UNMASKED = r"(?i)(^|/)(no|non|not|un|without)[ _-]?mask"
_AFFIX = r"(?i)(^|[ ._-])(mask|seg|segmentation|gt|label)s?([ ._-]|$|\d)|mask$"
_MOST_GROUPS, _MOST_NAMESAKES, _SAMPLE = 64, 8, 8
# JPEG and smoothing leave a mask's flat areas flat, and a radiograph has no such areas but borders.
_LEVELS, _FLAT_SHARE, _FEWEST_PIXELS = 8, 0.85, 256


def find_masks(root: str, files: pa.Table) -> np.ndarray:
    """bool: which of these files, each with its path and size, are masks.

    A name only raises the suspicion, unless it is plainly `masks`. The pixels decide.
    """
    pictures = np.flatnonzero(has_extension(files["path"]))
    masks = np.zeros(len(files), bool)
    if len(pictures):
        masks[pictures] = _masks_among(root, files.take(pictures))
    return masks


def _masks_among(root: str, files: pa.Table) -> np.ndarray:
    relative = below(root, files["path"])
    folders, stems = folders_of(relative), stems_of(names_of(relative))
    affixed = np.asarray(pc.match_substring_regex(stems, _AFFIX))
    if affixed.any():
        stems = pc.replace_substring_regex(stems, _AFFIX, "")
    stem = positions(stems, pc.unique(stems))
    suspect = mapped(folders, _suspect_name)
    named = np.asarray(suspect.is_valid())

    masks = np.zeros(len(files), bool)
    if named.any() and not pc.any(pc.match_substring_regex(folders, _UNMASKED)).as_py():
        plain = np.asarray(
            mapped(suspect, lambda name: name if _PLAIN.fullmatch(name) else None).is_valid()
        )
        beside = among(_parents(folders, "masks"), _parents(folders, "images"))
        masks = beside | (plain & _mostly_twins(stem, plain))
    for group in [
        *_groups(affixed & ~masks, folders, pc.if_else(affixed, "", None)),
        *_groups(named & ~affixed & ~masks, folders, suspect),
    ]:
        masks |= group & _look_like_masks(files.filter(group))

    # A mask is named after its radiograph, whatever its folder is called.
    namesakes = np.bincount(stem)[stem]
    twinned = (namesakes > 1) & (namesakes <= _MOST_NAMESAKES) & ~masks
    flat = np.zeros(len(files), bool)
    for group in _groups(twinned, folders, mapped(folders, lambda f: f.rpartition("/")[2])):
        flat |= group & _look_like_masks(files.filter(group))
    if flat.any() and _mostly_twins(stem, flat | masks):
        masks |= flat | (among(folders, folders.filter(flat)) & _fills_folder(folders, flat))
    # Whoever names a folder of nothing else wants those files.
    return masks & ~(masks.all() and not pc.any(pc.not_equal(folders, "")).as_py())


def _suspect_name(folder: str) -> str | None:
    found = _SUSPECT.search(folder) and list(filter(_SUSPECT.search, folder.split("/")))
    return found[-1] if found else None


def _parents(folders: Values, name: str) -> Values:
    """What lies above the folder of that name, where a path has one."""
    found = pc.extract_regex(folders, f"(?i)^(?P<above>(?:.*/)?){name}(?:/|$)")
    return pc.struct_field(found, "above")


def _mostly_twins(stem: np.ndarray, group: np.ndarray) -> bool:
    return bool(group.any() and np.isin(stem[group], stem[~group]).mean() > 0.5)


def _fills_folder(folders: Values, chosen: np.ndarray) -> np.ndarray:
    folder = positions(folders, pc.unique(folders))
    return (2 * np.bincount(folder, chosen) > np.bincount(folder))[folder]


def _groups(chosen: np.ndarray, folders: Values, coarser: Values) -> Iterator[np.ndarray]:
    """The chosen files by folder or, where each patient has such a folder, by the coarser key."""
    keys = folders if len(pc.unique(folders.filter(chosen))) <= _MOST_GROUPS else coarser
    sizes = counts(keys.filter(chosen))
    for key in sorted(sizes, key=lambda key: -sizes[key])[:_MOST_GROUPS]:
        yield chosen & np.asarray(pc.equal(keys, key).fill_null(False))


def _look_like_masks(files: pa.Table) -> bool:
    """Whether a sample, from the largest file to the smallest, is flat but not one even grey."""
    order = np.argsort(-files["size"].to_numpy(), kind="stable")
    sample = order[np.unique(np.linspace(0, len(order) - 1, _SAMPLE).astype(int))]
    drawn = False
    for path in files["path"].take(sample).to_pylist():
        if (pixels := _pixels(path)) is None or pixels.size < _FEWEST_PIXELS:
            return False
        levels, sizes = np.unique(pixels, return_counts=True)
        if np.sort(sizes)[-_LEVELS:].sum() < _FLAT_SHARE * pixels.size:
            return False
        drawn |= len(levels) > 1 or not levels.any()
    return drawn


def _pixels(path: str) -> np.ndarray | None:
    from PIL import Image

    try:
        data = io.BytesIO(locations.read_bytes(path, MAX_FILE_BYTES))
        with quiet(), Image.open(data, formats=("PNG", "JPEG", "TIFF", "BMP", "GIF")) as picture:
            grey = picture if len(picture.getbands()) == 1 else picture.convert("L")
            step = max(1, min(grey.size) // 256)
            return np.asarray(grey)[::step, ::step]
    except Exception:  # The decoder will refuse such a file, and give the cause.
        return None
