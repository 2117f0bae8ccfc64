"""A split that came with the dataset: kept as it is, less the images that leak."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cxrflow.data.images import mapped, positions
from cxrflow.data.splits.cohort import Cohort, first_reasons
from cxrflow.data.splits.findings import stating
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig

NO_PART = "not in the given split"
LEAKS = {part: f"copy or patient in the {part} part" for part in ("validation", "test")}
LISTED_TWICE = {part: f"in several parts (kept only as {part})" for part in ("validation", "test")}

PARTS = ("train", "validation", "test")
"""An image or group that is listed in several parts stays in the last."""


@dataclass(frozen=True)
class GivenSplit:
    """Masks (n,) over a cohort. Test and validation are empty when they are left to be drawn."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    left_out: pa.Table


def read_given_split(cohort: Cohort, groups: np.ndarray, protocol: SplitConfig) -> GivenSplit:
    """Apply the files' parts; `groups` covers `cohort.links.ids`. With none, all is train."""
    roles = {} if protocol.resplit else _roles(cohort, protocol)
    if not roles:
        everything = np.ones(len(cohort.ids), bool)
        return GivenSplit(everything, ~everything, ~everything, cohort.left_out[:0])

    role = positions(mapped(cohort.files["part"], roles.get), pa.array(PARTS))
    listed = np.array([cohort.files.any_file(role == rank) for rank in range(len(PARTS))])
    ranks = np.where(listed, np.arange(len(PARTS))[:, None], -1).max(axis=0)
    highest = np.full(groups.max() + 1, -1)
    np.maximum.at(highest, groups, ranks)
    own, group = ranks[cohort.rows], highest[groups[cohort.rows]]

    twice, reasons = listed.sum(axis=0)[cohort.rows] > 1, {NO_PART: own < 0}
    for rank, part in enumerate(PARTS[1:], 1):
        reasons[LEAKS[part]] = (own < group) & (group == rank)
        reasons[LISTED_TWICE[part]] = twice & (own == group) & (own == rank)
    train, validation, test = ((own == rank) & (own == group) for rank in range(len(PARTS)))
    return GivenSplit(train, validation, test, first_reasons(cohort.ids, reasons))


def _roles(cohort: Cohort, protocol: SplitConfig) -> dict[str, str]:
    """What each given part serves as. One with no labelled image, as in a contest, is no part."""
    files = cohort.files
    usable = stating(files) & np.isin(files.numbers, cohort.rows)
    parts = set(files["part"].filter(usable).unique().drop_null().to_pylist())
    if unknown := sorted(parts.difference(PARTS)):
        raise CxrflowError(
            f"The given split has a part named {unknown[0]!r}. "
            "Name the parts train, validation and test, or ignore them with --resplit."
        )
    if parts and "train" not in parts:
        raise CxrflowError(
            f"The given split has no training image, only {' and '.join(sorted(parts))}. "
            "Add a train part, or draw a new split with --resplit."
        )
    roles = {part: part for part in parts}
    if "validation" in parts and "test" not in parts:
        roles["validation"] = "test"
    elif "validation" in parts and protocol.folds:
        roles["validation"] = "train"
    for flag, value in (("--test-size", protocol.test_size), ("--repeats", protocol.repeats)):
        if value is not None and "test" in roles.values():
            raise CxrflowError(
                f"The dataset comes with its own test part, so {flag} does not apply. "
                f"Drop {flag} to keep that split, or add --resplit to ignore it."
            )
    return roles
