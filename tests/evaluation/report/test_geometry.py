import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import scale

from cxrflow.evaluation.report.geometry import (
    precision_recall_curve,
    principal_plane,
    roc_curve,
)


def area(points):
    return np.trapezoid(points[:, 1], points[:, 0])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), max_size=40), st.integers(0, 5))
def test_curves_enclose_scikit_learns_areas_even_with_ties(rows, score):
    positive, scores = map(np.array, zip(*rows, (True, score), (False, 2), strict=True))
    assert area(roc_curve(positive, scores)) == pytest.approx(roc_auc_score(positive, scores))
    assert area(precision_recall_curve(positive, scores)) == pytest.approx(
        average_precision_score(positive, scores)
    )


@pytest.mark.parametrize(
    ("curve", "score"),
    [(roc_curve, roc_auc_score), (precision_recall_curve, average_precision_score)],
)
def test_a_long_curve_is_thinned_and_keeps_its_area(curve, score):
    rng = np.random.default_rng(0)
    positive = rng.random(100_000) < 0.1
    scores = rng.normal(size=len(positive)) + positive
    points = curve(positive, scores)
    assert len(points) < 1000
    assert area(points) == pytest.approx(score(positive, scores), abs=0.002)


def test_the_map_is_the_pca_of_standardised_features():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 80)) * rng.uniform(0.1, 50, 80) + 7
    features[:, 0] = 3
    pca = PCA(2, svd_solver="full")
    expected = pca.fit_transform(scale(features))
    points, kept = principal_plane(features)
    np.testing.assert_allclose(abs(points), abs(expected), atol=1e-3)
    assert kept == pytest.approx(pca.explained_variance_ratio_.sum(), rel=1e-4)
