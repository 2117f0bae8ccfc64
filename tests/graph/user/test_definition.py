"""Misuse is refused where a step is defined, and what it returns is stored without loss."""

import numpy as np
import pytest

import cxrflow
from cxrflow.graph.user.outputs import Outputs


def one(pixels):
    return pixels.mean((1, 2))


async def later(pixels): ...


class Uncallable: ...


class Needy:
    def __init__(self, weights): ...

    def __call__(self, pixels): ...


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (224, {}, "function or a class"),
        (one, {"size": 0}, "size is a side"),
        (one, {"size": "224"}, "size is a side"),
        (one, {"name": "Files"}, "built-in view"),
        (one, {"name": "a-b"}, "only letters"),
        (lambda pixels: pixels, {}, "name="),
        (one, {"size": 32, "inputs": "resnet50"}, r"called with \(pixels, resnet50\)"),
        (one, {"inputs": one}, "an input is a step"),
        (one, {"inputs": "one"}, "its own name"),
        (later, {}, "cannot be async"),
        (Uncallable, {}, "needs a __call__"),
        (Needy, {}, "no argument but device"),
    ],
)
def test_misuse_is_refused_at_definition(target, settings, message):
    with pytest.raises(cxrflow.CxrflowError, match=message):
        cxrflow.step(**settings)(target)


def test_a_step_can_be_called_as_it_was_written():
    assert cxrflow.step(one)(np.ones((2, 3, 3))).tolist() == [1, 1]


def test_each_kind_of_column_comes_back_as_it_was_returned():
    result = {
        "count": [1, 2],
        "share": np.float32([0.5, np.nan]),
        "dark": np.array([True, False]),
        "word": ["a", None],
        "vector": np.eye(2),
        "box": np.array([[2**40 + 1, 0], [1, 2]]),
        "mask": np.arange(12).reshape(2, 2, 3) > 4,
    }
    outputs = Outputs.of("s", result, 2)
    rows = outputs.to_arrow("s", result, 2)
    assert rows["share"].to_pylist() == [0.5, None]
    for name, values in outputs.from_arrow(rows).items():
        np.testing.assert_array_equal(values, result[name])


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ([1, 2], [1, 2, 3], "for a batch of 2"),
        ([1, 2], 1.5, "is one float"),
        ([1, 2], [1.5, 2], "truncated"),
        (["a", "b"], [1, 2], "but before string"),
        ({"a": [1, 2]}, {"b": [1, 2]}, "but before a"),
        ({"a": [1, 2]}, {"error": [1, 2]}, "none image_id, error"),
        (np.ones((2, 3)), np.ones((2, 4)), r"but before \(3,\)"),
        (np.ones((2, 3)), np.full((2, 3), np.nan), "NaN"),
        (np.ones((2, 1)), [[1], [1, 2]], "one shape"),
        (np.ones((2, 1, 2), np.uint8), np.full((2, 1, 2), 300), "but before uint8"),
    ],
)
def test_a_result_that_does_not_fit_the_columns_is_refused(first, then, message):
    with pytest.raises((cxrflow.CxrflowError, ValueError), match=message):
        Outputs.of("s", first, 2).to_arrow("s", then, 2)
