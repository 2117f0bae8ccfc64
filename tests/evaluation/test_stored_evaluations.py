import tarfile
from pathlib import Path

import pytest

import cxrflow

RELEASED = Path(__file__).parents[1] / "store" / "released" / "format-1.tar.xz"


@pytest.mark.slow
def test_an_evaluation_by_an_older_method_stays_readable_and_is_not_served(tmp_path):
    with tarfile.open(RELEASED) as tar:
        tar.extractall(tmp_path, filter="data")
    ws, sql = cxrflow.open(tmp_path / "store", progress=False), "from evaluations order by created"
    before = ws.query(sql).to_pylist()
    result = ws.evaluate("m@1", audit=False)
    assert ws.evaluate("m@1", audit=False) == result
    *old, new = ws.query(sql).to_pylist()
    assert old == before and all(Path(row["report"]).is_file() for row in old)
    assert new["report"] == result.report
