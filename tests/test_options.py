import pytest

from cxrflow.errors import CxrflowError
from cxrflow.options import SplitConfig


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"test_size": 0.0}, "--test-size"),
        ({"test_size": 20}, "--test-size"),
        ({"test_size": float("nan")}, "--test-size"),
        ({"folds": 1}, "--folds"),
        ({"folds": 2.5}, "--folds"),
        ({"repeats": 0}, "--repeats"),
        ({"repeats": 101}, "--repeats"),
        ({"folds": 5, "repeats": 2}, "--folds and --repeats"),
        ({"split_by": "study"}, "--split-by"),
        ({"seed": -1}, "--seed"),
        ({"seed": 2**31}, "--seed"),
        ({"classes": ("covid",)}, "--classes"),
        ({"classes": "covid"}, "--classes"),
        ({"max_per_class": 0}, "--max-per-class"),
        ({"max_test_per_class": 0}, "--max-test-per-class"),
    ],
)
def test_a_bad_option_is_refused_by_its_flag(options, flag):
    with pytest.raises(CxrflowError, match=flag):
        SplitConfig(**options)


def test_the_key_ignores_what_does_not_decide_sides():
    same = SplitConfig(0.2, repeats=5, classes=("a", "b"), max_per_class=9, max_test_per_class=3)
    assert same.key() == SplitConfig().key() == "by=patient,test=0.2,seed=0"


def test_protocols_that_divide_differently_have_different_keys():
    protocols = [
        SplitConfig(),
        SplitConfig(test_size=0.3),
        SplitConfig(folds=5),
        SplitConfig(folds=4),
        SplitConfig(folds=5, test_size=0.2),
        SplitConfig(split_by="image"),
        SplitConfig(seed=1),
        SplitConfig(resplit=True),
    ]
    assert len({protocol.key() for protocol in protocols}) == len(protocols)
