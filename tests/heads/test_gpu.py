import numpy as np
import pytest
import torch

from cxrflow.heads import DictionaryClassifier, omp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("count", [2, 100, 5000])
def test_a_gpu_gives_the_codes_of_a_cpu(count):
    rng = np.random.default_rng(0)
    atoms, signals = rng.standard_normal((300, 64)), rng.standard_normal((count, 64))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    signals[0] = 0
    exclude = np.arange(count) % 300
    cpu, gpu = (omp(atoms, signals, 20, exclude=exclude, device=name) for name in ("cpu", "cuda"))
    # Rounding may settle a near tie the other way, about once in a thousand signals.
    same = (gpu[0] == cpu[0]).all(axis=1)
    assert (~same).sum() <= count // 500
    np.testing.assert_allclose(gpu[1][same], cpu[1][same], atol=1e-4)


def test_a_dictionary_with_repeated_atoms_decides_on_a_gpu_as_on_a_cpu():
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(90) % 3, 2)
    rows = np.tile(rng.standard_normal((90, 32)) + np.eye(3, 32)[labels[:90]] * 3, (2, 1))
    queries = rng.standard_normal((200, 32))
    cpu, gpu = (
        DictionaryClassifier(sparsity=10, device=name).fit(rows, labels).class_scores(queries)
        for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu, cpu, atol=1e-3)
