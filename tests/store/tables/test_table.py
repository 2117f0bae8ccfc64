import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lance
import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrflow.errors import CxrflowError
from cxrflow.store import schemas, step_tables
from cxrflow.store.directory import Store
from cxrflow.store.tables.arrays import ArrayColumn, StoredRows, to_array, to_column
from cxrflow.store.tables.table import matching

VECTORS = step_tables.vectors("0" * 24, 2)


def rows(keys, value=0.0):
    return [{"image_id": str(key), "vector": [key, value]} for key in keys]


def at_once(count, action):
    """Each thread has a store handle of its own, so only the files on disk are shared."""
    start = threading.Barrier(count)

    def act(number):
        start.wait()
        return action(number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(act, range(count)))


def test_a_table_never_written_reads_as_empty_and_is_not_created(tmp_path):
    table = Store(tmp_path)[VECTORS]
    assert table.count() == len(table.read()) == 0
    assert table.find(["a"], ["image_id"])["image_id"].to_pylist() == [None]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("attempt", range(5))
def test_racing_creators_lose_no_rows(tmp_path, attempt):
    at_once(4, lambda n: Store(tmp_path)[VECTORS].insert(rows(range(10 * n, 10 * n + 10))))
    assert Store(tmp_path)[VECTORS].count() == 40


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("method", ["insert", "upsert"])
def test_writers_of_the_same_keys_leave_one_row_each(tmp_path, indexed, method):
    table = Store(tmp_path)[VECTORS]
    first = -2_000 if indexed else -1  # So many that some merges use the index, and some do not.
    table.insert(rows(range(first, 0)))
    if indexed:
        table.tidy()

    def write(number):
        own = Store(tmp_path)[VECTORS]
        for start in range(0, 500, 100):
            getattr(own, method)(rows(range(start, start + 150), number))
            own.tidy(now=number == 0 and indexed)

    at_once(3, write)
    assert sorted(map(int, table.read()["image_id"].to_pylist())) == list(range(first, 550))


def test_a_commit_does_not_read_back_the_rows_of_earlier_commits(tmp_path):
    spec = step_tables.vectors("0" * 24, 4_096)
    table, rng = Store(tmp_path)[spec], np.random.default_rng(0)

    def commit(start):
        vectors = to_column(rng.random((200, 4_096), np.float32), spec.schema.field("vector").type)
        ids = [str(key) for key in range(start, start + 200)]
        table.insert(pa.table({"image_id": ids, "vector": vectors, "precision": ["fp32"] * 200}))
        return vectors.nbytes

    commit(0)
    table.tidy()
    commit(200)
    before = psutil.Process().io_counters().read_chars
    written = commit(400)
    assert psutil.Process().io_counters().read_chars - before < written / 4


def test_writers_of_the_same_composite_keys_leave_one_row_each(tmp_path):
    sides = [{"dataset": "d", "protocol": "p", "repeat": r, "image_id": "a"} for r in range(50)]
    at_once(4, lambda n: Store(tmp_path)[schemas.SIDES].insert([s | {"side": n} for s in sides]))
    assert Store(tmp_path)[schemas.SIDES].count() == 50


def test_all_claimants_agree_on_one_winner(tmp_path):
    def claim(number):
        return Store(tmp_path)[schemas.TRAININGS].claim({"training": "k", "weights": str(number)})

    assert len({row["weights"] for row in at_once(4, claim)}) == 1


def test_insert_keeps_the_first_row_and_upsert_the_last(tmp_path):
    table = Store(tmp_path)[VECTORS]
    table.insert(rows([1], 1) + rows([1], 2))
    table.insert(rows([1], 3))
    assert table.read()["vector"].to_pylist() == [[1, 1]]
    table.upsert(rows([1], 4))
    assert table.read()["vector"].to_pylist() == [[1, 4]]


@pytest.mark.parametrize("count", [3, 2_500])
def test_find_answers_in_the_order_asked(tmp_path, count):
    table = Store(tmp_path)[VECTORS]
    table.insert(rows(range(3_000)))
    table.tidy()
    keys = np.random.default_rng(0).permutation(3_000)[:count].tolist()
    found = table.find([*map(str, keys), "absent", str(keys[0])], ["vector"])["vector"].to_pylist()
    assert [row and row[0] for row in found] == [*keys, None, keys[0]]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.text("'\"`\\%_ ;=aé\n", min_size=1))
