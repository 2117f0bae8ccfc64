"""From what files state of their findings to multi-label targets."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.images import STATEMENTS, ImageSet, mapped, positions
from cxrflow.data.spelling import is_no_finding
from cxrflow.options import SplitConfig
from cxrflow.tasks.multilabel import UNKNOWN

_COUNTS_AS = {"ignore": UNKNOWN, "negative": 0, "positive": 1}


def is_multilabel(files: ImageSet) -> bool:
    """Whether an image has several findings, or the labels speak of each finding apart."""
    return bool((files.finding_counts() > 1).any() or files["negative"].null_count < len(files))


def stating(files: ImageSet) -> np.ndarray:
    """bool (files,): those with a label of any kind."""
    return (files.finding_counts() > 0) | np.asarray(files["negative"].is_valid())


def finding_names(files: ImageSet) -> list[str]:
    names = (pc.list_flatten(files[column]).unique().to_pylist() for column in STATEMENTS)
    return sorted(set().union(*names))


def file_targets(files: ImageSet, names: Sequence[str], protocol: SplitConfig) -> np.ndarray:
    """int8 (files, names), with uncertain and blank findings read as the protocol says."""
    listing = (files.finding_counts() > 0) & np.asarray(files["negative"].is_null())
    targets = np.full((len(files), len(names)), UNKNOWN, np.int8)
    targets[listing] = 0

    def assign(values: Mapping[str, int]) -> None:
        for column, value in values.items():
            rows = np.asarray(pc.list_parent_indices(files[column].combine_chunks()))
            at = positions(pc.list_flatten(files[column]), pa.array(names, pa.string()))
            targets[rows[at >= 0], at[at >= 0]] = value

    assign({"blank": _COUNTS_AS[protocol.blank]})
    positive = files["findings"].combine_chunks()
    normal = mapped(pc.list_flatten(positive), lambda name: name if is_no_finding(name) else None)
    targets[np.asarray(pc.list_parent_indices(positive).filter(normal.is_valid()))] = 0
    assign({"negative": 0, "uncertain": _COUNTS_AS[protocol.uncertain], "findings": 1})
    return targets


def merged(targets: np.ndarray, numbers: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each number as one (count, names), and the numbers (count,) that disagree."""
    said = np.zeros((2, count, targets.shape[1]), bool)
    for value in (0, 1):
        rows, columns = np.nonzero(targets == value)
        said[value, numbers[rows], columns] = True
    one = np.where(said[1], 1, np.where(said[0], 0, UNKNOWN)).astype(np.int8)
    return one, (said[0] & said[1]).any(axis=1)


def any_of(targets: np.ndarray) -> np.ndarray:
    """(n,) from (n, k): positive if any is, negative if all are, and else unknown, as with none."""
    absent = (targets == 0).all(axis=1) & bool(targets.shape[1])
    return np.where((targets == 1).any(axis=1), 1, np.where(absent, 0, UNKNOWN)).astype(np.int8)
