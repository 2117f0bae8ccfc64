import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cxrflow
from cxrflow.heads.fusion import softmax
from cxrflow.models.heads.linear import Linear

pytestmark = pytest.mark.slow


def blobs(classes, rows=150):
    rng = np.random.default_rng(0)
    y = np.arange(rows) % classes
    X = (rng.normal(size=(rows, 6)) + np.eye(6)[y]) * [1, 10, 0.1, 1, 5, 1] + 3
    return X.astype(np.float32), y


@pytest.mark.parametrize("classes", [2, 4])
def test_its_probabilities_are_those_of_scikit_learn(classes):
    X, y = blobs(classes)
    fitted = Linear(kind="linear", C=[0.3]).estimator("cpu").fit(X, y, np.arange(len(y)) % 5)
    head = Linear(kind="linear").estimator("cpu").from_arrays(fitted.to_arrays())
    expected = make_pipeline(StandardScaler(), LogisticRegression(C=0.3)).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(softmax(head.class_scores(X)), expected, atol=1e-3)

    scores, step = head.class_scores(X), 0.1 * np.eye(6)[2]
    moved = head.class_scores(X + step) - scores
    lead = (moved - moved.mean(axis=1, keepdims=True))[np.arange(len(y)), y]
    np.testing.assert_allclose(head.lead_gradients(X, y) @ step, lead, atol=1e-3)


def test_a_class_that_lies_in_one_fold_is_held_out_like_the_others():
    X, y = blobs(3)
    folds = np.where(y == 2, 0, np.arange(len(y)) % 5)
    held_out = Linear(kind="linear").estimator("cpu", balanced=True).fit(X, y, folds).held_out_
    assert len(held_out.rows) == len(y)
    assert not (held_out.scores[y == 2].argmax(axis=1) == 2).any()


def test_it_trains_scores_explains_and_travels_like_any_head(trained, phantoms, tiny, tmp_path):
    settings = tiny | {"members.svm.head": {"kind": "linear"}}
    result = trained.train("phantoms", name="probe", set=settings, audit=False)
    assert result.calibrated and result.metrics["roc_auc"] > 0.8
    image = min(phantoms.rglob("*.png"))
    assert trained.explain(image, model="probe", out=tmp_path / "why.png").peak is not None
    other = cxrflow.open(tmp_path / "other", progress=False)
    other.import_(trained.export("probe", tmp_path / "probe.cxr").file)
    assert other.model("probe").predict(image) == trained.model("probe").predict(image)
