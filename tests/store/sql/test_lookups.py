import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cxrflow
from cxrflow.store.sql.lookups import look_up
from cxrflow.store.sql.query import in_duckdb

pytestmark = pytest.mark.slow

DICTIONARY = {"members.svm.head": {"kind": "dictionary", "sparsity": 3}}


@pytest.fixture(scope="module")
def two_models(trained_store, tmp_path_factory, tiny):
    folder = shutil.copytree(trained_store, tmp_path_factory.mktemp("two") / "store")
    ws = cxrflow.open(folder, progress=False)
    ws.train("phantoms", name="d", set=tiny | DICTIONARY, audit=False, repeats=2, max_per_class=6)
    return ws


def in_order(rows):
    return sorted(rows.to_pylist(), key=str)


@given(data=st.data())
@settings(max_examples=60, derandomize=True, deadline=None)
def test_a_look_up_gives_the_rows_and_types_of_duckdb(two_models, data):
    ids = sorted(two_models.query("select image_id from images")[0].to_pylist())
    features = two_models.query("select min(table_name) from feature_sets")[0][0].as_py()
    name = data.draw(st.sampled_from(["predictions", "member_scores", "codes", features]))
    offered = two_models.query(f"from {name} limit 0").column_names
    columns = data.draw(st.lists(st.sampled_from(offered), unique=True))
    odd = st.sampled_from(["unknown", "", "a' or '1' = '1", "?"])
    wanted = data.draw(st.lists(st.sampled_from(ids) | odd, min_size=1, max_size=8))
    sql = f"SELECT {', '.join(columns) or '*'}\nfrom {name} "
    sql += f"where image_id in ({', '.join('?' * len(wanted))})"
    if "model" in offered:
        sql += data.draw(st.sampled_from(["", " and model = 'd@1';", " AND model in ('d@1','?')"]))

    found, expected = (run(two_models.store, sql, wanted) for run in (look_up, in_duckdb))
    assert found.schema == expected.schema
    assert in_order(found) == in_order(expected)


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("from predictions where image_id = 'a' or label = 'normal'", []),
        ("from predictions where image_id = 'a' and label = 'normal'", []),
        ("from predictions where image_id = 'a''b'", []),
        ("from predictions where image_id = 'a' limit 0", []),
        ("from predictions where model = 'm@1'", []),
        ("from predictions where image_id = ?", [1]),
        ("from predictions where image_id = ?", []),
        ("from predictions where image_id = ?", ["a", "b"]),
        ("select distinct label from predictions where image_id = 'a'", []),
        ("select label, label from predictions where image_id = 'a'", []),
        ("select split from predictions where image_id = 'a'", []),
        ("from labels where image_id = 'a'", []),
    ],
)
def test_any_other_query_is_left_to_duckdb(two_models, sql, parameters):
    assert look_up(two_models.store, sql, parameters) is None


def test_a_workspace_sees_what_another_has_changed(trained):
    image = trained.query("select min(image_id) from images")[0][0].as_py()
    lookup = ("select model from predictions where image_id = ?", [image])
    assert trained.query(*lookup)["model"].to_pylist() == ["m@1"]
    other = cxrflow.open(trained.store.root, progress=False)
    other.export("m", bundle := f"{trained.store.root}.cxrflow")
    other.import_(bundle, name="n")
    other.remove(model="m@1")
    assert trained.query(*lookup)["model"].to_pylist() == ["n@1"]
    assert trained.query("select distinct model from predictions")[0].to_pylist() == ["n@1"]
