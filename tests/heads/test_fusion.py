import numpy as np
import pytest
import torch

from cxrflow.errors import CxrflowError
from cxrflow.heads.fusion import fuse, softmax


def test_softmax_is_that_of_torch():
    logits = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    np.testing.assert_allclose(softmax(logits), torch.from_numpy(logits).softmax(dim=1), atol=1e-6)


def test_softmax_takes_huge_scores():
    assert softmax([[1e30, 0], [-1e4, -1e4]]).tolist() == [[1, 0], [0.5, 0.5]]


def test_fusion_is_the_weighted_sum():
    assert fuse([[[1, 0]], [[2, 4]]], [2, 0.5]).tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("members", "weights"),
    [([], []), ([[[1, 0]]], [1, 1]), ([[[1, 0]], [[1, 0]] * 2], [1, 1]), ([[[np.nan, 0]]], [1])],
)
def test_members_that_do_not_match_are_refused(members, weights):
    with pytest.raises(CxrflowError):
        fuse(members, weights)
