import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel

from cxrflow.heads import KernelSVM, StreamingKernelClassifier
from cxrflow.heads.kernels import streaming


@pytest.mark.slow
def test_is_near_the_exact_svm_where_a_linear_model_is_not():
    X, y = make_classification(
        5000, 24, n_informative=10, n_classes=3, n_clusters_per_class=3, random_state=0
    )
    train, test = (X[:2500], y[:2500]), (X[2500:], y[2500:])
    exact = KernelSVM().fit(*train)
    streamed = KernelSVM(streaming_above=2499, landmarks=500).fit(*train)
    assert streamed.streams_ and not exact.streams_
    assert streamed.score(*test) > exact.score(*test) - 0.02
    assert streamed.score(*test) > LogisticRegression().fit(*train).score(*test) + 0.1


@pytest.mark.parametrize("gamma", [1e-5, 0.05])
def test_with_every_row_a_landmark_it_is_kernel_ridge_regression(blobs, gamma):
    X, y = blobs(rows=100)
    head = StreamingKernelClassifier(ridge=1, gamma=gamma, standardize=False).fit(X[:60], y[:60])
    kernel = rbf_kernel(X.astype(np.float64), X[:60], gamma=gamma)
    ones = np.ones((60, 1))
    system = np.block([[kernel[:60] + head.penalty_ * np.eye(60), ones], [ones.T, 0]])
    solution = np.linalg.solve(system, np.vstack([2 * np.eye(3)[y[:60]] - 1, np.zeros(3)]))
    expected = kernel[60:] @ solution[:60] + solution[60]
    np.testing.assert_allclose(head.class_scores(X[60:]), expected, atol=2e-3)


def test_reads_two_passes_in_chunks_and_holds_out_a_sample(blobs, lazy, monkeypatch):
    monkeypatch.setattr(streaming, "HELD_OUT_ROWS", 300)
    X, y = blobs(rows=5000, apart=2)
    rows = lazy(X)
    held = StreamingKernelClassifier(landmarks=50).fit(rows, y, np.arange(5000) % 9).held_out_
    assert sum(map(len, rows.reads)) == 2 * 5000 + 50 and max(map(len, rows.reads)) < 2500
    assert len(held.rows) == 300 and (held.scores.argmax(axis=1) == y[held.rows]).mean() > 0.95


@pytest.mark.parametrize("gamma", [1e-7, 1e-3, 10])
def test_repeated_landmarks_in_few_dimensions_are_harmless(blobs, gamma):
    X, y = blobs(rows=100, classes=2, width=2, apart=8)
    X, y = np.tile(X, (5, 1)), np.tile(y, 5)
    assert StreamingKernelClassifier(gamma=gamma, landmarks=200).fit(X, y).score(X, y) > 0.95


def test_balanced_is_the_fit_to_rows_repeated_until_the_classes_are_even(blobs):
    X, y = blobs(rows=60, classes=4)
    y = y.clip(max=1)
    even = np.repeat(np.arange(60), np.where(y == 0, 3, 1))
    head = StreamingKernelClassifier(ridge=1, gamma=0.05, standardize=False, balanced=True).fit(
        X, y
    )
    kernel = rbf_kernel(X.astype(np.float64), X[even], gamma=0.05)
    ones, penalty = np.ones((90, 1)), head.penalty_ * 90 / 60
    system = np.block([[kernel[even] + penalty * np.eye(90), ones], [ones.T, 0]])
    solution = np.linalg.solve(system, np.vstack([2 * np.eye(2)[y[even]] - 1, np.zeros(2)]))
    expected = kernel @ solution[:90] + solution[90]
    np.testing.assert_allclose(head.class_scores(X), expected, atol=2e-3)
