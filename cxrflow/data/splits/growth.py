"""Carrying a saved split over to a dataset that has changed since."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cxrflow.data.splits.links import Links
from cxrflow.data.splits.stratify import NO_SIDE

_UNSET = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Inherited:
    """What a saved split settles, as arrays (n,) over the linked images.

    `sides` is NO_SIDE for an image whose group is still to be drawn. `bridges` marks new images
    that would join groups on different sides, `strays` saved ones whose group is now elsewhere.
    """

    sides: np.ndarray
    groups: np.ndarray
    bridges: np.ndarray
    strays: np.ndarray


def inherit_sides(links: Links, saved: np.ndarray, usable: np.ndarray) -> Inherited:
    """Extend the `saved` sides (n,) to the new images among those that are `usable` (n,).

    A group that has come to span several sides stays on the lowest.
    """
    bridges = _find_bridges(links, saved, usable)
    groups, _ = links.components(~bridges)
    sides = _group_sides(groups, saved, usable, groups.max() + 1)[groups]
    return Inherited(sides, groups, bridges, usable & (saved != NO_SIDE) & (saved != sides))


def _group_sides(
    groups: np.ndarray, saved: np.ndarray, usable: np.ndarray, size: int
) -> np.ndarray:
    """The side of each group (size,). Images not in use decide only where no other does."""
    sides = np.full(size, NO_SIDE)
    for voters in (~usable, usable):
        known = voters & (saved != NO_SIDE)
        lowest = np.full(size, _UNSET)
        np.minimum.at(lowest, groups[known], saved[known])
        sides = np.where(lowest == _UNSET, sides, lowest)
    return sides


def _find_bridges(links: Links, saved: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Add the new pictures to the old groups one by one, and mark those that would join sides."""
    from scipy.cluster.hierarchy import DisjointSet

    new = usable & (saved == NO_SIDE)
    whole, known = links.groups(), saved != NO_SIDE
    lowest = _group_sides(whole, saved, known, whole.max() + 1)
    contested = new & np.isin(whole, whole[known & (saved != lowest[whole])])
    if not contested.any():
        return contested

    old, patients = links.components(~new)
    sides = _group_sides(old, saved, usable, max(old.max(), patients.max(initial=0)) + 1).tolist()
    touched: dict[int, set[int]] = defaultdict(set)
    ties = contested[links.owners[:, 0]]
    for row, patient in zip(links.owners[ties, 0].tolist(), patients[ties].tolist(), strict=True):
        touched[int(links.pictures[row])].update((int(old[row]), patient))

    joined = DisjointSet(set().union(*touched.values()))
    refused = []
    for picture, groups in sorted(touched.items()):
        met = {sides[joined[group]] for group in groups} - {NO_SIDE}
        if len(met) > 1:
            refused.append(picture)
            continue
        first = min(groups)
        for group in groups:
            joined.merge(first, group)
        sides[joined[first]] = max(met, default=NO_SIDE)
    return new & np.isin(links.pictures, refused)
