from concurrent.futures import ThreadPoolExecutor

import lance
import numpy as np
import pyarrow as pa
import pytest

from cxrflow.errors import CxrflowError
from cxrflow.store import neighbours, step_tables
from cxrflow.store.directory import Store
from cxrflow.store.neighbours import ensure_vector_index, nearest
from cxrflow.store.tables.arrays import to_column
from cxrflow.store.tables.table import matching

WIDTH = 30
SPEC = step_tables.vectors("0" * 24, WIDTH)
# Like a network's features, these lie in one orthant and have no clusters.
VECTORS = np.abs(np.random.default_rng(0).standard_normal((8_000, WIDTH), np.float32))


def add(store, start, stop, vectors=VECTORS):
    column = to_column(vectors[start:stop], SPEC.schema.field("vector").type)
    ids = [str(row) for row in range(start, stop)]
    store[SPEC].insert(pa.table([ids, column, ["fp32"] * len(ids)], schema=SPEC.schema))


def exact(vector, rows, k=10):
    rows = np.array(rows)
    cosines = VECTORS[rows] @ vector / np.linalg.norm(VECTORS[rows], axis=1)
    distances = 1 - cosines / np.linalg.norm(vector)
    return [(str(rows[i]), pytest.approx(distances[i], abs=1e-5)) for i in distances.argsort()[:k]]


def indexed_rows(store):
    indices = store.dataset(SPEC.name).describe_indices()
    return sum(index.num_rows_indexed for index in indices if index.field_names == ["vector"])


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(neighbours, "INDEXED_FROM", 4_000)
    store = Store(tmp_path)
    store.create()
    return store


@pytest.fixture
def indexed(store):
    add(store, 0, 4_000)
    ensure_vector_index(store, SPEC.name)
    assert indexed_rows(store) == 4_000
    return store


def test_a_small_table_gets_no_index_and_is_searched_exactly(store):
    add(store, 0, 300)
    ensure_vector_index(store, SPEC.name)

    assert indexed_rows(store) == 0
    found = nearest(store, SPEC.name, VECTORS[0], 10, without="0")
    assert found == exact(VECTORS[0], range(1, 300))


def test_an_index_finds_nearly_all_of_the_true_neighbours(indexed):
    hits = [
        pair in exact(vector, range(4_000))
        for vector in VECTORS[-30:]
        for pair in nearest(indexed, SPEC.name, vector, 10)
    ]
    assert len(hits) == 300 and np.mean(hits) >= 0.95


def test_a_filter_gives_k_rows_however_far_they_lie(indexed):
    farthest = [int(row) for row, _ in exact(VECTORS[0], range(4_000), 4_000)[-12:]]
    found = nearest(indexed, SPEC.name, VECTORS[0], 10, among=[str(row) for row in farthest])

    assert found == exact(VECTORS[0], farthest)
    assert nearest(indexed, SPEC.name, VECTORS[0], 10, among=[]) == []


def test_new_rows_are_found_before_and_after_the_index_catches_up(indexed):
    for start, stop, covered in ((4_000, 4_100, 4_000), (4_100, 7_000, 7_000)):
        add(indexed, start, stop)
        ensure_vector_index(indexed, SPEC.name)

        assert indexed_rows(indexed) == covered
        assert nearest(indexed, SPEC.name, VECTORS[stop - 1], 1)[0][0] == str(stop - 1)


def test_a_deleted_row_is_not_found_through_the_index(indexed):
    indexed[SPEC].delete(matching(image_id="7"))
    assert "7" not in dict(nearest(indexed, SPEC.name, VECTORS[7], 10))


def test_indexing_beside_writers_and_compaction_loses_no_row(store):
    add(store, 0, 4_000)

    def write():
        for start in range(4_000, 4_350, 10):
            add(store, start, start + 10)
            store[SPEC].tidy()

    with ThreadPoolExecutor(3) as pool:
        builds = [pool.submit(ensure_vector_index, store, SPEC.name) for _ in range(2)]
        for job in [pool.submit(write), *builds]:
            job.result()
    ensure_vector_index(store, SPEC.name)

    assert store[SPEC].count() == 4_350 and indexed_rows(store) >= 4_000
    for row in (0, 3_999, 4_000, 4_349):
        found = nearest(store, SPEC.name, VECTORS[row], 10)
        assert found[0][0] == str(row) and len(dict(found)) == 10


def test_a_store_that_cannot_take_an_index_is_searched_exactly(store, tmp_path):
    add(store, 0, 4_000)
    # Permissions do not bind root, but a file where the folder belongs stops anyone.
    (tmp_path / f"{SPEC.name}.lance" / "_indices").touch()
    ensure_vector_index(store, SPEC.name)

    assert not lance.dataset(tmp_path / f"{SPEC.name}.lance").describe_indices()
    assert nearest(store, SPEC.name, VECTORS[-1], 10) == exact(VECTORS[-1], range(4_000))


def test_a_vector_of_zeros_is_near_to_nothing(store):
    add(store, 0, 3, np.eye(3, WIDTH) * [[0], [1], [1]])

    assert [row for row, _ in nearest(store, SPEC.name, VECTORS[0], 2)] in (["1", "2"], ["2", "1"])
    with pytest.raises(CxrflowError, match="all zero"):
        nearest(store, SPEC.name, np.zeros(WIDTH), 3)
