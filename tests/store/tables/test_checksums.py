from datetime import datetime

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrflow.store.tables.checksums import checksums

SCHEMA = pa.schema(
    {
        "text": pa.string(),
        "number": pa.int64(),
        "flag": pa.bool_(),
        "time": pa.timestamp("us"),
        "pixels": pa.binary(3),
        "vector": pa.list_(pa.float32(), 2),
        "scores": pa.list_(pa.float32()),
        "members": pa.list_(pa.struct({"name": pa.string(), "fold": pa.int64()})),
    }
)
FLOATS = st.sampled_from([0.0, 1.0, -1.0, 0.5])
VALUES = {
    "text": st.text("ab", max_size=2),
    "number": st.integers(-2, 2),
    "flag": st.booleans(),
    "time": st.sampled_from([datetime(1970, 1, 1), datetime(2020, 1, 1)]),
    "pixels": st.sampled_from([b"abc", b"\0\0\0"]),
    "vector": st.lists(FLOATS, min_size=2, max_size=2),
    "scores": st.lists(FLOATS, max_size=2),
    "members": st.lists(
        st.fixed_dictionaries({"name": st.text("a", max_size=1), "fold": st.integers(0, 1)}),
        max_size=2,
    ),
}
ROW = st.fixed_dictionaries({name: st.none() | values for name, values in VALUES.items()})


def of(rows):
    return checksums(pa.Table.from_pylist(rows, SCHEMA)).tolist()


@settings(derandomize=True, deadline=None)
@given(st.lists(ROW, min_size=2, max_size=6))
def test_a_checksum_depends_on_its_row_alone_and_not_on_null_columns(rows):
    table = pa.Table.from_pylist(rows, SCHEMA)
    chunked = pa.concat_tables([table.slice(0, 1), table.slice(1)])
    wider = chunked.add_column(0, "new", pa.nulls(len(rows), pa.string()))
    assert checksums(wider).tolist() == [of([row])[0] for row in rows]


@settings(derandomize=True, deadline=None)
@given(ROW, ROW)
def test_a_change_to_any_one_value_changes_the_checksum(row, other):
    for name in row:
        before, after = of([row, row | {name: other[name]}])
        assert (before == after) == (row[name] == other[name])


def test_the_checksum_of_a_stored_row_never_changes():
    values = [
        "é",
        -3,
        True,
        datetime(2020, 1, 1),
        b"abc",
        [1, 2],
        [0.5],
        [{"name": "a", "fold": 0}],
    ]
    assert of([dict(zip(SCHEMA.names, values, strict=True))]) == [9607198528240905992]
