"""Shortcut probes: cheap classifiers on inputs that should not predict the class."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cxrflow.errors import CxrflowError
from cxrflow.tasks.outcomes import Outcomes
from cxrflow.tasks.task import MultiClass

# From training rows and test rows to the class numbers that it predicts for the test rows.
Probe = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Sample:
    """The images that probes are trained and tested on: few, since the kernel is quadratic."""

    labels: np.ndarray  # (n,)
    groups: np.ndarray  # (n,)
    splits: list[tuple[np.ndarray, np.ndarray]]  # numbers of training rows and of test rows
    seed: int = 0

    def __post_init__(self) -> None:
        for train, test in self.splits:
            if np.isin(test, train).any():
                raise CxrflowError("A probe's split needs separate training and test row numbers.")

    def usable_splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Those with something to test and two classes or more to learn."""
        return [
            (train, test)
            for train, test in self.splits
            if len(test) and len(train) and len(np.unique(self.labels[train])) > 1
        ]


def blank_centre(pixels: np.ndarray) -> np.ndarray:
    """A copy of pictures (n, height, width) with the central 80% of each side black."""
    height, width = pixels.shape[1:]
    blanked = pixels.copy()
    blanked[:, height // 10 : height - height // 10, width // 10 : width - width // 10] = 0
    return blanked


def run_probe(probe: Probe, sample: Sample) -> Outcomes:
    """The probe's predictions on the test rows of all usable splits, pooled."""
    splits = sample.usable_splits()
    tested = np.concatenate([test for _, test in splits])
    predictions = np.concatenate([probe(train, test) for train, test in splits])
    names, labels = np.unique(sample.labels, return_inverse=True)
    predicted = np.searchsorted(names, predictions)
    return Outcomes(
        task=MultiClass(tuple(map(str, names))),
        truth=labels[tested],
        predicted=predicted,
        probabilities=np.eye(len(names))[predicted],
        groups=np.unique(sample.groups, return_inverse=True)[1][tested],
        fits=np.zeros(len(tested), int),
    )


def kernel_probe(features: np.ndarray, sample: Sample) -> Probe:
    """A class-balanced RBF SVM on standardised features (n, d), with one kernel for all splits."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    scaled = StandardScaler().fit_transform(features.astype(np.float32, copy=False))
    # Blanking leaves many features constant, and those must not count towards the kernel's width.
    kernel = rbf_kernel(scaled, gamma=0.25 / max(float(scaled.var(axis=0).sum()), 1))

    def probe(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        svm = SVC(C=3, kernel="precomputed", class_weight="balanced")
        svm.fit(kernel[np.ix_(train, train)], sample.labels[train])
        return svm.predict(kernel[np.ix_(test, train)])

    return probe


def tree_probe(table: np.ndarray, sample: Sample, trees: int) -> Probe:
    """A class-balanced forest on a table (n, columns). A single tree sees all rows and columns."""
    from sklearn.ensemble import RandomForestClassifier

    def probe(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        forest = RandomForestClassifier(
            trees,
            min_samples_leaf=max(2, len(train) // 300),
            max_features=0.5 if trees > 1 else None,
            bootstrap=trees > 1,
            class_weight="balanced",
            random_state=sample.seed % 2**32,
        )
        return forest.fit(table[train], sample.labels[train]).predict(table[test])

    return probe
