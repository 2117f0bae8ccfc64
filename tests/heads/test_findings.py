"""What every head does with a column of 1, 0 or unknown for each finding."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load, save
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import KernelCenterer, StandardScaler

from cxrflow.errors import CxrflowError
from cxrflow.heads import DictionaryClassifier, KernelSVM, StreamingKernelClassifier, logistic
from cxrflow.heads.findings import UNKNOWN, best_ranking, mean_auc
from cxrflow.heads.kernels import streaming
from cxrflow.models.heads.linear import Linear

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:A head did not converge")

HEADS = {
    "svm": lambda **settings: KernelSVM(**settings),
    "streaming": lambda **settings: KernelSVM(streaming_above=1, landmarks=60, **settings),
    "dictionary": lambda **settings: DictionaryClassifier(sparsity=4, **settings),
    "linear": lambda **settings: Linear(kind="linear").estimator("cpu", **settings),
}
FOLDS = np.arange(240) % 4


@pytest.fixture(params=HEADS)
def make(request):
    return HEADS[request.param]


def planted(rows=240, findings=3, width=12, unknown=0.2, seed=0):
    """Finding i raises column i. Each is rarer than the last, and has a mask of its own."""
    rng = np.random.default_rng(seed)
    y = (rng.random((rows, findings)) < np.geomspace(0.4, 0.15, findings)).astype(np.int8)
    X = rng.standard_normal((rows, width)) + 2.5 * y @ np.eye(findings, width)
    y[rng.random(y.shape) < unknown] = UNKNOWN
    return X.astype(np.float32), y


def fisher(truth):
    return np.where(truth, 1 / truth.mean(), -1 / (1 - truth.mean()))


def kernel_ridge(X, truth, queries, gamma, penalty):
    """scikit-learn's, with the intercept that a centred kernel gives."""
    X, queries = X.astype(np.float64), queries.astype(np.float64)
    centre = KernelCenterer().fit(kernel := rbf_kernel(X, gamma=gamma))
    fit = KernelRidge(penalty, kernel="precomputed").fit(centre.transform(kernel), fisher(truth))
    return fit.predict(centre.transform(rbf_kernel(queries, X, gamma=gamma)))


@pytest.mark.parametrize("findings", [1, 2, 5])
def test_each_finding_is_ranked_and_called(make, findings):
    (X, y), (new, truth) = planted(findings=findings), planted(400, findings, unknown=0, seed=1)
    head = make(balanced=True).fit(X, y, FOLDS)
    scores = head.class_scores(new)
    assert scores.shape == truth.shape and scores.dtype == np.float32
    assert head.class_scores(new[:0]).shape == (0, findings)
    assert head.held_out_.scores.shape == (len(head.held_out_.rows), findings)
    for at in range(findings):
        assert roc_auc_score(truth[:, at], scores[:, at]) > 0.8
        assert roc_auc_score(truth[:, at], scores[:, at] > 0) > 0.7


def test_without_balance_a_score_adds_the_log_odds_of_the_prevalence(make):
    X, y = planted()
    plain, balanced = (make(balanced=b).fit(X, y, FOLDS) for b in (False, True))
    odds = np.log((y == 1).sum(axis=0) / (y == 0).sum(axis=0))
    np.testing.assert_allclose(plain.class_scores(X), balanced.class_scores(X) + odds, atol=1e-5)
    np.testing.assert_allclose(plain.held_out_.scores, balanced.held_out_.scores + odds, atol=1e-5)


@pytest.mark.parametrize("gamma", [0.05, 1e-5])
@pytest.mark.parametrize("streaming_above", [1, 1000])
def test_the_svm_equals_kernel_ridge_on_each_findings_known_rows(gamma, streaming_above):
    X, y = planted()
    head = KernelSVM(gamma=gamma, standardize=False, streaming_above=streaming_above, balanced=True)
    held, new = head.fit(X, y, FOLDS).held_out_, planted(seed=1)[0]
    for at, column in enumerate(y.T):
        known = column != UNKNOWN
        expected = kernel_ridge(X[known], column[known], new, gamma, 1 / head.C_)
        np.testing.assert_allclose(head.class_scores(new)[:, at], expected, atol=0.01)
        kept, left = known & (FOLDS != 2), FOLDS[held.rows] == 2
        expected = kernel_ridge(X[kept], column[kept], X[held.rows[left]], gamma, 1 / head.C_)
        np.testing.assert_allclose(held.scores[left, at], expected, atol=0.1 * expected.std())


