"""Shortcut probes: cheap classifiers on inputs that should not predict the class."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.tasks.multilabel import UNKNOWN
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import MultiClass


@dataclass(frozen=True)
class Sample:
    """The images that probes are trained and tested on: few, since the kernel is quadratic."""

    labels: np.ndarray  # the task's targets
    groups: np.ndarray  # (n,)
    splits: list[tuple[np.ndarray, np.ndarray]]  # numbers of training rows and of test rows
    seed: int = 0
    ranked: bool = False
    """It has two classes, and a probe is judged by how it ranks them."""

    def __post_init__(self) -> None:
        for train, test in self.splits:
            if np.isin(test, train).any():
                raise CxrflowError("A probe's split needs separate training and test row numbers.")

    @property
    def metric(self) -> str:
        return "roc_auc" if self.ranked else "balanced_accuracy"

    def of_finding(self, at: int) -> "Sample":
        """One finding against its absence. Rows keep their numbers; unknown ones join no split."""
        known = self.labels[:, at] != UNKNOWN
        splits = [(train[known[train]], test[known[test]]) for train, test in self.splits]
        return Sample(self.labels[:, at].clip(0), self.groups, splits, self.seed, ranked=True)

    def usable_splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Those with something to test and two classes or more to learn."""
        return [
            (train, test)
            for train, test in self.splits
            if len(test) and len(train) and len(np.unique(self.labels[train])) > 1
        ]


Probe = Callable[[Sample, np.ndarray, np.ndarray], np.ndarray]
"""From training and test rows to each test row's class, or in a ranked sample its score, 0 to 1."""


def blank_centre(pixels: np.ndarray) -> np.ndarray:
    """A copy of pictures (n, height, width) with the central 80% of each side black."""
    height, width = pixels.shape[1:]
    blanked = pixels.copy()
    blanked[:, height // 10 : height - height // 10, width // 10 : width - width // 10] = 0
    return blanked


def run_probe(probe: Probe, sample: Sample) -> Outcomes:
    """The probe's predictions on the test rows of all usable splits.

    Classes are pooled. Scores are of one fit, so each split ranks its own.
    """
    splits = sample.usable_splits()
    tested = np.concatenate([test for _, test in splits])
    said = np.concatenate([probe(sample, train, test) for train, test in splits])
    names, labels = np.unique(sample.labels, return_inverse=True)
    if sample.ranked:
        probabilities = np.column_stack([1 - said, said])
        fits = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
    else:
        probabilities = np.eye(len(names))[np.searchsorted(names, said)]
        fits = np.zeros(len(tested), int)
    return Outcomes(
        task=MultiClass(tuple(map(str, names))),
        truth=labels[tested],
        predicted=probabilities.argmax(axis=1),
        probabilities=probabilities,
        groups=np.unique(sample.groups, return_inverse=True)[1][tested],
        fits=fits,
    )


def kernel_probe(features: np.ndarray) -> Probe:
    """A class-balanced RBF SVM on standardised features (n, d), with one kernel for all fits."""
    from scipy.special import expit
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    @cache
    def kernel() -> np.ndarray:
        scaled = StandardScaler().fit_transform(features.astype(np.float32, copy=False))
        # Blanking leaves many features constant, and those must not count towards the width.
        return rbf_kernel(scaled, gamma=0.25 / max(float(scaled.var(axis=0).sum()), 1))

    def probe(sample: Sample, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        svm = SVC(C=3, kernel="precomputed", class_weight="balanced")
        svm.fit(kernel()[np.ix_(train, train)], sample.labels[train])
        tested = kernel()[np.ix_(test, train)]
        return expit(svm.decision_function(tested)) if sample.ranked else svm.predict(tested)

    return probe


def tree_probe(table: np.ndarray, trees: int) -> Probe:
    """A class-balanced forest on a table (n, columns). A single tree sees all rows and columns."""
    from sklearn.ensemble import RandomForestClassifier

    def probe(sample: Sample, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        forest = RandomForestClassifier(
            trees,
            # A leaf that gives a score, and not just a vote, needs more images.
            min_samples_leaf=max(2, len(train) // (50 if sample.ranked else 300)),
            max_features=0.5 if trees > 1 else None,
            bootstrap=trees > 1,
            class_weight="balanced",
            random_state=sample.seed % 2**32,
        ).fit(table[train], sample.labels[train])
        if sample.ranked:
            return forest.predict_proba(table[test])[:, 1].clip(0, 1)
        return forest.predict(table[test])

    return probe
