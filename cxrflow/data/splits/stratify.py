"""Seeded draws that keep groups whole and classes in proportion."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

NO_SIDE = -1

_Tally = list[tuple[int, int]]  # a group's (class, images) pairs


def tickets_of(names: Iterable[str]) -> np.ndarray:
    """A uint64 (n,) for each name: all that a draw knows of an image, so order cannot matter."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8")


def lots(tickets: np.ndarray, salt: str) -> np.ndarray:
    """A number in [0, 1) for each ticket (n,), unrelated from one salt to another."""
    mixed = tickets + tickets_of([salt])
    # The SplitMix64 finaliser. Unlike a generator's stream, it cannot change with NumPy's version.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return ((mixed ^ (mixed >> 31)) >> 11) / 2**53


def sample_per_class(labels: np.ndarray, tickets: np.ndarray, cap: int, salt: str) -> np.ndarray:
    """The sorted positions of at most `cap` images of each class."""
    order = np.lexsort((lots(tickets, salt), labels))
    ordered = labels[order]
    place = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.sort(order[place < cap])


def draw_sides(
    labels: np.ndarray,
    groups: np.ndarray,
    tickets: np.ndarray,
    shares: Sequence[float],
    salt: str,
    placed: np.ndarray | None = None,
    trains: int | None = None,
) -> np.ndarray:
    """A side (n,) for each image, so that side s holds about `shares[s]` of every class.

    `labels` are class numbers (n,), or bool (n, classes) if an image can be in several classes.
    Images with a side in `placed` keep it and count towards the shares; a group must be placed
    wholly or not at all. Side `trains` gets every class, even if another then goes without.
    """
    sides = np.full(len(labels), NO_SIDE) if placed is None else placed.copy()
    free = sides == NO_SIDE
    if not free.any():
        return sides
    members = labels if labels.ndim == 2 else labels[:, None] == np.arange(labels.max() + 1)
    totals = members.sum(axis=0)
    held = np.array([members[sides == side].sum(axis=0) for side in range(len(shares))])

    _, group, sizes = np.unique(groups[free], return_inverse=True, return_counts=True)
    group_tickets = np.full(len(sizes), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(group_tickets, group, tickets[free])
    wishes = np.searchsorted(np.cumsum(shares)[:-1], lots(group_tickets, salt), side="right")
    tallies: list[_Tally] = [[] for _ in sizes]
    rows, classes = members[free].nonzero()
    cells, counts = np.unique(group[rows] * len(totals) + classes, return_counts=True)
    for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
        tallies[cell // len(totals)].append((cell % len(totals), count))

    # Large groups go first, where their lot says, so that no side is biased towards patients with
    # few images. The small ones that follow even out the counts.
    order = np.lexsort((lots(group_tickets, f"{salt} order"), -sizes)).tolist()
    table = _Table(shares, totals.tolist(), held.tolist(), tallies)
    for number, wish in zip(order, wishes[order].tolist(), strict=True):
        table.put(number, wish if table.has_room(number, wish) else table.neediest(number))
    table.fill_gaps(order[::-1], trains)
    sides[free] = np.array(table.sides)[group]
    return sides


class _Table:
    """Images of each class on each side, while groups are dealt. Lists beat arrays at this size."""

    def __init__(
        self,
        shares: Sequence[float],
        totals: list[int],
        held: list[list[int]],
        tallies: list[_Tally],
    ) -> None:
        self.shares, self.totals, self.held, self.tallies = shares, totals, held, tallies
        self.quotas = [[round(share * total, 6) for total in totals] for share in shares]
        self.sides = [NO_SIDE] * len(tallies)

    def put(self, group: int, side: int) -> None:
        before, self.sides[group] = self.sides[group], side
        for label, count in self.tallies[group]:
            self.held[side][label] += count
            if before != NO_SIDE:
                self.held[before][label] -= count

    def has_room(self, group: int, side: int) -> bool:
        held, quota = self.held[side], self.quotas[side]
        return all(held[label] + count <= quota[label] for label, count in self.tallies[group])

    def neediest(self, group: int) -> int:
        """The side that most lacks the group's classes; of equals, the emptiest."""

        def need(side: int) -> tuple[float, float]:
            held, quota = self.held[side], self.quotas[side]
            lack = sum(n * (quota[c] - held[c]) / self.totals[c] for c, n in self.tallies[group])
            return lack, -sum(held) / self.shares[side]

        return max(range(len(self.shares)), key=need)

    def fill_gaps(self, smallest_first: list[int], trains: int | None) -> None:
        """Give a side a class that it lacks, from a side that can spare a group."""
        for label in range(len(self.totals)):
            if gaps := [side for side, held in enumerate(self.held) if not held[label]]:
                holders = [g for g in smallest_first if label in dict(self.tallies[g])]
                for side in sorted(gaps, key=lambda side: sum(self.held[side])):
                    spare = next(filter(self._can_spare, holders), None)
                    if spare is None and holders and side == trains:
                        spare = holders[0]
                    if spare is not None:
                        self.put(spare, side)

    def _can_spare(self, group: int) -> bool:
        held = self.held[self.sides[group]]
        return all(held[label] > count for label, count in self.tallies[group])