@pytest.mark.parametrize("C", [1e-3, 0.3, 100])
def test_the_linear_head_equals_logistic_regression_on_each_findings_known_rows(C, monkeypatch):
    monkeypatch.setattr(logistic, "_AXES", 5)
    monkeypatch.setattr(logistic, "_LABELS_AT_ONCE", 500)
    X, y = planted()
    X, y[:, 0] = X * np.geomspace(0.1, 10, 12, dtype=np.float32) + 3, y[:, 0].clip(0)
    head = Linear(kind="linear", C=[C]).estimator("cpu").fit(X, y, FOLDS)
    scaled = StandardScaler().fit_transform(X.astype(np.float64))
    for at, column in enumerate(y.T):
        peer, known = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-9), column != UNKNOWN
        expected = peer.fit(scaled[known], column[known]).decision_function(scaled)
        np.testing.assert_allclose(head.class_scores(X)[:, at], expected, atol=0.01, rtol=0.01)


def test_a_dictionary_sums_the_votes_of_known_atoms_by_both_codes():
    X, y = planted(60)
    y[:, 0] = y[:, 0].clip(0)
    head, new = DictionaryClassifier(sparsity=4, balanced=True).fit(X, y), planted(5, seed=1)[0]
    unit = new / np.linalg.norm(new, axis=1, keepdims=True)
    codes, sparse = (
        Ridge(0.01, fit_intercept=False).fit(head.atoms_.T, unit.T).coef_,
        head.encode(unit),
    )
    np.add.at(codes, (np.arange(5)[:, None], sparse.indices), sparse.coefficients)
    for at, column in enumerate(y.T):
        expected = codes[:, column != UNKNOWN] @ fisher(column[column != UNKNOWN]) / 2
        np.testing.assert_allclose(head.class_scores(new)[:, at], expected, atol=1e-3)


def test_a_row_with_no_known_label_changes_nothing_whatever_it_holds(make):
    X, y = planted()
    y[::7] = UNKNOWN
    other = np.where((y == UNKNOWN).all(axis=1, keepdims=True), 50 - 9 * X, X)
    first, second = make().fit(X, y, FOLDS), make().fit(other, y, FOLDS)
    np.testing.assert_array_equal(first.class_scores(X), second.class_scores(X))
    np.testing.assert_array_equal(first.held_out_.scores, second.held_out_.scores)


def test_held_out_scores_do_not_see_the_copies_in_their_fold(make):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(80), 3)
    X, y = rng.standard_normal((80, 90))[group], rng.integers(-1, 2, (80, 12))[group]
    held = make().fit(X, y, group % 4).held_out_
    truth = y[held.rows]
    assert roc_auc_score(truth[truth != UNKNOWN], held.scores[truth != UNKNOWN]) < 0.6


def test_findings_with_nothing_to_learn_leave_the_others_as_they_are(make):
    X, y = planted()
    y[:, 0] = y[:, 0].clip(0)
    odd = np.tile(np.int8([0, 1, UNKNOWN]), (len(y), 1))
    plain, head = (make(balanced=True).fit(X, t, FOLDS) for t in (y, np.hstack([y, odd])))
    scores = head.class_scores(X)
    np.testing.assert_allclose(scores[:, :3], plain.class_scores(X), atol=0.01)
    assert np.isfinite(scores).all() and np.isfinite(head.held_out_.scores).all()
    assert ((scores[:, 3:] > 0) == [False, True, False]).all()


def test_a_fold_with_every_positive_of_a_finding_is_scored_at_its_prevalence(make):
    X, y = planted()
    y[:, 2] = np.arange(len(y)) == 5
    held = make(balanced=True).fit(X, y, FOLDS).held_out_
    assert np.isfinite(held.scores).all() and held.scores[:, 2].any()
    assert (held.scores[FOLDS[held.rows] == FOLDS[5], 2] == 0).all()


def test_identical_rows_give_finite_scores(make):
    X, y = np.full((240, 5), 3.0), planted()[1]
    assert np.isfinite(make().fit(X, y, FOLDS).class_scores(X)).all()


