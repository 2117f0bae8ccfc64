"""A split that came with the dataset: kept as it is, less the images that leak."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cxrflow.data.splits.cohort import Cohort
from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig

NO_PART = "not in the given split"
LEAKS = {part: f"copy or patient in the {part} part" for part in ("validation", "test")}
LISTED_TWICE = {part: f"in several parts (kept only as {part})" for part in ("validation", "test")}

_RANK = {"train": 0, "validation": 1, "test": 2}


@dataclass(frozen=True)
class GivenSplit:
    """Masks (n,) over a cohort. Test and validation are empty when they are left to be drawn."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    left_out: dict[str, str]


def read_given_split(cohort: Cohort, groups: np.ndarray, protocol: SplitConfig) -> GivenSplit:
    """Apply the members' parts; `groups` covers `cohort.links.ids`. With none, all is train."""
    roles = {} if protocol.resplit else _roles(cohort, protocol)
    if not roles:
        everything = np.ones(len(cohort.ids), bool)
        return GivenSplit(everything, ~everything, ~everything, {})

    listed = defaultdict(set)
    for member in cohort.members:
        if member.part in roles:
            listed[member.image_id].add(roles[member.part])
    names = list(_RANK)
    ranks = np.array([max(map(_RANK.__getitem__, listed[i]), default=-1) for i in cohort.links.ids])
    highest = np.full(groups.max() + 1, -1)
    np.maximum.at(highest, groups, ranks)
    own, group = ranks[cohort.rows], highest[groups[cohort.rows]]

    left_out = {}
    for image, rank, group_rank in zip(cohort.ids, own.tolist(), group.tolist(), strict=True):
        if rank < 0:
            left_out[image] = NO_PART
        elif rank < group_rank:
            left_out[image] = LEAKS[names[group_rank]]
        elif len(listed[image]) > 1:
            left_out[image] = LISTED_TWICE[names[rank]]
    train, validation, test = ((own == rank) & (own == group) for rank in _RANK.values())
    return GivenSplit(train, validation, test, left_out)


def _roles(cohort: Cohort, protocol: SplitConfig) -> dict[str, str]:
    """What each given part serves as. One with no labelled image, as in a contest, is no part."""
    parts = {
        member.part
        for member in cohort.members
        if member.part and member.findings and member.image_id not in cohort.left_out
    }
    if unknown := sorted(parts.difference(_RANK)):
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
