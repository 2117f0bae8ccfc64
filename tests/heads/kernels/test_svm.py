import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from cxrflow.errors import CxrflowError
from cxrflow.heads import KernelSVM
from cxrflow.heads.kernels import svm
from cxrflow.heads.kernels.pairwise import pair_scores


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize(("gamma", "C"), [(1e-5, 100), (None, 3), (0.1, 1)])
def test_decides_as_scikit_learn_does(blobs, classes, gamma, C):
    X, y = blobs(rows=1710, classes=classes, width=40, apart=0.2)
    X = 100 + X * np.linspace(0.1, 9, 40, dtype=np.float32)
    scaled = StandardScaler().fit(X[:210]).transform(X.astype(np.float64))
    reference = SVC(C=C, gamma=gamma or 0.25 / 40, break_ties=True).fit(scaled[:210], y[:210])
    head = KernelSVM(C=C, gamma=gamma).fit(X[:210], y[:210])
    np.testing.assert_array_equal(head.predict(X[210:]), reference.predict(scaled[210:]))


def test_margins_survive_a_large_offset_without_standardising(blobs):
    X, y = blobs(classes=2)
    X += 1000
    expected = SVC(C=100, gamma=1e-5).fit(X, y).decision_function(X)
    scores = KernelSVM(C=100, gamma=1e-5, standardize=False).fit(X, y).class_scores(X)
    np.testing.assert_allclose(scores, np.column_stack([-expected, expected]), atol=1e-4)


def test_search_and_held_out_labels_equal_a_grid_search(blobs):
    X, y = blobs(rows=200, apart=0.5)
    folds, grid = np.arange(200) % 4, [0.01, 0.3, 3, 1000]
    split = PredefinedSplit(folds)
    search = GridSearchCV(SVC(gamma=0.02, break_ties=True), {"C": grid}, cv=split).fit(X, y)
    head = KernelSVM(C=grid, gamma=0.02, standardize=False).fit(X, y, folds)
    assert search.best_params_["C"] == head.C_
    expected = cross_val_predict(search.best_estimator_, X, y, cv=split)
    np.testing.assert_array_equal(head.held_out_.scores.argmax(axis=1), expected)


def test_a_large_search_uses_a_sample(blobs, monkeypatch):
    monkeypatch.setattr(svm, "SEARCH_ROWS", 50)
    X, y = blobs(apart=2)
    held = KernelSVM().fit(X, y).held_out_
    assert len(held.rows) == 50 and (held.scores.argmax(axis=1) == y[held.rows]).mean() > 0.9


def test_a_class_missing_from_a_fold_scores_last_there(blobs):
    X, y = blobs()
    held = KernelSVM().fit(X, y, folds=np.where(y == 1, 2, np.arange(len(y)) % 2)).held_out_
    assert (held.scores[y == 1].argmin(axis=1) == 1).all()


def test_a_cycle_of_votes_goes_to_the_largest_summed_margin():
    # 0 beats 1, 1 beats 2 and 2 beats 0. Class 0 has the best sum, but class 2 loses by least.
    scores = pair_scores(np.array([[5.0, -1.0, 0.5]]), 3)
    np.testing.assert_allclose(scores, [[-0.499, -5, -0.5]], atol=1e-6)


@pytest.mark.parametrize("setting", [{"C": ()}, {"C": (1, 0)}, {"gamma": "scale"}, {"gamma": -1}])
def test_a_bad_setting_is_named(blobs, setting):
    with pytest.raises(CxrflowError, match=next(iter(setting))):
        KernelSVM(**setting).fit(*blobs())


def test_balanced_decides_as_scikit_learn_does_with_class_weights(blobs):
    X, y = blobs(rows=900, classes=6, apart=0.3)
    y = y.clip(max=2)
    reference = SVC(C=1, gamma=0.02, class_weight="balanced", break_ties=True).fit(X[:300], y[:300])
    head = KernelSVM(C=1, gamma=0.02, standardize=False, balanced=True).fit(X[:300], y[:300])
    np.testing.assert_array_equal(head.predict(X[300:]), reference.predict(X[300:]))
