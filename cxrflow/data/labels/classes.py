"""Decide whether the folders that could be classes are classes, and stop where nothing tells."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

import pyarrow as pa

from cxrflow.data.labels.columns import quote
from cxrflow.data.patients import header_patient, well_known_patient
from cxrflow.data.sources.headers import dicom_ids
from cxrflow.data.spelling import fold, is_no_finding, squeeze
from cxrflow.errors import CxrflowError

_DIGITS, _SERIAL = re.compile(r"\d+"), re.compile(r"\d{3}")
_MOST = 0.8
_MOST_CLASSES, _MANY, _FEW_IMAGES, _FEWEST_PEOPLE, _SAMPLED = 50, 10, 5, 4, 32


def checked_classes(
    root: str, relative: Sequence[str], classes: Sequence[str | None], owners: pa.Array
) -> Sequence[str | None]:
    """``classes``, which the folders gave; or none, if those are patients, studies or the like."""
    files = defaultdict(list)
    for file, name in enumerate(classes):
        if name is not None:
            files[name].append(file)
    if not files or any(map(is_no_finding, files)):
        return classes
    shape, alike = Counter(_DIGITS.sub("0", fold(name)) for name in files).most_common(1)[0]
    numbered = alike >= max(2, _MOST * len(files)) and "0" in shape
    if numbered and sum(map(bool, map(_SERIAL.search, files))) >= _MOST * len(files):
        return [None] * len(classes)

    named, people = _sample(root, relative, files, owners)
    if sum(named) >= _MOST * len(named):
        return [None] * len(classes)
    sizes = [len(own) for own in files.values()]
    if len(people) >= _FEWEST_PEOPLE and all(len(own) == 1 for own in people):
        doubt = "each holds one patient's images"
    elif len(files) > (_MANY if numbered else _MOST_CLASSES):
        doubt = f"there are {len(files):,} of them"
    elif len(files) >= _MANY and median(sizes) <= _FEW_IMAGES:
        doubt = f"there are {len(files)} of them, most with {_FEW_IMAGES} images or fewer"
    elif inner := _classes_below(relative, files):
        doubt = f"several hold a folder {inner!r}, which looks like a class itself"
    else:
        return classes
    raise CxrflowError(
        f"Cannot tell whether the folders {quote(list(files), 3)} in {root} are classes: {doubt}. "
        "Give a table with --labels, find the class in each path with --label-pattern "
        "('([^/]+)/[^/]+$' is a file's own folder), or give --label \"\" for no classes."
    )


def _sample(
    root: str, relative: Sequence[str], files: Mapping[str, list[int]], owners: pa.Array
) -> tuple[list[bool], list[set[str]]]:
    """For some folders: whether each is named by an id of its files, and the patients in it."""
    named, people = [], []
    for name in list(files)[:: -(-len(files) // _SAMPLED)]:
        own = files[name]
        some = sorted({own[0], own[len(own) // 2], own[-1]})
        paths = [f"{root}/{relative[file]}" for file in some]
        headers = dicom_ids(paths)
        whose = [
            owners[file].as_py() or header_patient(ids.get("PatientID")) or well_known_patient(path)
            for file, ids, path in zip(some, headers, paths, strict=True)
        ]
        named.append(
            all(
                squeeze(name) in map(squeeze, [patient or "", *ids.values()])
                for patient, ids in zip(whose, headers, strict=True)
            )
            and bool(squeeze(name))
        )
        # A folder of one image shows nothing about who else it might hold.
        if len(own) > 1 and None not in whose:
            people.append(set(filter(None, whose)))
    return named, people if len(people) >= _MOST * len(named) else []


def _classes_below(relative: Sequence[str], files: Mapping[str, list[int]]) -> str | None:
    """A folder such as `normal` that recurs below the candidates, as in site/normal."""
    holders: Counter[str] = Counter()
    for own in files.values():
        folders = {relative[file].rpartition("/")[0] for file in own}
        holders.update(
            {fold(n) for folder in folders for n in folder.split("/") if is_no_finding(n)}
        )
    return next((name for name, count in holders.items() if count > 1), None)
