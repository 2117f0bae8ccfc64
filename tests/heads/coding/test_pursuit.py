import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from cxrflow.errors import CxrflowError
from cxrflow.heads import omp
from cxrflow.heads.coding import pursuit


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def dense(indices, coefficients, atoms):
    code = np.zeros((len(indices), atoms))
    np.add.at(code, (np.arange(len(indices))[:, None], indices), coefficients)
    return code


def reference(atoms, signals, k):
    return orthogonal_mp(atoms.T.astype(float), signals.T.astype(float), n_nonzero_coefs=k).T


@pytest.mark.parametrize("gram_bytes", [0, 1 << 30])
@pytest.mark.parametrize("offset", [0, 3])
def test_equals_scikit_learn_with_and_without_a_gram_matrix(monkeypatch, gram_bytes, offset):
    monkeypatch.setattr(pursuit, "GRAM_BYTES", gram_bytes)
    atoms, signals = unit(normal(300, 64) + offset), normal(50, 64, seed=1) + offset
    code, expected = dense(*omp(atoms, signals, 20), 300), reference(atoms, signals, 20)
    np.testing.assert_array_equal(code != 0, expected != 0)
    np.testing.assert_allclose(code, expected, atol=1e-5)


def test_many_signals_are_coded_as_a_few_are():
    atoms, signals = unit(normal(40, 16)), normal(2500, 16, seed=1)
    exclude = np.arange(2500) % 41 - 1
    indices, coefficients = omp(atoms, signals, 3, exclude=exclude)
    expected = omp(atoms, signals[::97], 3, exclude=exclude[::97])
    np.testing.assert_array_equal(indices[::97], expected[0])
    np.testing.assert_allclose(coefficients[::97], expected[1], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_planted_code_is_recovered_and_nothing_more(scale):
    atoms, weights = unit(normal(200, 100)), np.array([5.0, -3, 1]) * scale
    indices, coefficients = omp(atoms, [weights @ atoms[[7, 3, 90]], np.zeros(100)], 6)
    np.testing.assert_array_equal(indices, [[7, 3, 90, -1, -1, -1], [-1] * 6])
    np.testing.assert_allclose(coefficients, [[*weights, 0, 0, 0], [0] * 6], rtol=1e-5)


def test_an_excluded_atom_is_as_good_as_absent():
    atoms = unit(normal(60, 30))
    code = dense(*omp(atoms, atoms[:5], 8, exclude=[0, 1, 2, 3, -1]), 60)
    for i in range(4):
        expected = np.insert(reference(np.delete(atoms, i, axis=0), atoms[i], 8), i, 0)
        np.testing.assert_allclose(code[i], expected, atol=1e-5)
    np.testing.assert_allclose(code[4], np.eye(60)[4], atol=1e-6)
    assert omp(atoms[:1], atoms[:1], 2, exclude=[0])[0].tolist() == [[-1, -1]]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    m=st.integers(1, 30),
    rank=st.integers(1, 12),
    k=st.integers(1, 40),
    jitter=st.sampled_from([0, 1e-7, 1e-5, 1e-3]),
    seed=st.integers(0, 1000),
)
def test_dependent_and_repeated_atoms_give_a_least_squares_code(m, rank, k, jitter, seed):
    base = normal(m, rank, seed=seed) @ normal(rank, 24, seed=seed + 1)
    atoms = unit(np.vstack([base, base + jitter * normal(m, 24, seed=seed + 2)]))
    signals = normal(4, 24, seed=seed + 3)
    for signal, indices, coefficients in zip(signals, *omp(atoms, signals, k), strict=True):
        used = (indices >= 0).sum()
        assert (indices[used:] == -1).all() and not coefficients[used:].any()
        assert len(set(indices[:used])) == used
        if not jitter:
            assert used == min(m, rank, k)
        best = np.linalg.lstsq(atoms[indices[:used]].T.astype(float), signal)[0]
        np.testing.assert_allclose(coefficients[:used], best, atol=1e-4 * np.abs(best).max())


def test_the_gram_matrix_waits_until_it_pays_and_is_then_kept():
    coder = pursuit.Pursuit(unit(normal(100, 20)), "cpu")
    grams = []
    for _ in range(3):
        coder.code(normal(6, 20), 5, np.full(6, -1))
        grams.append(coder.gram)
    assert grams[0] is None and grams[1] is not None and grams[2] is grams[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"atoms": 2 * np.eye(3)}, "length 2"),
        ({"signals": np.ones((1, 4))}, "columns"),
        ({"signals": np.ones(3)}, "2D"),
        ({"signals": [[np.nan, 0, 0]]}, "NaN"),
        ({"k": 0}, "k must"),
        ({"k": 1.5}, "k must"),
        ({"exclude": [3]}, "exclude"),
        ({"exclude": [0, 0]}, "exclude"),
        ({"device": "gpu"}, "device"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, cause):
    with pytest.raises(CxrflowError, match=cause):
        omp(**{"atoms": np.eye(3), "signals": np.ones((1, 3)), "k": 2, **change})


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_100_000_atoms_of_2048_code_a_batch_in_under_4_gb():
    script = """
import re
import numpy as np
from cxrflow.heads import omp
atoms = np.random.default_rng(0).random((100_000, 2048), np.float32)
atoms -= 0.5
atoms /= np.sqrt(np.vecdot(atoms, atoms))[:, None]
indices, _ = omp(atoms, atoms[:32], 50, exclude=np.arange(32))
assert (indices >= 0).all()
print(re.search(r"VmHWM:\\s+(\\d+) kB", open("/proc/self/status").read())[1])
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) * 1024 < 4e9
