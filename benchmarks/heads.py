"""Sparse codes and SVM predictions, from arrays in memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from sklearn.decomposition import sparse_encode
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.bench import Agreement, Bench, Comparison, Report, equal
from benchmarks.inputs import dictionary_and_signals, vectors
from benchmarks.timing import medians, timed
from cxrflow.hardware import usable_cores
from cxrflow.heads import KernelSVM, omp

_SPARSITY = 50


def pursuit(bench: Bench) -> Report:
    """Each side computes its own Gram matrix, on every core."""
    import spams

    atoms, signals = dictionary_and_signals(bench)
    work, cores = f"{len(signals):,} signals, {len(atoms):,} atoms", usable_cores()
    indices, coefficients = omp(atoms, signals, _SPARSITY)
    (ours,) = medians(3, lambda: omp(atoms, signals, _SPARSITY))
    codes = np.zeros((len(signals), len(atoms)), np.float32)
    np.put_along_axis(codes, indices, coefficients, axis=1)

    settings = {"algorithm": "omp", "n_nonzero_coefs": _SPARSITY, "n_jobs": cores}
    seconds, expected = timed(lambda: sparse_encode(signals, atoms, **settings))
    agreement = equal("codes", np.abs(codes - expected).max(axis=1) < 0.01, True, 0.99)
    yield Comparison(work, "scikit-learn", ours, seconds, agreement)

    # SPAMS picks atoms by another rule, so only the quality of the fit can agree.
    columns = [np.array(rows.T, order="F") for rows in (signals, atoms)]
    seconds, theirs = timed(lambda: spams.omp(*columns, L=_SPARSITY, numThreads=cores))
    left, right = (np.linalg.norm(signals - code @ atoms) for code in (codes, theirs.T))
    agreement = Agreement(f"residual {left / right:.3f} times its own", left < 1.1 * right)
    yield Comparison(work, "SPAMS", ours, seconds, agreement)


def svm(bench: Bench) -> Report:
    """A model of the size that `mbodvw` fits. The peer's rows are shared among the cores."""
    known, rows = np.split(vectors(800 + bench.scaled(10_000), 1_200), [800])
    labels = (known[:, :12].reshape(-1, 3, 4).sum(axis=2)).argmax(axis=1)
    ours = KernelSVM(C=10, gamma=1e-5).fit(known, labels)
    peer = make_pipeline(StandardScaler(), SVC(C=10, gamma=1e-5, break_ties=True)).fit(
        known, labels
    )

    def theirs() -> np.ndarray:
        with ThreadPoolExecutor(usable_cores()) as threads:
            parts = threads.map(peer.predict, np.array_split(rows, usable_cores()))
            return np.concatenate(list(parts))

    yield Comparison(
        f"{len(rows):,} rows, {peer[-1].n_support_.sum()} support vectors",
        "scikit-learn",
        *medians(5, lambda: ours.predict(rows), theirs),
        equal("labels", ours.predict(rows), theirs(), 0.99),
    )
