"""A Bayesian bootstrap over groups: each replicate gives every group a random positive weight.

Unlike drawing groups with replacement, that never loses a rare class from a replicate.
"""

from dataclasses import dataclass

import numpy as np

from cxrflow.tasks.outcomes import Outcomes

REPLICATES = 1000
# More groups than this are dealt into blocks that share a weight. Blocks are as independent as
# groups are, so the variance is the same and the weights take bounded memory.
_MOST_BLOCKS = 2048


@dataclass(frozen=True)
class Statistic:
    """A metric of each of k classes, or of all rows (k = 1). NaN where it is undefined."""

    value: np.ndarray  # (k,)
    replicates: np.ndarray  # (k, REPLICATES)
    support: np.ndarray  # (k,): the effective number of groups behind the value
    pooled: np.ndarray  # (k,): the value if the fits were one test set

    def take(self, classes: list[int]) -> "Statistic":
        return Statistic(*(values[classes] for values in vars(self).values()))


class Bootstrap:
    """Weights for the rows of some outcomes. Column 0 is all ones: the sample as it is."""

    def __init__(self, outcomes: Outcomes, rng: np.random.Generator) -> None:
        names, self._groups = np.unique(outcomes.groups, return_inverse=True)
        self.fits = np.unique(outcomes.fits, return_inverse=True)[1]
        self.blocks = (rng.permutation(len(names)) % _MOST_BLOCKS)[self._groups]
        self.weights = rng.standard_exponential((min(len(names), _MOST_BLOCKS), 1 + REPLICATES))
        self.weights[:, 0] = 1

    def shares(self, whole: np.ndarray) -> np.ndarray:
        """What one unit of `whole` (n, k) is worth in each row, if every fit totals 1."""
        totals = _sums(whole, self.fits)
        return np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)[self.fits]

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Weighted sums (k, 1 + REPLICATES) of values (n, k)."""
        return _sums(values, self.blocks).T @ self.weights

    def support(self, whole: np.ndarray) -> np.ndarray:
        """Kish's effective number (k,) of the groups that make up a denominator (n, k)."""
        sizes = _sums(whole * self.shares(whole), self._groups)
        return divide(sizes.sum(axis=0) ** 2, (sizes**2).sum(axis=0))

    def in_fit(self, members: np.ndarray) -> np.ndarray:
        """Whether each row's fit has any of `members`, as bool (n, k)."""
        return (_sums(members, self.fits) > 0)[self.fits]

    def ratio(self, part: np.ndarray, whole: np.ndarray) -> Statistic:
        """The mean over fits of sum(part) / sum(whole), both (n, k).

        It is written as one ratio of sums. With a ratio for each fit, the weight of a patient who
        is alone in a fold would cancel, and a rare class would seem certain.
        """
        shares = self.shares(whole)
        ratios = divide(self.totals(part * shares), self.totals(whole * shares))
        pooled = divide(part.sum(axis=0), whole.sum(axis=0))
        return Statistic(ratios[:, 0], ratios[:, 1:], self.support(whole), pooled)


def divide(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The quotient, NaN where `whole` is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def _sums(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rows (n, k) added up by key, as float64 (keys, k)."""
    return np.stack([np.bincount(keys, column) for column in values.T], axis=1)
