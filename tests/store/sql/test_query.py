import csv
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cxrflow import CxrflowError

pytestmark = pytest.mark.slow

PROMISED = {
    "files": "path image_id status error",
    "images": "image_id width height format",
    "labels": "dataset image_id label patient_id",
    "patients": "dataset image_id patient_id",
    "splits": "model repeat fold image_id part",
    "predictions": "model image_id label confidence probabilities part unfamiliar",
    "member_scores": "model member image_id scores",
    "codes": "model member image_id atom_ids coefficients class_sums",
    "feature_sets": "name table_name rows",
    "models": "model recipe dataset created",
    "runs": "command status started ended",
}


def test_views_have_their_columns_in_a_full_store_and_an_empty_one(trained, tmp_path):
    empty = type(trained)(tmp_path / "empty")
    empty.store.create()
    for view, columns in PROMISED.items():
        assert set(columns.split()) <= set(trained.query(f"from {view}").column_names)
        assert set(columns.split()) <= set(empty.query(f"from {view}").column_names)
    for view in trained.query("show tables")["name"].to_pylist():
        assert len(empty.query(f"from {view}")) == 0


def test_a_feature_table_joins_with_views_and_takes_parameters(trained):
    table = trained.query("select table_name from feature_sets")[0][0].as_py()
    sql = f"select len(vector) from {table} join labels using (image_id) where label = ?"
    assert len(trained.query(sql, ["normal"])) > 0
    assert len(trained.query(sql, ["normal' or '1' = '1"])) == 0


@pytest.mark.parametrize(
    "sql",
    [
        "delete from files",
        "drop view files",
        "create table t as select 1",
        "copy (select 1) to '{root}/out.csv'",
        "attach '{root}/other.db'",
        "select 1; select 2",
        "set enable_external_access = true",
        "install httpfs",
        "from read_text('{root}/cxrflow-store.json')",
        "",
    ],
)
def test_no_statement_changes_the_store_or_reaches_a_file(trained, sql):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path(trained.store.root).rglob("*")}

    before = files()
    with pytest.raises(CxrflowError):
        trained.query(sql.format(root=trained.store.root))
    assert files() == before


def test_a_spreadsheet_runs_no_formula_from_a_csv(trained, tmp_path):
    sql = """select '=1+1' as "@name", ' +x' as b, -1.5 as number, 'a-b' as c, ['-x'] as list"""
    trained.query(sql, out=tmp_path / "out.csv")
    trained.query(sql, out=tmp_path / "out.parquet")
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["'@name", "b", "number", "c", "list"],
        ["'=1+1", "' +x", "-1.5", "a-b", '["-x"]'],
    ]
    assert pq.read_table(tmp_path / "out.parquet")["@name"].to_pylist() == ["=1+1"]
