"""What 14 findings cost a head beside one."""

import time
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Report
from benchmarks.inputs import vectors
from cxrflow.heads.findings import UNKNOWN
from cxrflow.models.heads.dictionary import Dictionary
from cxrflow.models.heads.head import Head
from cxrflow.models.heads.linear import Linear
from cxrflow.models.heads.svm import SVM

_FINDINGS = 14


def cost(bench: Bench) -> Report:
    """CPU time of a fit with its search, on rows of 2,048 values."""
    for name, head, rows in [
        ("svm", SVM(kind="svm"), 3_000),
        ("linear", Linear(kind="linear"), 3_000),
        ("dictionary", Dictionary(kind="dictionary"), 3_000),
        ("streaming svm", SVM(kind="svm", streaming_above=1), 21_000),
    ]:
        X = vectors(bench.scaled(rows), 2_048)
        targets = _targets(X)
        _fit_seconds(head, X[:100], targets[:100])  # The first fit pays for imports.
        # A row with no known label is dropped, so the lone finding is known in all of them.
        one, many = (_fit_seconds(head, X, y) for y in (targets[:, :1].clip(0), targets))
        yield (
            f"{name}, {len(X):,} rows: one finding {one:.1f} s; "
            f"{_FINDINGS} findings {many:.1f} s; {many / one:.2f}x"
        )


def _targets(X: np.ndarray) -> np.ndarray:
    """Noisy findings in 20% to 1% of the rows. Each is unknown in its own 20% of them."""
    rng = np.random.default_rng(0)
    signal = X @ rng.standard_normal((X.shape[1], _FINDINGS), np.float32)
    signal = signal / signal.std(axis=0) + 1.5 * rng.standard_normal(signal.shape)
    positive = signal.argsort(axis=0).argsort(axis=0) < np.geomspace(0.2, 0.01, _FINDINGS) * len(X)
    return np.where(rng.random(signal.shape) < 0.2, UNKNOWN, positive).astype(np.int8)


def _fit_seconds(head: Head, X: Any, targets: np.ndarray) -> float:
    estimator, started = head.estimator("cpu", balanced=True), time.process_time()
    estimator.fit(X, targets, np.arange(len(targets)) % 5)
    return time.process_time() - started
