import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline

from cxrflow.errors import CxrflowError
from cxrflow.heads import BagOfWords, KernelSVM
from cxrflow.heads.coding.codebook import fit_words, nearest_words


def maps(count=20, channels=16, dtype=np.float32):
    values = np.random.default_rng(0).standard_normal((count, 6, 5, channels))
    return np.maximum(values, 0).astype(dtype)


def counted(image, scale, words):
    counts = np.zeros(len(words))
    for top in range(image.shape[0] - scale + 1):
        for left in range(image.shape[1] - scale + 1):
            descriptor = image[top : top + scale, left : left + scale].max((0, 1)).astype(float)
            descriptor /= np.linalg.norm(descriptor) or 1
            counts[((words - descriptor) ** 2).sum(axis=1).argmin()] += 1
    return counts / np.linalg.norm(counts)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_histograms_equal_a_brute_force_count(dtype):
    X = maps(70, dtype=dtype)
    X[3] = 0
    bag = BagOfWords(scales=(3, 1, 2), words=9).fit(X)
    expected = [
        np.concatenate([counted(x, s, w) for s, w in zip((3, 1, 2), bag.codebooks_, strict=True)])
        for x in X
    ]
    histograms = bag.transform(X)
    assert histograms.dtype == np.float32
    np.testing.assert_allclose(histograms, expected, atol=1e-6)


def test_close_calls_do_not_depend_on_the_batch():
    rng = np.random.default_rng(0)
    descriptors = (rng.standard_normal((200, 256)) / 16).astype(np.float32)
    words = (descriptors[0] + 1e-8 * rng.standard_normal((20, 256))).astype(np.float32)
    alone = [nearest_words(descriptor[None], words)[0] for descriptor in descriptors]
    np.testing.assert_array_equal(nearest_words(descriptors, words), alone)


def test_lazy_maps_are_read_once_and_give_the_same_words(lazy):
    X, bag = maps(300), BagOfWords(words=5, sample=1600)
    rows = lazy(X)
    np.testing.assert_array_equal(bag.fit(rows).codebooks_, clone(bag).fit(X).codebooks_)
    read = np.concatenate(rows.reads)
    assert len(read) == len(set(read)) < 150 and read.max() > 250


def test_a_scale_has_the_same_words_beside_any_others():
    X = maps(300)
    together = BagOfWords(words=5, sample=800).fit(X).codebooks_
    alone = BagOfWords(scales=(2,), words=5, sample=800).fit(X).codebooks_
    np.testing.assert_array_equal(alone[0], together[1])


@pytest.mark.parametrize("channels", [8, 128])
def test_words_fit_as_well_as_those_of_scikit_learn(channels):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((6000, 8)) @ rng.standard_normal((8, channels))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    words = fit_words(points, 30, 20, 0, gpu=False)
    inertia = ((points - words[nearest_words(points, words)]) ** 2).sum()
    assert inertia < 1.02 * KMeans(30, random_state=0).fit(points).inertia_


@pytest.mark.parametrize("channels", [3, 128])
@pytest.mark.parametrize("words", [2, 24])
def test_fitting_is_silent_and_leaves_the_threads_of_torch(capfd, channels, words):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for X in (maps(2, channels), np.zeros((2, 6, 5, channels))):
            assert np.isfinite(BagOfWords(words=words).fit(X).codebooks_).all()
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert capfd.readouterr() == ("", "")


def test_stored_arrays_restore_the_same_histograms():
    X, bag = maps(), BagOfWords(words=7)
    restored = clone(bag).from_arrays(bag.fit(X).to_arrays())
    np.testing.assert_array_equal(restored.transform(X), bag.transform(X))
    assert restored.transform(X[:0]).shape == (0, 21)


def test_feeds_an_svm_in_a_pipeline():
    X, y = maps(60), np.arange(60) % 2
    X[y == 1, 2:4, 2:4, :3] += 4
    pipeline = make_pipeline(BagOfWords(words=8), KernelSVM()).fit(X[:40], y[:40])
    assert pipeline.score(X[40:], y[40:]) > 0.9


def test_bad_input_is_refused_with_its_cause():
    X = maps(2)
    fitted = BagOfWords(words=3).fit(X)
    for cause, call in [
        ("25 words", lambda: BagOfWords(words=25).fit(X)),
        ("larger sample", lambda: BagOfWords(words=5, sample=4).fit(X)),
        ("Scale 6", lambda: BagOfWords(scales=(1, 6)).fit(X)),
        ("scales", lambda: BagOfWords(scales=()).fit(X)),
        ("shape", lambda: fitted.transform(X[0])),
        ("channels", lambda: fitted.transform(X[..., 1:])),
        ("NaN", lambda: fitted.transform(X * np.nan)),
    ]:
        with pytest.raises(CxrflowError, match=cause):
            call()


def test_faiss_gets_the_blas_kernels_that_numpy_found():
    script = """
import os, numpy as np, threadpoolctl
from cxrflow.heads import BagOfWords
def kernels():
    return {library.get("architecture") for library in threadpoolctl.threadpool_info()} - {None}
before = kernels()
BagOfWords(scales=[1], words=2).fit(np.random.default_rng(0).random((2, 3, 3, 4)))
assert "OPENBLAS_CORETYPE" not in os.environ
assert kernels() == before or not before & {"Haswell", "SkylakeX"}
"""
    unforced = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    subprocess.run([sys.executable, "-c", script], env=unforced, check=True)