def test_text_in_a_filter_stays_text(tmp_path_factory, text):
    table = Store(tmp_path_factory.mktemp("store"))[schemas.FILES]
    table.insert([{"path": text}, {"path": "other"}])
    assert table.read(matching(path=text))["path"].to_pylist() == [text]
    table.delete_among("path", [text])
    assert table.read()["path"].to_pylist() == ["other"]


def test_many_small_commits_are_merged_and_indexed_unasked(tmp_path):
    store = Store(tmp_path)
    for key in range(70):
        store[VECTORS].insert(rows([key]))
        store[VECTORS].tidy()
    dataset = store.dataset(VECTORS.name)
    assert len(dataset.get_fragments()) < 33
    assert "ScalarIndexQuery" in dataset.scanner(filter=matching(image_id="3")).explain_plan()
    assert dataset.count_rows() == 70


def test_a_reader_keeps_the_version_that_was_newest_when_it_began(tmp_path, monkeypatch):
    store = Store(tmp_path)
    for key in range(3):
        store[VECTORS].insert(rows([key]))
    reader = store.dataset(VECTORS.name)
    monkeypatch.setattr("cxrflow.store.tables.table._OLD_VERSION", timedelta(seconds=2))
    time.sleep(2.1)
    store[VECTORS].tidy(now=True)
    assert len(reader.to_table()) == 3
    assert store.dataset(VECTORS.name).versions()[0]["version"] >= reader.version


def test_purge_leaves_no_trace_of_a_deleted_key(tmp_path):
    table = Store(tmp_path)[schemas.FILES]
    table.insert([{"path": "secret-path"}, {"path": "kept"}])
    table.tidy()
    table.delete(matching(path="secret-path"))
    never_committed = pa.Table.from_pylist([{"path": "secret-orphan"}], schemas.FILES.schema)
    lance.fragment.write_fragments(never_committed, tmp_path / "files.lance")
    table.purge()
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"secret" in f.read_bytes()]
    assert table.read()["path"].to_pylist() == ["kept"]


def test_arrays_survive_a_sliced_column():
    maps = np.arange(24, dtype=np.float16).reshape(4, 2, 3)
    column = pa.chunked_array([to_column(maps, pa.binary(12))]).slice(1, 2)
    assert np.array_equal(to_array(column, (2, 3), "float16"), maps[1:3])


def test_reading_an_absent_row_is_an_error_not_zeros(tmp_path):
    table = Store(tmp_path)[VECTORS]
    table.insert(rows([1]))
    with pytest.raises(CxrflowError, match="No row is stored for image 2"):
        StoredRows(table, ArrayColumn("vector", (2,)), ["1", "2"]).load()


def test_a_table_of_an_older_format_gains_its_columns_beside_other_writers(tmp_path):
    narrow = schemas.FILES.schema.empty_table().select(["path", "size"]).schema
    old = pa.Table.from_pylist([{"path": "old", "size": 1}], narrow)
    lance.write_dataset(old, tmp_path / "files.lance")
    table = Store(tmp_path)[schemas.FILES]
    assert table.read(columns=["stamp"])["stamp"].to_pylist() == [None]
    at_once(4, lambda n: Store(tmp_path)[schemas.FILES].insert([{"path": str(n), "stamp": n}]))
    assert table.read().sort_by("path")["stamp"].to_pylist() == [0, 1, 2, 3, None]


def newest_manifests(folder):
    return sorted(folder.glob("*.lance/_versions/*.manifest"))


@pytest.mark.parametrize("kept", [0, 0.5])
def test_torn_versions_give_way_to_the_last_whole_one(tmp_path, kept):
    for key in range(4):
        before = set(tmp_path.glob("*/data/*"))
        Store(tmp_path)[VECTORS].insert(rows([key]))
        if key == 2:  # Its manifest reached the disk, and its data did not.
            [file] = set(tmp_path.glob("*/data/*")) - before
    file.write_bytes(b"")
    newest = newest_manifests(tmp_path)[0]
    newest.write_bytes(newest.read_bytes()[: int(kept * newest.stat().st_size)])
    at_once(3, lambda n: Store(tmp_path)[VECTORS].insert(rows([10 + n])))
    stored = Store(tmp_path)[VECTORS].read()["image_id"].to_pylist()
    assert sorted(stored) == ["0", "1", "10", "11", "12"]


def test_a_table_that_lost_every_version_does_not_read_as_empty(tmp_path):
    table = Store(tmp_path)[VECTORS]
    table.insert(rows([1]))
    table.purge()
    [only] = newest_manifests(tmp_path)
    only.write_bytes(b"")
    with pytest.raises(CxrflowError, match="verify --repair"):
        Store(tmp_path)[VECTORS].count()
