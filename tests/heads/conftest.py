import numpy as np
import pytest
from threadpoolctl import threadpool_limits


class LazyRows:
    """Offers only what `Rows` promises, and records what is read."""

    def __init__(self, array):
        self._array, self.shape, self.reads = array, array.shape, []

    def __getitem__(self, rows):
        assert rows.dtype.kind == "i" and (np.diff(rows) > 0).all()
        self.reads.append(rows)
        return self._array[rows]


@pytest.fixture
def lazy():
    return LazyRows


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On arrays this small, a pool of BLAS threads mostly spins."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def blobs():
    def make(rows=120, classes=3, width=12, apart=1.0, seed=0):
        rng = np.random.default_rng(seed)
        labels = rng.permutation(rows) % classes
        centres = apart * rng.standard_normal((classes, width))
        return (centres[labels] + rng.standard_normal((rows, width))).astype(np.float32), labels

    return make
