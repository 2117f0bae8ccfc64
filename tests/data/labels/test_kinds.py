"""Each ordinary way to write labels down, on paths alone."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid

from cxrflow.errors import CxrflowError

AB = ["a.png", "b.png"]


def dicom(path, **tags):
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.SOPClassUID, header.SOPInstanceUID = uid.ComputedRadiographyImageStorage, "2.25.9"
    header.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)


def test_tables_add_rows_and_columns(labelled):
    found = labelled(
        AB,
        "file,label,age\na,A,5",
        "Image,Diagnosis\nb,a",
        "file,Teil,smoker,ill\na,train,1,0\nb,test,0,1\nc,test,0,0",
    )
    assert (found["label"], found["part"]) == (["A", "A"], ["train", "test"])
    assert (found["age"], found["smoker"]) == (["5", None], ["1", "0"])
    assert found.rows_without_file == ["c"]


def test_a_named_column_need_only_be_in_one_table(labelled):
    found = labelled(AB, "file,Edema,x\na,1,2", "file,mrn\na,p\nb,q", label_column="Edema")
    assert (found["label"], found["patient_id"]) == (["1", ""], ["p", "q"])


def test_a_finding_that_a_table_lacks_is_unknown_and_an_empty_one_blank(labelled):
    found = labelled(AB, "file,A,B,C\na,1,0,-1", "file,A,B\nb,0,")
    assert found["stated"] == [[["A"], ["B"], ["C"], []], [[], ["A"], [], ["B"]]]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (["file,label\na,A", "file,label\na,B"], r"t1.csv, line 2: .*'B', but .*t0.csv, line 2"),
        (["file,label\na,0\na,1"], "line 3: .*'1', but line 2"),
        (["file,label\na,Mass\na,No Finding"], "line 3: .*'No Finding', but line 2"),
        (["file,A,B\na,1,\na,0,1"], "line 3: .*'A' as negative, but line 2 .* positive"),
        (["file,label\na,A", "file,split\nz,test"], "t1.csv names none of the images"),
        (["file,A,B\na,1,0\nb,0,1\nc,1,l\nd,0,0"], "line 4: 'l' under 'B'"),
        (['file,label\na,Pneumonia\nb,"Pneumonia, viral"'], "one class or 2 findings"),
        (["a.png 0 1 0\nb.png 1 0 0"], "no header.*'a.png', '0'.*--label-column"),
        (["file,label,one,two\na,A,train,test\nb,A,test,train"], "could be 'one', 'two'"),
    ],
)
def test_what_is_contradictory_or_ambiguous_is_refused(labelled, tables, message):
    with pytest.raises(CxrflowError, match=message):
        labelled(AB, *tables)


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na,Mass|Edema\nb,Mass",
        "file,label\na,Mass\nb,Mass\na,edema\na,Edema",
        "file,label\na,Mass; Edema\nb,Mass",
        'file,label\na,"Edema, Mass"\nb,Mass',
        "file,label\na,Edema + Mass\nb,Mass",
        'file,label\na,"Edema\nMass"\nb,Mass',
        "file,label\na,\"['Mass', ' Edema', '']\"\nb,['Mass']",
        "file,label\na,['Mass' 'Edema']\nb,['Mass']",
        'file,label\na,"[""Mass"", ""Edema""]"\nb,Mass',
        'file,label\na,"{Mass,Edema}"\nb,{Mass}',
        "a.png,Mass|Edema\nb.png,Mass",
        "Labels,,\na.png,Mass|Edema,\nb.png,Mass,",
        'file,label\na,"Mass, Edema"\nb,Mass\nc,Edema|Nodule',
        "file,Edema,Mass\na,1.00E+00,1\nb,0,1",
        ",Edema,Mass\na.png,1,1\nb.png,0,1",
        "Mass a.png\nEdema a.png\nMass b.png",
        "file,finding,value\na,Mass,1\na,Edema,yes\nb,Mass,1\nb,Edema,0",
        "file,Sex,Edema,Mass\na,0,True,True\nb,1,False,True",
        ",file,Edema,Mass\n0,a,x,x\n1,b,,x",
        "file;Edema;Mass\na;1,0;1,0\nb;-1,0;1,0",
    ],
)
def test_every_way_to_write_several_findings_agrees(labelled, table):
    assert labelled(AB, table)["label"] == ["Edema|Mass", "Mass"]


@pytest.mark.parametrize(
    "cells", [["Pneumonia, viral", "Pneumonia, bacterial"], ["Mass (left; low)", "COVID+"]]
)
def test_a_sign_inside_a_class_stays(labelled, cells):
    assert labelled(AB, 'file,label\na,"{}"\nb,"{}"'.format(*cells))["label"] == cells


def test_a_number_for_each_class_is_not_its_presence(labelled):
    assert labelled(AB, "file,label,value\na,A,0\nb,B,1")["label"] == ["A", "B"]


def test_a_lone_column_of_values_is_a_finding(labelled):
    found = labelled(AB, "file,age,Effusion\na,5,1\nb,6,0")
    assert (found["findings"], found["negative"]) == ([["Effusion"], []], [[], ["Effusion"]])


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.sampled_from(["1", "0", "-1", ""])] * 3), max_size=5), st.randoms())
def test_a_column_or_a_row_for_each_finding_states_the_same(labelled, values, random):
    values = [("1", "0", "-1"), *values]
    files = [f"{n}.png" for n in range(len(values))]
    wide = [",".join([file, *own]) for file, own in zip(files, values, strict=True)]
    long = [
        f"{files[n]},{'ABC'[at]},{v}" for n, own in enumerate(values) for at, v in enumerate(own)
    ]
    expected = [
        [["ABC"[at] for at in range(3) if own[at] == value] for value in ("1", "0", "-1", "")]
        for own in values
    ]
    for header, rows in (("file,A,B,C", wide), ("file,finding,value", long)):
        random.shuffle(rows)
        assert labelled(files, "\n".join([header, *rows]))["stated"] == expected


@pytest.mark.parametrize(
    ("header", "cells", "parts"),
    [
        ("Gruppe", ("Training", "test"), ["train", "test"]),
        ("Set Id", ("val", "val"), ["validation", "validation"]),
        ("is_valid", ("False", "True"), ["train", "validation"]),
        ("is_train", ("1", "0"), ["train", "test"]),
        ("is_valid", ("True", "True"), [None, None]),
        ("note", ("test", "redo"), [None, None]),
    ],
)
def test_a_split_is_known_by_its_cells(labelled, header, cells, parts):
    table = "file,label,{}\na,A,{}\nb,B,{}".format(header, *cells)
    assert labelled(AB, table)["part"] == parts


STUDIES = ["p1/s11/a.png", "p1/s11/b/a.png", "p2/s12/a.png", "p3/s13/a.png"]


@pytest.mark.parametrize(
    "table",
    [
        "study_id,label\n11,A\n12,B\n99,B",
        "study_id,label\n11.0,A\n12.0,B",
        "folder,label\np1/s11/,A\nx\\p2\\s12,B",
        "id,label\nS11,A\nS12,B",
        "patient,label\n1,A\n2,B",
    ],
)
def test_a_key_can_be_a_folder(labelled, table):
    assert labelled(STUDIES, table)["label"] == ["A", "A", "B", ""]


def test_a_study_key_stays_among_the_columns(labelled):
    assert labelled(STUDIES[:2], "study_id,label\n11,A")["study_id"] == ["11", "11"]


def test_a_key_can_be_the_patient_in_a_name(labelled):
    files = ["ann_1.png", "ann_2.png", "bob_1.png"]
    found = labelled(files, "patient,label\nann,A\nbob,B", patient_pattern="^[a-z]+")
    assert found["label"] == ["A", "A", "B"]


def test_another_table_can_give_each_files_study_and_patient(labelled):
    found = labelled(
        [*AB, "c.png"],
        "study_id,label\n7,A\n8,B",
        "mrn,age\np,50\nq,60",
        "file,Study ID,patient\na,7.0,p\nb,7,p\nc,8,q",
    )
    assert (found["label"], found["age"]) == (["A", "A", "B"], ["50", "50", "60"])


def test_a_key_that_fits_several_folders_is_refused(labelled):
    with pytest.raises(CxrflowError, match="line 2: 'study1' is ambiguous: it fits 2 folders"):
        labelled(["p1/study1/a.png", "p2/study1/a.png"], "study,label\nstudy1,A")


def test_row_numbers_are_not_taken_for_class_folders(labelled):
    with pytest.raises(CxrflowError, match="names none of the images"):
        labelled(["0/a.png", "1/b.png"], "id,label\n" + "".join(f"{n},A\n" for n in range(9)))


@pytest.mark.parametrize(
    ("header", "tag"),
    [
        ("SOPInstanceUID", "SOPInstanceUID"),
        ("Series UID", "SeriesInstanceUID"),
        ("uid", "StudyInstanceUID"),
        ("Accession Number", "AccessionNumber"),
        ("PatientID", "PatientID"),
    ],
)
def test_a_key_can_be_in_the_dicom_header(labelled, tmp_path, header, tag):
    for number in (1, 2):
        dicom(tmp_path / f"x/IM{number}", **{tag: f"1.2.3.{number}"})
    found = labelled(["IM1", "IM2"], f"{header},label\n1.2.3.2,B\n1.2.3.1,A")
    assert found["label"] == ["A", "B"]


def test_the_class_can_be_given_or_found_in_the_path(labelled):
    files = ["p/covid_1.png", "q/COVID_2.png", "q/normal_1.png", "q/3.png"]
    assert labelled(files, label="sick")["label"] == ["sick"] * 4
    assert labelled(files, label="")["label"] == [""] * 4
    assert labelled(files, label_pattern="^([^_]+)_")["label"] == ["COVID", "COVID", "normal", ""]
    assert labelled(files, label_pattern="^([^/]+)/")["label"] == ["p", "q", "q", "q"]
    found = labelled(AB, "file,mrn,note\na,p,x", label="sick")
    assert (found["label"], found["patient_id"]) == (["sick", "sick"], ["p", None])


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([], {"label": "A", "label_pattern": "a"}, "Keep one"),
        (["file,label\na,A"], {"label": "B"}, "Both .*t0.csv and --label give"),
        ([], {"label_pattern": "z"}, "--label-pattern 'z' finds no label"),
    ],
)
def test_a_class_has_one_origin(labelled, tables, options, message):
    with pytest.raises(CxrflowError, match=message):
        labelled(AB, *tables, **options)


@pytest.mark.parametrize(
    "folder",
    [
        "fold{}",
        "Fold_{}/train",
        "batch-{}",
        "2021-03-0{}",
        "case_{}/PA",
        "A22358{}",
        "COLLECTION/SITE-00000{}/01-01-2005-XR CHEST-12345",
        "sub-S0{}/ses-E01",
        "CXR_png/0a1b2c3d4e5f6a7{}",
    ],
)
def test_folders_of_folds_patients_and_studies_give_no_class(labelled, folder):
    assert labelled([f"{folder.format(n)}/1.png" for n in range(4)])["label"] == [""] * 4


def test_classes_below_folds_count(labelled):
    files = [f"fold{n}/train/{name}/1.png" for n in range(2) for name in "AB"]
    assert labelled(files)["label"] == ["A", "B", "A", "B"]


def test_folders_named_by_their_patients_give_no_class(labelled, tmp_path):
    for name in ("north", "south"):
        dicom(tmp_path / f"x/{name}/1.dcm", PatientID=name.upper())
    assert labelled(["north/1.dcm", "south/1.dcm"])["label"] == ["", ""]


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        ([f"{name}/1.png" for name in "ghijklmnopqr"], "12 of them, most with 5 images or fewer"),
        ([f"{n}/{m}.png" for n in range(20) for m in range(9)], "there are 20 of them"),
        ([f"{site}/{name}/1.png" for site in "NS" for name in ("ill", "normal")], "'normal'"),
        (
            [f"{'ghij'[n]}/0000000{n + 1}_00{m}.png" for n in range(4) for m in (0, 1)],
            "one patient",
        ),
    ],
)
def test_folders_that_may_not_be_classes_stop_the_ingest(labelled, files, doubt):
    with pytest.raises(CxrflowError, match=f"Cannot tell.*{doubt}.*--label-pattern"):
        labelled(files)
    assert all(labelled(files, label_pattern="([^/]+)/[^/]+$")["label"])
