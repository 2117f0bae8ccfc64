"""The contract that every classifying head keeps."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load, save
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cxrflow import heads
from cxrflow.errors import CxrflowError

HEADS = {
    "svm": heads.KernelSVM(C=(1, 10)),
    "svm-streaming": heads.KernelSVM(streaming_above=1, landmarks=40),
    "streaming": heads.StreamingKernelClassifier(ridge=(0.1, 1), landmarks=40),
    "dictionary": heads.DictionaryClassifier(sparsity=4),
}


@pytest.fixture(params=HEADS)
def head(request):
    return clone(HEADS[request.param])


def test_passes_the_checks_of_scikit_learn(head):
    by_angle = {"check_classifiers_train": "Class sums see only a row's direction, here in 2-D."}
    expected = by_angle if isinstance(head, heads.DictionaryClassifier) else None
    check_estimator(head, expected_failed_checks=expected, on_skip=None)


def test_is_searched_in_a_pipeline_with_text_labels(head, blobs):
    X, y = blobs(apart=2)
    names = np.array(["normal", "covid", "viral"])[y]
    pipeline = make_pipeline(StandardScaler(), head)
    search = GridSearchCV(pipeline, {"standardscaler__with_std": [True, False]}, cv=2)
    assert (search.fit(X[:90], names[:90]).predict(X[90:]) == names[90:]).mean() > 0.9


@pytest.mark.parametrize("classes", [2, 4])
def test_predicts_the_largest_class_score(head, blobs, classes):
    X, y = blobs(classes=classes)
    scores = head.fit(X, y).class_scores(X)
    assert scores.shape == (len(X), classes) and scores.dtype == np.float32
    np.testing.assert_array_equal(head.predict(X), scores.argmax(axis=1))
    assert head.class_scores(X[:0]).shape == (0, classes)


@pytest.mark.filterwarnings("error")
def test_stored_arrays_restore_the_same_scores(head, blobs):
    X, y = blobs()
    arrays = head.fit(np.asfortranarray(X), y).to_arrays()
    assert all(array.flags.c_contiguous for array in arrays.values())
    stored = load(save(arrays))
    for array in stored.values():
        array.flags.writeable = False
    restored = clone(head).from_arrays(stored)
    np.testing.assert_array_equal(restored.class_scores(X + 1), head.class_scores(X + 1))


def test_lazy_rows_fit_as_an_array_does(head, blobs, lazy):
    X, y = blobs()
    X = X.astype(np.float16)
    expected = clone(head).fit(X, y).class_scores(X)
    np.testing.assert_array_equal(head.fit(lazy(X), y).class_scores(X), expected)


def test_threads_share_a_fitted_head(head, blobs):
    X, y = blobs(rows=400)
    head.fit(X[:200], y[:200])
    with ThreadPoolExecutor(4) as pool:
        scores = np.concatenate(list(pool.map(head.class_scores, np.split(X[200:], 20))))
    np.testing.assert_allclose(scores, head.class_scores(X[200:]), atol=1e-4)


def test_held_out_scores_do_not_see_the_copies_in_their_fold(head):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(60), 3)
    X, y = rng.standard_normal((60, 80))[group], rng.integers(2, size=60)[group]
    held = head.fit(X, y, folds=10 * (group % 4)).held_out_
    np.testing.assert_array_equal(held.rows, np.arange(180))
    assert (held.scores.argmax(axis=1) == y).mean() < 0.7


@pytest.mark.parametrize(
    ("y", "folds"),
    [([0, 0, 1, 1, 2], [0, 1, 0, 1, 2]), ([0, 0, 1, 1, 1], [0, 0, 1, 1, 1]), ([0, 1], [0, 1])],
)
def test_a_training_side_may_lack_a_class(head, blobs, y, folds):
    held = head.fit(blobs(rows=len(y))[0], y, folds=folds).held_out_
    assert held.scores.shape == (len(y), max(y) + 1) and np.isfinite(held.scores).all()


def test_one_fold_gives_no_held_out_scores(head, blobs):
    X, y = blobs(apart=2)
    head.fit(X, y, folds=y % 2).fit(X, y, folds=np.full(len(y), 7))
    assert head.held_out_ is None and head.score(X, y) > 0.9


@pytest.mark.parametrize("value", [0, 3])
def test_identical_rows_give_finite_scores(head, value):
    X = np.full((12, 5), value)
    assert np.isfinite(head.fit(X, np.arange(12) % 3).class_scores(X)).all()


def test_bad_input_is_refused_with_its_cause(head, blobs, lazy):
    X, y = blobs()
    spoilt = np.where(X > 2, np.nan, X)
    for cause, call in [
        ("one class", lambda: head.fit(X, 0 * y)),
        ("NaN", lambda: head.fit(lazy(spoilt), y)),
        ("119 labels", lambda: head.fit(lazy(X), y[1:])),
        ("folds", lambda: head.fit(X, y, folds=[0, 1])),
        ("NaN", lambda: head.fit(X, y).predict(spoilt)),
        ("features", lambda: head.fit(X, y).predict(X[:, 1:])),
        ("class numbers", lambda: head.fit(X, y.astype(str)).to_arrays()),
    ]:
        with pytest.raises(CxrflowError, match=cause):
            call()


def test_heavy_libraries_load_only_when_needed():
    script = """
import sys
import cxrflow.heads
assert "numpy" not in sys.modules
import cxrflow.heads.calibration, cxrflow.heads.fusion
assert not {"scipy", "sklearn"} & set(sys.modules)
from cxrflow.heads import BagOfWords, KernelSVM
assert not {"torch", "faiss"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
