import json
from collections import namedtuple
from pathlib import Path

import pytest

from cxrflow.data.images import ImageSet
from cxrflow.data.labels.labelling import Labeller, LabelOptions
from cxrflow.data.sources.walk import find_files
from cxrflow.errors import CxrflowError

Entry = namedtuple("Entry", "path findings patient_id part columns")
Found = namedtuple("Found", "entries rows_without_file files_without_row")


def apply(labeller, root, paths, headers=()):
    found = labeller.label(root, ImageSet.of([{"path": path} for path in paths]))
    rows = found.identified([*headers, *[None] * (len(paths) - len(headers))]).rows.to_pylist()
    entries = [
        Entry(
            r["path"],
            tuple(r["findings"]),
            r["patient_id"],
            r["part"],
            json.loads(r["columns"] or "{}"),
        )
        for r in rows
    ]
    return Found(entries, found.rows_without_file.to_pylist(), found.files_without_row.to_pylist())


@pytest.fixture
def labeller(tmp_path):
    def build(**options):
        for name in {"table", "train_list", "test_list"} & options.keys():
            (tmp_path / name).write_text(options[name], encoding="utf-8")
            options[name] = tmp_path / name
        tables = [options.pop("table")] if "table" in options else []
        return Labeller(LabelOptions(tables, **options))

    return build


@pytest.fixture
def label(labeller):
    def run(files, headers=(), **options):
        return apply(labeller(**options), "/x", [f"/x/{file}" for file in files], headers)

    return run


def field(labelling, name):
    return [getattr(entry, name) for entry in labelling.entries]


def test_without_a_table_folders_give_classes_and_parts(label):
    found = label(["train/A/1.png", "2.png"])
    assert found.entries == [
        Entry("/x/train/A/1.png", ("A",), None, "train", {}),
        Entry("/x/2.png", (), None, None, {}),
    ]
    assert found.files_without_row == found.rows_without_file == []


def test_a_table_replaces_class_folders_and_both_kinds_of_gap_are_listed(label):
    table = "File Name,Diagnosis,Patient ID,set,Age,Note\n1,B|A,007,Val,50,\n9,A,8,test,1,x\n,A"
    found = label(["C/1.png", "D/2.png"], table=table)
    assert found.entries == [
        Entry("/x/C/1.png", ("A", "B"), "007", "validation", {"Age": "50", "Note": None}),
        Entry("/x/D/2.png", (), None, None, {}),
    ]
    assert found.rows_without_file == ["9", "(no name on line 4)"]
    assert found.files_without_row == ["/x/D/2.png"]


def test_flags_name_unusual_columns(label):
    found = label(
        ["1.png"],
        table="Export\nBild;Befund;Fall;Teil;label\n1;A;p;test;B",
        path_column="bild",
        label_column="Befund",
        patient_column="Fall",
        split_column="Teil",
    )
    assert found.entries == [Entry("/x/1.png", ("A",), "p", "test", {"label": "B"})]


@pytest.mark.parametrize(
    ("cells", "findings"),
    [
        (["no finding", "No Finding", "No\u00a0 Finding", "no finding."], ("No Finding",)),
        (["b| A", "A|B|a", "A|b|"], ("A", "B")),
        (["e\u0301", "\u00e9\u200b", "\u00c9"], ("\u00c9",)),
        (["1.0", "1"], ("1",)),
        (["", "NA", "n/a", "NaN", "-"], ()),
        (["None"], ("None",)),
    ],
)
def test_spellings_of_one_label_agree(label, cells, findings):
    table = "file,label\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))
    found = label([f"{row}.png" for row in range(len(cells))], table=table)
    assert set(field(found, "findings")) == {findings}


def test_repeated_rows_merge_and_one_column_can_be_path_and_patient(label):
    table = "patientId,x,Target\nab,10,1\nab,20,1\nab,,"
    found = label(["ab.dcm"], table=table, path_column="patientId")
    assert found.entries == [Entry("/x/ab.dcm", ("1",), "ab", None, {"x": "10"})]


def test_unnamed_and_repeated_headers_keep_their_values(label):
    found = label(["1.png"], table=",file,label,n,n,\n0,1,A,a,b,")
    assert field(found, "columns") == [{"column 1": "0", "n": "a", "n (5)": "b"}]


@pytest.mark.parametrize(
    "options",
    [
        {"table": "file,patient,age\n1,p,50"},
        {"table": "file,patient,outcome\n1,p,died", "label_column": ""},
    ],
)
def test_a_table_of_patients_leaves_classes_to_the_folders(label, options):
    (entry,) = label(["A/1.png"], **options).entries
    assert (entry.findings, entry.patient_id) == (("A",), "p")


WIDE = "Path,Sex,Edema,Pneumonia\n1,F,1.0,\n2,M,-1.0,0.0"


