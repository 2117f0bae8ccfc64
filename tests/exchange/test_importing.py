import lancedb
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import cxrflow

VECTORS = np.float32([[1, 0], [1, 1], [0, 1], [-1, 0]])


@pytest.mark.slow
def test_imported_features_grow_search_and_join(four, tmp_path):
    files = four.query("from files order by path").to_pydict()
    table = pa.table({"image_id": files["image_id"][:2], "embedding": VECTORS[:2].tolist()})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert four.import_features("theirs", tmp_path / "a.parquet").imported == 2
    np.savez(tmp_path / "b.npz", path=["1.png", "four/2.png", files["path"][3]], x=VECTORS[1:])
    added = four.import_features("theirs", tmp_path / "b.npz")
    assert (added.imported, added.cached, added.length) == (2, 1, 2)

    np.testing.assert_array_equal(four.features("theirs", files["image_id"]), VECTORS)
    joined = four.query("select vector from theirs join files using (image_id) order by path")
    assert joined["vector"].to_pylist() == VECTORS.tolist()
    assert four.similar(files["path"][0], features="theirs", k=1)[0].path == files["path"][1]
    assert isinstance(stored := four.table("theirs"), lancedb.table.Table)
    assert stored.search([0, 2]).limit(1).to_list()[0]["image_id"] == files["image_id"][2]

    with pytest.raises(cxrflow.CxrflowError, match=r"Row 0 .* differs from the vector"):
        four.import_features("theirs", {"path": ["1.png"], "vector": VECTORS[:1]})
    assert not four.remove(unused=True).removed
    assert four.verify().ok
    assert added.table_name in four.remove(features="theirs").removed


@pytest.mark.parametrize(
    ("path", "vector", "message"),
    [
        ("2.png", [1, 2, 3], "has a vector of length 3, not 2"),
        ("2.png", None, "has a vector of length 0"),
        ("2.png", [1, np.nan], "holds NaN"),
        ("2.png", [1, 1e300], "holds NaN, null or infinity"),
        ("9.png", [1, 2], "is an unknown image"),
        ("0.png", [5, 5], "is of the same image as row 0"),
    ],
)
def test_one_bad_row_is_named_and_nothing_is_imported(four, path, vector, message):
    given = {"path": ["0.png", "1.png", path], "vector": [[1.0, 0], [0, 1], vector]}
    with pytest.raises(cxrflow.CxrflowError, match=rf"Row 2 \({path}\).* {message}"):
        four.import_features("theirs", given)
    assert not [name for name in four.store.table_names() if name.startswith(("imp", "steps"))]
