import numpy as np
import pytest

from cxrflow.errors import CxrflowError
from cxrflow.heads import BagOfWords, DictionaryClassifier, KernelSVM
from cxrflow.heads.fusion import log_odds_gradients, softmax
from cxrflow.heads.lengths import unit_length


def finite_differences(score, X, step):
    """Of a function from rows (n, d) to a value for each row."""
    X = X.astype(np.float64)
    moves = step * np.eye(X.shape[1])
    return np.stack([score(X + move) - score(X - move) for move in moves], axis=1) / (2 * step)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("streaming_above", [1000, 10], ids=["exact", "streaming"])
@pytest.mark.parametrize("standardize", [True, False])
def test_svm_gradients_match_finite_differences(blobs, classes, streaming_above, standardize):
    X, y = blobs(classes=classes)
    X *= np.linspace(0.5, 2, X.shape[1], dtype=np.float32)
    svm = KernelSVM(C=3, streaming_above=streaming_above, standardize=standardize)
    svm.fit(X[8:], y[8:] + 5)
    rows, targets = np.arange(8), np.arange(8) % classes

    def lead(x):
        values = svm.expansion_(x)
        if svm.streams_:
            margins = values[:, :, None] - values[:, None]
        else:
            margins = np.zeros((len(x), classes, classes))
            margins[:, *np.triu_indices(classes, 1)] = values
            margins -= margins.mT
        np.testing.assert_array_equal(margins.min(axis=2).argmax(axis=1) + 5, svm.predict(x))
        return margins[rows, targets].sum(axis=1) / (classes - 1)

    expected = finite_differences(lead, X[:8], 3e-3)

    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(svm.lead_gradients(X[:8], targets), expected, atol=2e-3)


@pytest.mark.parametrize("own_atom", [None, np.array([0, 1, -1, 3, 4, 5])], ids=["new", "own"])
@pytest.mark.parametrize("width", [12, 50], ids=["overcomplete", "undercomplete"])
def test_dictionary_gradients_match_finite_differences(blobs, own_atom, width):
    X, y = blobs(rows=46, width=width)
    dictionary = DictionaryClassifier(sparsity=4).fit(X[:40], y[:40])
    queries = X[40:] if own_atom is None else np.where(own_atom[:, None] >= 0, X[:6], X[40:])
    rows, targets = np.arange(6), np.arange(6) % 3

    def lead(x):
        codes, both = dictionary.encode(x, own_atom), dictionary.dense_code(x, own_atom)
        np.add.at(both, (rows[:, None], codes.indices), codes.coefficients)
        sums = both @ np.eye(3)[y[:40]]
        np.testing.assert_allclose(unit_length(sums), codes.class_sums, atol=1e-4)
        return sums[rows, targets] - (sums.sum(axis=1) - sums[rows, targets]) / 2

    np.testing.assert_allclose(
        dictionary.lead_gradients(queries, targets, own_atom),
        finite_differences(lead, queries, 1e-3),
        atol=5e-3,
    )


def test_log_odds_gradients_match_finite_differences():
    logits = np.random.default_rng(0).standard_normal((4, 4))
    rows = np.arange(4)

    def log_odds(x):
        share = softmax(x)[rows, rows].astype(np.float64)
        return np.log(share / (1 - share))

    expected = finite_differences(log_odds, logits, 1e-2)
    np.testing.assert_allclose(log_odds_gradients(logits, rows), expected, atol=1e-3)


def test_a_certain_softmax_still_has_a_gradient():
    gradient = log_odds_gradients(np.array([[900.0, 0, 0]]), np.array([0]))
    np.testing.assert_allclose(gradient, [[1, -0.5, -0.5]])


@pytest.mark.parametrize("head", [KernelSVM(C=1), DictionaryClassifier()])
@pytest.mark.parametrize("target", [-1, 3])
def test_a_class_that_does_not_exist_has_no_gradient(blobs, head, target):
    X, y = blobs(rows=30)
    with pytest.raises(CxrflowError, match="from 0 to 2"):
        head.fit(X, y).lead_gradients(X[:1], [target])


def words_of_one_channel_each(scales):
    codebooks = np.tile(np.eye(3, dtype=np.float32), (len(scales), 1, 1))
    return BagOfWords(scales, words=3).from_arrays({"codebooks": codebooks})


def test_a_place_weighs_what_one_more_count_of_its_word_would_add():
    found = np.random.default_rng(0).integers(3, size=(2, 4, 5))
    gradients = np.array([[1.0, -2, 0.5], [0, 1, 3]])
    counts = np.eye(3)[found].sum(axis=(1, 2))

    def score(x):
        return (gradients * x).sum(axis=1) / np.linalg.norm(x, axis=1)

    per_word = finite_differences(score, counts, 1e-4)
    weights = words_of_one_channel_each([1]).word_weights(np.eye(3)[found], gradients)

    np.testing.assert_allclose(weights, per_word[np.arange(2)[:, None, None], found], atol=1e-6)


def test_wide_windows_put_their_weight_around_the_place_that_fills_them():
    maps = np.zeros((1, 7, 9, 3), np.float32)
    maps[..., 0], maps[0, 2, 6, 1] = 1, 5

    [weights] = words_of_one_channel_each([2, 3]).word_weights(maps, [[0, 1, 0, 0, 1, 0]])

    assert np.unravel_index(weights.argmax(), weights.shape) == (2, 6)
    assert weights.sum() == pytest.approx(0, abs=1e-9)


def test_word_weights_need_a_gradient_for_each_word():
    with pytest.raises(CxrflowError, match=r"\(1, 3\)"):
        words_of_one_channel_each([1]).word_weights(np.ones((1, 2, 2, 3)), np.ones((1, 4)))