def test_a_rare_finding_does_not_outvote_a_common_one():
    rng = np.random.default_rng(0)
    y = np.column_stack([np.arange(400) % 2, np.arange(400) == 0]).astype(np.int8)
    scores = rng.standard_normal((400, 2)) + np.array([[[1.0, -9]], [[0.6, 9]]]) * y
    assert best_ranking(scores, y)[0] == 0
    assert best_ranking(scores[:, :, 1:], y[:, 1:])[0] == 1


def test_the_searched_auc_is_scikit_learns_on_the_known_labels():
    X, y = planted(findings=1)
    scores, known = X[:, :1].round(), y != UNKNOWN
    assert mean_auc(scores, y) == pytest.approx(roc_auc_score(y[known], scores[known]))


@pytest.mark.parametrize(
    ("separations", "best", "left"), [([1, 2, 1, 3], 1, 1), ([0.1, -0.1, 2, 3], 3, 0)]
)
def test_a_search_stops_when_it_overfits_but_not_while_it_is_at_chance(separations, best, left):
    y = (np.arange(2000) % 2)[:, None]
    noise = np.random.default_rng(0).standard_normal(y.shape)
    path = (noise + separation * y for separation in separations)
    assert best_ranking(path, y)[0] == best and len(list(path)) == left


def test_a_gradient_matches_finite_differences_of_its_findings_score(make):
    X, y = planted()
    head, rows = make(balanced=True).fit(X, y, FOLDS), planted(9, seed=1)[0].astype(np.float64)
    wanted, step = np.arange(9) % 3, 1e-4 * np.random.default_rng(0).standard_normal(12)

    def lead(at):
        length = np.linalg.norm(at, axis=1) if isinstance(head, DictionaryClassifier) else 1
        return head.class_scores(at)[np.arange(9), wanted] * length

    expected = (lead(rows + step) - lead(rows - step)) / 2
    np.testing.assert_allclose(head.lead_gradients(rows, wanted) @ step, expected, atol=3e-6)


def test_stored_arrays_of_a_fit_on_lazy_rows_restore_it(make, lazy):
    X, y = planted()
    head = make(balanced=True).fit(X, y, FOLDS)
    arrays = make(balanced=True).fit(lazy(X), np.asfortranarray(y), FOLDS).to_arrays()
    restored, wanted = make().from_arrays(load(save(arrays))), np.arange(len(X)) % 3
    np.testing.assert_array_equal(restored.class_scores(X), head.class_scores(X))
    np.testing.assert_array_equal(
        restored.lead_gradients(X, wanted), head.lead_gradients(X, wanted)
    )


@pytest.mark.parametrize("head", [KernelSVM(), StreamingKernelClassifier(), DictionaryClassifier()])
def test_predictions_and_accuracy_follow_scikit_learn(head):
    X, y = planted(findings=2)
    head = clone(head).fit(X, pd.DataFrame(y.astype(float)))
    called = head.predict(X)
    np.testing.assert_array_equal(called, head.decision_function(X) > 0)
    assert head.score(X, y) == ((called == y) | (y == UNKNOWN)).all(axis=1).mean()
    assert head.fit(X, y[:, 0]).predict(X).shape == (len(X),)


def test_bad_findings_are_refused_with_their_cause(make):
    X, y = planted()
    for cause, bad in [
        ("holds 2", 2 * y.clip(0)),
        ("nan", np.where(y < 0, np.nan, y)),
        ("both", 0 * y),
    ]:
        with pytest.raises(CxrflowError, match=cause):
            make().fit(X, bad, FOLDS)


def test_the_streaming_search_holds_out_as_few_folds_as_fill_its_sample(monkeypatch):
    monkeypatch.setattr(streaming, "HELD_OUT_ROWS", 70)
    X, y = planted(unknown=0)
    held = StreamingKernelClassifier(landmarks=60).fit(X, y, FOLDS).held_out_
    assert np.bincount(FOLDS[held.rows]).tolist() == [60, 10]
    assert roc_auc_score(y[held.rows], held.scores) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("name", "copies"), [("streaming", 0.2), ("linear", 1.3)])
def test_memory_grows_by_at_most_one_copy_of_the_rows(name, copies, lazy):
    def peak(rows):
        X, y = planted(rows, width=200)
        tracemalloc.start()
        HEADS[name]().fit(lazy(X), y, np.zeros(rows, int))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20_000) - peak(10_000) < copies * 10_000 * 200 * 4
