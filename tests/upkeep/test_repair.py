"""`verify` finds damage, no job uses it, and `verify --repair` makes the store whole again."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import cxrflow
from cxrflow import CxrflowError
from cxrflow.store import schemas

pytestmark = pytest.mark.slow

ROWS = "from predictions order by image_id"


def files(ws, pattern):
    return sorted(Path(ws.store.root).glob(pattern), key=lambda file: -file.stat().st_size)


def overwrite(file, at, data):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(data)


def kinds(problems):
    return {problem.kind for problem in problems}


def assert_repaired(ws, phantoms, before, kind):
    assert kind in kinds(ws.verify().problems)
    verdict = ws.verify(repair=True)
    assert verdict.ok and kind in kinds(verdict.repaired)
    ws.score(phantoms, model="m")
    assert ws.query(ROWS) == before
    assert ws.verify().ok


@pytest.fixture(scope="module")
def purged_store(trained_store, tmp_path_factory):
    """With no old version, so that every file is in use."""
    store = shutil.copytree(trained_store, tmp_path_factory.mktemp("purged") / "store")
    cxrflow.open(store).compact(purge=True)
    return store


@pytest.fixture
def purged(purged_store, tmp_path):
    return cxrflow.open(shutil.copytree(purged_store, tmp_path / "purged"), progress=False)


def test_zeroed_features_are_never_learned_from(purged, phantoms, tiny):
    before, name = purged.query(ROWS), purged.model("m").manifest.vectors("svm").name
    overwrite(files(purged, f"{name}.lance/data/*")[0], 100_000, bytes(64 << 10))
    with pytest.raises(CxrflowError, match="verify --repair"):
        purged.train("phantoms", name="other", set=tiny, seed=1, audit=False)
    assert_repaired(purged, phantoms, before, "altered rows")


def test_a_flipped_bit_in_a_prediction_is_found_and_costs_one_row(purged, phantoms):
    before, [file] = purged.query(ROWS), files(purged, "predictions_*/data/*")
    value = np.float32(before["confidence"][3].as_py()).tobytes()
    overwrite(file, file.read_bytes().index(value), bytes([value[0] ^ 1]))
    with pytest.raises(CxrflowError, match="verify --repair"):
        purged.score(phantoms, model="m")
    purged.compact()  # Rewriting a row must not make it pass.
    purged.verify(repair=True)
    assert purged.score(phantoms, model="m").computed == 1
    assert purged.query(ROWS) == before


def test_a_missing_predictions_file_breaks_nothing_for_good(purged, phantoms, cli):
    before = purged.query(ROWS)
    files(purged, "predictions_*/data/*")[0].unlink()
    failed = cli("score", phantoms, "--model", "m", "--store", purged.store.root, expect=1)
    assert "verify --repair" in failed.stderr
    assert_repaired(purged, phantoms, before, "unreadable table")
    purged.compact(purge=True)
    assert purged.forget(patient="2", yes=True).erased


@pytest.mark.parametrize("table", ["predictions_*", "splits.lance"])
def test_a_missing_index_is_built_again(purged, phantoms, table):
    before = purged.query(ROWS)
    shutil.rmtree(files(purged, f"{table}/_indices")[0])
    assert_repaired(purged, phantoms, before, "damaged index")


@pytest.mark.parametrize("table", ["images", "files", "runs"])
def test_tables_that_jobs_fill_are_repaired_too(purged, phantoms, table):
    before = purged.query(ROWS)
    files(purged, f"{table}.lance/data/*")[0].write_bytes(b"")
    assert_repaired(purged, phantoms, before, "unreadable table")


@pytest.mark.parametrize("fault", ["missing", "altered"])
def test_lost_pretrained_weights_are_fetched_again(trained, phantoms, tmp_path, fault):
    trained.export("m", tmp_path / "m.cxr")
    other = cxrflow.open(tmp_path / "other", progress=False)
    other.import_(tmp_path / "m.cxr")
    for ws in (trained, other):
        weights = ws.store.artifacts.path(ws.model("m").manifest.fitted["svm"].weights)
        weights.unlink() if fault == "missing" else overwrite(weights, 10**6, b"1234")
        verdict = ws.verify(repair=True)
        assert verdict.ok and kinds(verdict.repaired) == {f"{fault} artifact"}


def test_what_cannot_be_rebuilt_is_named_and_left_as_it_is(purged, cli):
    purged.store.artifacts.path(purged.model("m").manifest.fitted["svm"].head).unlink()
    [sides] = files(purged, "sides.lance/data/*")
    backup = sides.read_bytes()
    sides.unlink()
    result = cli.json("verify", "--repair", "--store", purged.store.root, expect=1)
    details = {problem["kind"]: problem["detail"] for problem in result["problems"]}
    assert not result["ok"] and details.keys() == {"missing artifact", "unreadable table"}
    assert "m@1" in details["missing artifact"] and "backup" in details["unreadable table"]
    sides.write_bytes(backup)
    assert purged.store[schemas.SIDES].read().num_rows > 0


@pytest.mark.parametrize("seed", range(4))
def test_no_flipped_byte_changes_a_row_unnoticed(purged, seed):
    chance = random.Random(seed)
    [name] = [name for name in purged.store.table_names() if name.startswith("predictions")]
    before, [file] = purged.store.stored_table(name).read(), files(purged, f"{name}.lance/data/*")
    whole = file.read_bytes()
    for other in set(purged.store.table_names()) - {name, "images"}:
        purged.store.drop_table(other)
    shutil.rmtree(purged.store.artifacts.folder)
    for at in chance.sample(range(len(whole)), 10):
        file.write_bytes(whole)
        overwrite(file, at, bytes([whole[at] ^ 1 << chance.randrange(8)]))
        assert not purged.verify().ok or purged.store.stored_table(name).read() == before
