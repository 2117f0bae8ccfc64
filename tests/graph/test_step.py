"""A step may give any Arrow type, and may fail for one image."""

import numpy as np
import pyarrow as pa
import pytest

from cxrflow.data.datasets import read_dataset
from cxrflow.graph import builtin
from cxrflow.graph.compute import compute
from cxrflow.graph.step import Step
from cxrflow.store.step_tables import step_table

SPREAD = pa.struct({"low": pa.int64(), "high": pa.int64()})


def exposure(failing):
    def load(worker):
        return lambda ids, inputs: {
            "mean": inputs[0].mean((1, 2)),
            "range": [{"low": p.min(), "high": p.max()} for p in inputs[0]],
            "error": ["too dark" if image in failing else None for image in ids],
        }

    table = step_table(f"exposure_{'0' * 24}", mean=pa.float64(), range=SPREAD)
    return Step(table, None, (builtin.pixels(),), load)


def verdict(source):
    def load(worker):
        return lambda ids, inputs: {"bright": np.array(inputs[0]["mean"]) > 100}

    return Step(step_table(f"verdict_{'0' * 24}", bright=pa.bool_()), None, (source,), load)


@pytest.fixture
def run(ws, phantoms):
    ws.ingest(phantoms / "normal")
    files = read_dataset(ws.store, "normal").paths()

    def run(*steps):
        with ws._job("compute", {}, {}) as job:
            return compute(job, files, steps, "Computing")

    return run, files["image_id"].to_pylist()


def test_an_error_costs_one_row_of_its_step_and_of_those_after_it(ws, run):
    run, ids = run
    first = exposure(failing := {ids[3]})
    work = run(first, verdict(first))
    assert (work.computed, work.refused) == (len(ids) - 1, {ids[3]: "too dark"})
    sql = f"from {first.name} join {verdict(first).name} using (image_id)"
    rows = ws.query(sql).to_pylist()
    assert {row["image_id"] for row in rows} == set(ids) - {ids[3]}
    assert all(r["range"]["low"] < r["mean"] < r["range"]["high"] for r in rows)
    assert all(r["bright"] == (r["mean"] > 100) for r in rows)

    failing.clear()
    assert run(first, verdict(first)).computed == 1
    assert len(ws.query(sql)) == len(ids)


def test_upkeep_covers_a_table_of_any_step(ws, run):
    run, ids = run
    run(step := exposure(set()))
    ws.forget(ids[0], yes=True)
    assert ws.verify().ok
    assert ids[0] not in ws.query(f"from {step.name}")["image_id"].to_pylist()
    assert step.name in ws.remove(unused=True).removed