def test_one_column_of_a_wide_table_can_be_the_label(label):
    found = label(["1.png", "2.png"], table=WIDE, label_column="Edema")
    assert field(found, "findings") == [("1",), ("-1",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "file,patient,outcome\n1,p,died"}, "'outcome'.*--label-column"),
        ({"table": "file\n1"}, "--label-column"),
        ({"table": "file,label,finding\n1,A,B"}, "'label', 'finding'.*--label-column"),
        ({"table": "file,path,label\n1,1,A"}, "'file', 'path'.*--path-column"),
        ({"table": "file,label,label\n1,A,B"}, "Rename"),
        ({"table": "a1,A\na2,B"}, "--path-column, or add a header"),
        ({"table": "file,label\n,A"}, "'file' is empty"),
        ({"table": "file,label\n1,A", "patient_column": "who"}, "no column 'who'.*'file', 'label'"),
        ({"table": "file,label,split\n1,A,test\n2,A,tran"}, "line 3: 'tran'.*--split-column"),
        ({"table": "file,label,mrn\n1,A,1.23457E+11"}, "line 2: .*rounded"),
        ({"table": "file,label\n1,#REF!"}, "line 2: .*formula"),
        ({"label_column": "label"}, "--label-column needs a table.*--labels"),
        ({"test_list": "\n"}, "--test-list needs"),
        ({"patient_pattern": "("}, "--patient-pattern"),
    ],
)
def test_faulty_options_are_refused_before_any_file_is_seen(labeller, options, message):
    with pytest.raises(CxrflowError, match=message):
        labeller(**options)


def test_a_missing_table_is_an_error(tmp_path):
    with pytest.raises(CxrflowError, match="No such file"):
        Labeller(LabelOptions([tmp_path / "none.csv"]))


@pytest.mark.parametrize(
    ("row", "value"),
    [("1,normal,p,test", "normal"), ("1.png,A,q,test", "q"), ("A/1,A,p,train", "train")],
)
def test_rows_that_contradict_each_other_are_an_error(label, row, value):
    with pytest.raises(CxrflowError, match=f"line 3: .*'{value}', but line 2"):
        label(["A/1.png"], table=f"file,label,patient,split\n1.png,A,p,test\n{row}")


def test_parts_come_from_lists_then_the_table_then_folders(label):
    found = label(
        ["train/1.jpg", "train/2.jpg", "train/3.jpg", "4.jpg", "5.jpg"],
        table="file,label,split\n1,A,val\n2,A,val\n3,A,",
        test_list="1.png\r\n\r\n9.png\r\n",
        train_list="4.png\n",
    )
    assert field(found, "part") == ["test", "validation", "train", "train", None]


def test_an_image_in_both_lists_is_an_error(label):
    with pytest.raises(CxrflowError, match=r"line 2: '1\.png' is in both"):
        label(["1.png", "2.png"], train_list="1.png", test_list="2.png\n1.png")


def test_patients_come_from_pattern_then_table_then_header_then_name(label):
    found = label(
        ["person1_Pa.png", "person2_.png", "person3_.png", "person4_.png", "5.png"],
        headers=["h1", "h2", "h3", "anonymous", ""],
        table="file,label,patient\nperson1_Pa,A,t1\nperson2_,A,t2\nperson3_,A,unknown",
        patient_pattern="P[a-z]",
    )
    assert field(found, "patient_id") == ["Pa", "t2", "h3", "person4", None]


@pytest.mark.parametrize("patient", ["61", "00000061", "NIH-61"])
def test_a_file_without_a_row_groups_with_its_patient(label, patient):
    table = f"Image Index,Finding Labels,Patient ID\n00000061_000.png,Mass,{patient}"
    found = label(["00000061_000.jpg", "00000061_012.jpg"], table=table)
    assert field(found, "patient_id") == [patient, patient]


def test_labelling_twice_gives_the_same_result(labeller):
    built = labeller(table="file,label,age\n1,A,5", test_list="1")
    first = apply(built, "/", ["/1.png"])
    assert field(first, "findings") == [("A",)]
    assert apply(built, "/", ["/1.png"]) == first


def test_the_published_nih_table_labels_the_nih_images_of_cd1(real_data):
    listing = find_files(real_data / "cd1")
    options = LabelOptions([real_data / "tables/Data_Entry_2017_v2020.csv.gz"])
    found = apply(Labeller(options), listing.root, listing.paths)
    labelled = [entry for entry in found.entries if entry.findings]
    assert (len(labelled), len(found.files_without_row)) == (1000, 124)
    assert len(found.rows_without_file) == 111_120
    for entry in labelled:
        path = Path(entry.path)
        assert entry.patient_id == str(int(path.name[:8]))
        assert ("Pneumonia" if path.parent.name == "Pneumonia" else "No Finding") in entry.findings
