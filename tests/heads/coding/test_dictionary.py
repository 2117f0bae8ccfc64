import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp
from sklearn.preprocessing import normalize

from cxrflow.errors import CxrflowError
from cxrflow.heads import DictionaryClassifier
from cxrflow.heads.coding import dictionary


def explicit_codes(X, signal, without, ridge, sparsity):
    """The ridge and sparse codes over all rows of X but one."""
    kept = np.arange(len(X)) != without
    D, signal = normalize(X[kept].astype(float)).T, signal.astype(float)
    codes = np.zeros((2, len(X)))
    codes[0, kept] = np.linalg.solve(D.T @ D + ridge * np.eye(kept.sum()), D.T @ signal)
    codes[1, kept] = orthogonal_mp(D, signal, n_nonzero_coefs=sparsity)
    return codes


@pytest.mark.parametrize("ridge", [1e-5, 0.01])
@pytest.mark.parametrize(("rows", "width"), [(30, 50), (30, 30), (80, 20)])
def test_codes_equal_the_explicit_formula_with_or_without_an_atom(blobs, rows, width, ridge):
    X, y = blobs(rows=rows, width=width)
    head = DictionaryClassifier(sparsity=5, ridge=ridge).fit(X, y)
    signals = X[:6] + 0.05 * np.random.default_rng(1).standard_normal((6, width), np.float32)
    own = np.array([0, 1, -1, 3, -1, 5])
    dense, codes = head.dense_code(signals, own), head.encode(signals, own)
    for i, signal in enumerate(signals):
        expected = explicit_codes(X, signal, own[i], ridge, 5)
        np.testing.assert_allclose(dense[i], expected[0], atol=1e-4)
        np.testing.assert_allclose(codes.coefficients[i], expected[1, codes.indices[i]], atol=1e-4)
        sums = np.bincount(y, expected.sum(axis=0))
        np.testing.assert_allclose(codes.class_sums[i], sums / np.linalg.norm(sums), atol=1e-4)


def test_repeated_and_zero_rows_are_harmless(blobs):
    X, y = blobs(rows=12, width=30)
    X[1], X[2] = X[0], 0
    head = DictionaryClassifier().fit(X, y)
    codes = head.encode(X[:3], own_atom=[0, 1, 2])
    assert codes.indices[:, :2].tolist() == [[1, -1], [0, -1], [-1, -1]]
    assert not codes.class_sums[2].any()
    expected = explicit_codes(X, X[5] + 1, -1, 0.01, 1)[0]
    np.testing.assert_allclose(head.dense_code(X[5:6] + 1)[0], expected, atol=1e-5)


def test_held_out_scores_are_those_of_a_fit_without_the_fold(blobs, monkeypatch):
    monkeypatch.setattr(dictionary, "_HELD_OUT_ROWS_TIMES_ATOMS", 0)
    X, y = blobs(rows=300)
    folds = np.arange(300) % 3
    assert DictionaryClassifier(4).fit(X, y).held_out_ is None
    held = DictionaryClassifier(4).fit(X, y, folds).held_out_
    assert len(held.rows) == 200
    first = folds[held.rows] == 0
    other = DictionaryClassifier(4).fit(X[folds != 0], y[folds != 0])
    expected = other.class_scores(X[held.rows[first]])
    np.testing.assert_allclose(held.scores[first], expected, atol=1e-4)


def test_an_own_atom_outside_the_dictionary_is_refused(blobs):
    X, y = blobs()
    with pytest.raises(CxrflowError, match="own_atom"):
        DictionaryClassifier().fit(X, y).encode(X[:1], own_atom=[len(X)])
