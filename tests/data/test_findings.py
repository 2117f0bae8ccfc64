import pytest
from PIL import Image

from cxrflow import CxrflowError
from cxrflow.data.phantoms import draw_phantom
from cxrflow.data.spelling import is_no_finding


@pytest.fixture
def ingest(ws, tmp_path):
    def run(table, source="x", first=0):
        (tmp_path / source).mkdir(exist_ok=True)
        for seed, name in enumerate("abcd", first):
            Image.fromarray(draw_phantom(seed)).resize((48, 48)).save(
                tmp_path / source / f"{name}.png"
            )
        (tmp_path / f"{source}.csv").write_text(table)
        labels = tmp_path / f"{source}.csv"
        return ws.ingest(tmp_path / source, labels=labels, dataset="d", pixels=False)

    return run


def stated(ws):
    sql = "select path[-5], finding, value from findings join files using (image_id)"
    return sorted(tuple(row.values()) for row in ws.query(sql).to_pylist())


def test_a_column_for_each_finding_states_each_apart(ws, ingest):
    result = ingest("file,Edema,Mass\na,1.0,-1\nb,0,False\nc,,yes")
    assert stated(ws) == [
        ("a", "Edema", "positive"),
        ("a", "Mass", "uncertain"),
        ("b", "Edema", "negative"),
        ("b", "Mass", "negative"),
        ("c", "Mass", "positive"),
    ]
    assert (result.unlabelled, len(ws.query("from labels"))) == (1, 3)


def test_listed_findings_deny_the_others(ws, ingest):
    ingest("file,label\na,Edema|Mass\nb,Mass\nc,")
    assert stated(ws) == [
        ("a", "Edema", "positive"),
        ("a", "Mass", "positive"),
        ("b", "Edema", "negative"),
        ("b", "Mass", "positive"),
    ]


def test_a_changed_value_is_reported_and_stored(ws, ingest):
    ingest("file,Edema,Mass\na,1,0\nb,0,0")
    assert ingest("file,Edema,Mass\na,1,0\nb,0,0").changes == []
    changes = ingest("file,Edema,Mass\na,1,-1\nb,0,0").changes
    assert [(c.field, c.before, c.after) for c in changes] == [
        ("negative", "Mass", None),
        ("uncertain", None, "Mass"),
    ]
    assert ("a", "Mass", "uncertain") in stated(ws)


def test_a_second_source_takes_the_spelling_of_the_first(ws, ingest):
    ingest("file,edema,mass\na,0,-1")
    ingest("file,EDEMA,Mass\nb,-1,0", "y", 10)
    assert {finding for _, finding, _ in stated(ws)} == {"edema", "mass"}


def test_the_names_for_no_finding():
    assert all(map(is_no_finding, ["No Finding", "no_findings", "NORMAL", "Healthy"]))
    assert not any(map(is_no_finding, ["Abnormal", "No Lung Opacity / Not Normal", "Nodule"]))


def test_the_summary_counts_each_value(ingest):
    counts = ingest("file,Edema,Mass\na,1,-1\nb,1,\nc,0,0").findings
    assert [tuple(vars(count).values()) for count in counts.values()] == [
        (2, 1, 0, 0),
        (0, 1, 1, 1),
    ]
    counts = ingest("file,label\na,Edema|Mass\nb,Mass\nc,Mass").findings
    assert [tuple(vars(count).values()) for count in counts.values()] == [
        (1, 2, 0, 0),
        (3, 0, 0, 0),
    ]
    assert ingest("file,label\na,Edema\nb,Mass").findings == {}


def test_boxes_can_be_queried_and_tables_and_layout_are_remembered(ws, ingest, tmp_path):
    ingest("patientId,x,y,width,height,Target\na,,,,,0\nb,1,2,3,4,1")
    (tmp_path / "split.csv").write_text("file,split\na,train\nb,test")
    tables = [tmp_path / "x.csv", tmp_path / "split.csv"]
    ws.ingest(tmp_path / "x", dataset="d", labels=tables, layout="rsna-pneumonia")
    again = ws.ingest(tmp_path / "x", dataset="d")
    assert (again.layout, again.label_tables) == ("rsna-pneumonia", list(map(str, tables)))
    assert again.changes == []
    [box] = ws.query("select * exclude (dataset, image_id, path) from boxes").to_pylist()
    assert list(box.values()) == ["Pneumonia", 1, 2, 3, 4, 1024, 1024, None]


def test_labels_that_do_not_fit_stop_the_ingest_before_a_file_is_hashed(ws, ingest):
    with pytest.raises(CxrflowError, match="names none of the images"):
        ingest("file,label\nz,A")
    assert len(ws.query("from files")) == 0
