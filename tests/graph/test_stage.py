import pickle

import numpy as np
import psutil
import pytest

import cxrflow
from cxrflow.data.phantoms import write_phantoms
from cxrflow.nets.runtime import inference

pytestmark = pytest.mark.slow


def decoders():
    children = psutil.Process().children()
    return {c.pid for c in children if c.status() != "zombie" and "isolated" in str(c.cmdline())}


def test_a_workspace_keeps_its_network_and_decoders_until_it_is_dropped(
    trained, tmp_path, monkeypatch
):
    loads, load = [], inference.load_network
    monkeypatch.setattr(inference, "load_network", lambda path: loads.append(path) or load(path))
    ws, others, started = cxrflow.open(trained.store.root, progress=False), decoders(), []
    for seed in (1, 2):
        write_phantoms(tmp_path / f"{seed}", patients=1, seed=seed)
        assert ws.score(tmp_path / f"{seed}", model="m", engine="inline").computed
        started.append(decoders() - others)
    assert len(loads) == 1
    assert started[0] and started[0] == started[1]
    assert pickle.loads(pickle.dumps(ws)).status()["models"]

    ws.score(tmp_path / "2", model="m", precision="fp32", engine="inline")
    ids = ws.query("select image_id from files where path like ?", [f"{tmp_path}/2/%"])[0]
    fresh = cxrflow.open(trained.store.root).model("m", precision="fp32").predict
    expected = fresh(sorted((tmp_path / "2").rglob("*.png")))
    rows = ws.query("select confidence from predictions where image_id in ?", [ids.to_pylist()])
    np.testing.assert_allclose(np.sort(rows[0]), np.sort(expected["confidence"]), atol=1e-5)
    del ws
    assert not started[0] & decoders()
