"""A 95% score interval for ROC AUC: every value that lies within 1.96 of its own standard errors.

This is Wilson's construction, so it does not collapse at a perfect score. How the variance changes
with the AUC is taken from the binormal model. Its size is taken from the bootstrap, as a design
effect, which allows for correlated images, folds and scores that are not binormal.
"""

import numpy as np

from cxrflow.evaluation.statistics.bootstrap import Figure
from cxrflow.evaluation.statistics.intervals import Spread, Z

_BISECTIONS = 30


def roc_spread(figure: Figure, larger_side: np.ndarray, classes: list[int]) -> Spread | None:
    """The spread of the mean AUC of those `classes` that define it.

    `larger_side` (k,) is the effective number of groups opposite to those in `figure.support`.
    """
    classes = [index for index in classes if not np.isnan(figure.value[index])]
    if not classes:
        return None
    value = figure.value[classes].mean().clip(0, 1)
    few, many = figure.support[classes], larger_side[classes]
    # A misranked pair counts against both of its classes, so k AUCs are k / 2 independent ones.
    independent = max(len(classes) / 2, 1)

    def variance(auc: np.ndarray) -> np.ndarray:
        return _binormal_variance(auc[..., None], few, many).mean(axis=-1) / independent

    # The model's own design effect of 1 counts as one degree of freedom beside the bootstrap's.
    # The weights understate the variance of n groups by (n - 1) / (n + 1).
    design_effect, groups = 1.0, few.mean()
    if (modelled := variance(value)) > 1e-14:
        seen = figure.replicates[classes].mean(axis=0).var() / modelled
        design_effect = (independent * (groups + 1) * seen + 1) / (independent * (groups - 1) + 1)

    inside, outside = np.full(2, value), np.array([0.0, 1.0])
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        near = (middle - value) ** 2 <= Z**2 * design_effect * variance(middle)
        inside, outside = np.where(near, middle, inside), np.where(near, outside, middle)
    return Spread(float(value), *outside.tolist())


def _binormal_variance(auc: np.ndarray, m: np.ndarray, n: np.ndarray) -> np.ndarray:
    """The exact variance of the AUC of m against n normal scores of equal variance."""
    from scipy.special import ndtri, owens_t

    of_a_pair = auc * (1 - auc)
    between_pairs = np.maximum(of_a_pair - 2 * owens_t(ndtri(auc), 3**-0.5), 0)
    return (of_a_pair + (m + n - 2) * between_pairs) / (m * n)
