"""Each built-in layout on made-up rows under its published header, and layouts of one's own."""

import pytest

from cxrflow.data.layouts.spec import builtin_layouts, list_layouts
from cxrflow.errors import CxrflowError

FINDINGS = "No Finding,Enlarged Cardiomediastinum,Edema,Support Devices"
NIH = "Image Index,Finding Labels,Patient ID,View Position\n00000007_000.png,Mass|Infiltration,7,PA"
BOXES = "Image Index,Finding Label,Bbox [x,y,w,h],,,\n00000007_000.png,Infiltrate,1.5,2,3,4"


def test_nih_has_boxes_on_a_grid_and_takes_a_further_table(labelled):
    found = labelled(["00000007_000.jpg"], BOXES, NIH, "file,split\n00000007_000,test")
    assert (found.layout, found["label"], found["part"]) == ("nih", ["Infiltration|Mass"], ["test"])
    assert found["columns"] == [{"view": "PA", "View Position": "PA"}]
    box = {"finding": "Infiltration", "x": 1.5, "y": 2, "width": 3, "height": 4}
    assert found["boxes"] == [[box | {"grid_width": 1024, "grid_height": 1024}]]


@pytest.mark.parametrize("options", [{"layout": "none"}, {"label_column": "Finding Labels"}])
def test_a_table_can_be_read_as_it_is_written(labelled, options):
    found = labelled(["00000007_000.jpg"], NIH, **options)
    assert (found.layout, found["columns"]) == (None, [{"View Position": "PA"}])


@pytest.mark.parametrize("folders", [("v1/train", "v1/valid"), ("batch 2", "batch 1")])
def test_chexpert(labelled, folders):
    header = f"Path,Frontal/Lateral,AP/PA,{FINDINGS}\nCheXpert-v1.0-small/"
    found = labelled(
        [f"{folder}/patient0000{n}/study1/v.jpg" for n, folder in enumerate(folders)],
        f"{header}train/patient00000/study1/v.jpg,Frontal,AP,,-1.0,0.0,1.0",
        f"{header}valid/patient00001/study1/v.jpg,Lateral,,1.0,0.0,0.0,0.0",
    )
    assert found.layout == "chexpert"
    assert found["stated"][0] == [
        ["Support Devices"],
        ["Edema"],
        ["Enlarged Cardiomediastinum"],
        ["No Finding"],
    ]
    assert (found["part"], found["view"]) == (["train", "validation"], ["AP", "Lateral"])
    assert found["study_id"] == ["patient00000/study1", "patient00001/study1"]
    assert list(found["columns"][0]) == ["study_id", "view", "Frontal/Lateral", "AP/PA"]


def test_stacked_tables_must_have_the_same_findings(labelled):
    header, row = f"Path,{FINDINGS}", "patient00000/study1/v.jpg,,,,"
    with pytest.raises(CxrflowError, match=r"t1\.csv lacks the column 'Fracture'"):
        labelled([row.strip(",")], f"{header},Fracture\n{row},1", f"{header}\n{row}")


MIMIC = f"subject_id,study_id,{FINDINGS}\n10,51,,,1.0,0.0\n11,52,1.0,,,\n12,53,,,,"


@pytest.mark.parametrize("folders", [("files/p10/s51/", "files/p11/s52/"), ("", "")])
def test_mimic_labels_each_image_of_a_study(labelled, folders):
    found = labelled(
        [f"{folders[0]}a.jpg", f"{folders[0]}b.jpg", f"{folders[1]}c.jpg"],
        "dicom_id,study_id,subject_id,split\na,51,10,train\nb,51,10,train\nc,52,11,validate",
        "dicom_id,subject_id,study_id,ViewPosition,Rows\na,10,51,PA,9\nb,10,51,LL,9",
        MIMIC,
    )
    assert (found.layout, found["label"]) == ("mimic-cxr", ["Edema", "Edema", "No Finding"])
    assert (found["patient_id"], found["part"][1:]) == (["10", "10", "11"], ["train", "validation"])
    assert found["columns"][1] == {
        "view": "Lateral",
        "study_id": "51",
        "ViewPosition": "LL",
        "Rows": "9",
    }
    assert found.rows_without_file == ["p12/s53/"]


def test_mimic_needs_only_its_labels(labelled):
    assert labelled(["p10/s51/a.jpg"], MIMIC)["negative"] == [["Support Devices"]]


def test_padchest(labelled):
    table = (
        ",ImageID,StudyID,PatientID,Projection,Report,Labels\n"
        "0,a.png,1,7,L,x,\"['pneumonia', ' unchanged', ' COPD signs', '']\"\n"
        "1,b.png,2,7,AP_horizontal,x,['unchanged']\n2,c.png,3,8,PA,x,"
    )
    found = labelled(["0/a.png", "1/b.png", "1/c.png"], table)
    assert (found.layout, found["label"]) == ("padchest", ["COPD signs|pneumonia", "", ""])
    assert found["columns"][0] == {"study_id": "1", "view": "Lateral", "Projection": "L"}


def test_vinbigdata_counts_what_any_radiologist_marked(labelled):
    table = (
        "image_id,class_name,class_id,rad_id,x_min,y_min,x_max,y_max\n"
        "a,No finding,14,R1,,,,\nb,No finding,14,R1,,,,\nb,ILD,5,R2,1.0,2.0,4.0,6.0"
    )
    found = labelled(["a.dicom", "b.dicom"], table)
    assert (found.layout, found["label"]) == ("vinbigdata", ["No finding", "ILD"])
    box = {"finding": "ILD", "reader": "R2", "x": 1, "y": 2, "width": 3, "height": 4}
    assert found["boxes"] == [[], [box]]


def test_vindr_makes_a_minority_uncertain(labelled):
    names = "Aortic enlargement,Lung tumor,Tuberculosis,No finding,Other disease"
    train = f"image_id,rad_id,{names}s\na,R1,1,1,0,0,0\na,R2,1,0,0,0,0\na,R3,0,0,0,0,0"
    found = labelled(
        ["a.dicom", "b.dicom"],
        ("image_labels_train.csv", train),
        ("image_labels_test.csv", f"image_id,{names}\nb,0,0,0,0,1"),
        "image_id,class_name,x_min,y_min,x_max,y_max\na,Aortic enlargement,1,1,2,2",
    )
    assert (found.layout, found["part"]) == ("vindr-cxr", ["train", "test"])
    assert found["label"] == ["Aortic enlargement", "Other diseases"]
    assert (found["uncertain"], list(map(len, found["boxes"]))) == ([["Lung tumor"], []], [1, 0])
    assert found["columns"] == [{}, {}]


def test_rsna(labelled):
    table = "patientId,x,y,width,height,Target\na,,,,,0\nb,1,1,2,2,1\nb,5,5,2,2,1"
    found = labelled(["a.dcm", "b.dcm"], table)
    assert (found.layout, found["label"]) == ("rsna-pneumonia", ["No Pneumonia", "Pneumonia"])
    assert list(map(len, found["boxes"])) == [0, 2]
    classes = "patientId,class\na,Normal\nb,Lung Opacity\nb,Lung Opacity"
    assert labelled(["a.dcm", "b.dcm"], table, classes)["label"] == ["Normal", "Lung Opacity"]


def test_a_resaved_table_keeps_its_layout_and_a_stray_cell_is_reported(labelled):
    table = "patientId;x;y;width;height;Target\na;1,5;2;3;4;1,0\nb;;;;;0"
    assert labelled(["a.dcm"], table)["boxes"][0][0]["x"] == 1.5
    with pytest.raises(CxrflowError, match=r"'7' under 'Target' on line 4.*--layout none"):
        labelled(["a.dcm"], f"{table}\nTotal;;;;;7")


def test_siim(labelled):
    found = labelled(["1.1.dcm", "1.2.dcm"], "ImageId, EncodedPixels\n1.1, -1\n1.2,5 2\n1.2,9 1")
    assert (found.layout, found["label"]) == ("siim-acr", ["No Pneumothorax", "Pneumothorax"])


def test_covidx(labelled):
    found = labelled(
        ["a.png", "C(1).png", "c.jpeg"],
        ("train_COVIDx8A.txt", "7 a.png normal\nC 1 C(1).png COVID-19 sirm\n"),
        ("test_COVIDx.txt", "9 c.jpeg pneumonia\n8 c.jpeg pneumonia\n"),
    )
    assert (found.layout, found["label"]) == ("covidx", ["normal", "COVID-19", "pneumonia"])
    assert (found["patient_id"], found["part"]) == (["7", "C 1", "8"], ["train", "train", "test"])


def test_cohen_leaves_ct_unlabelled(labelled):
    table = (
        "patientid,offset,finding,view,modality,folder,filename,\n"
        '2,0,"COVID-19, ARDS",L,X-ray,images,a.png,\n3,0,SARS,Axial,CT,images,b.png,\n'
        "4,0,todo,PA,X-ray,images,c.png,\n5,0,SARS,Axial,CT,volumes,d.nii.gz,"
    )
    found = labelled(["images/a.png", "images/b.png", "images/c.png", "images/old/a.png"], table)
    assert (found.layout, found["label"]) == ("cohen", ["ARDS|COVID-19", "", "", ""])
    assert (found["view"][0], found["patient_id"][:2]) == ("Lateral", ["2", "3"])


TB = ["CHNCXR_0001_0.png", "CHNCXR_0400_1.png", "MCUCXR_0001_0.png", "MCUCXR_0104_1.png"]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["China", "China", "Montgomery", "Montgomery"], ["Normal", "Tuberculosis"] * 2),
        (["neg", "pos"] * 2, ["neg", "pos"] * 2),
    ],
)
def test_names_give_the_class_unless_folders_are_sorted_by_it(labelled, folders, classes):
    found = labelled([f"{folder}/{name}" for folder, name in zip(folders, TB, strict=True)])
    assert (found.layout, found["label"]) == ("shenzhen-montgomery", classes)
    assert found["site"] == ["Shenzhen", "Shenzhen", "Montgomery", "Montgomery"]


def test_kermany_keeps_its_class_folders(labelled):
    found = labelled(["train/NORMAL/IM-0115-0001.jpeg", "test/PNEUMONIA/person9_virus_1.jpeg"])
    assert (found.layout, found["label"]) == ("kermany", ["NORMAL", "PNEUMONIA"])
    assert (found["patient_id"], found["part"]) == (["IM-0115", "person9"], ["train", "test"])


def test_all_layouts_are_listed():
    assert [layout.name for layout in list_layouts() if layout.description] == [*builtin_layouts()]


@pytest.fixture
def own(labelled, tmp_path):
    def run(select, more='[tables.t]\ncolumns = ["Bild", "Grad"]'):
        (tmp_path / "mine.toml").write_text(f"select = '''{select} '''\n{more}")
        return labelled(["7_a.png"], "bild;GRAD\n7_a;3", layout=str(tmp_path / "mine.toml"))

    return run


def test_a_layout_of_ones_own(own):
    more = '[tables.t]\ncolumns = ["Bild", "Grad"]\n[[patient_in_name]]\npattern = "(.)_"'
    found = own(
        "select Bild as Path, Grad::int > 2 as Edema from t;", f'findings = ["Edema"]\n{more}'
    )
    assert (found.layout, found["label"], found["patient_id"]) == ("mine", ["Edema"], ["7"])


@pytest.mark.parametrize(
    ("select", "cause"),
    [
        ("select * from read_csv('{}/t0.csv')", "can read no file"),
        ("from '{}/t0.csv'", "can read no file|does not exist"),
        ("select content as path from read_text('.tmp/note.txt')", "can read no file"),
        ("select file as path from glob('{}/*')", "can read no file"),
        ("copy t to '{}/out.csv'", "one SELECT"),
        ("select 1; copy t to '{}/out.csv'", "one SELECT"),
        ("attach '{}/out.csv'", "one SELECT"),
        ("load httpfs", "one SELECT"),
        ("set enable_external_access = true", "one SELECT"),
        ("select nothing from t", "nothing.*not found"),
        ("select Bild from t", "with its `path`"),
        ("select 'z' as path", "names none of the images"),
    ],
)
def test_a_select_reaches_nothing_else(own, tmp_path, monkeypatch, select, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".tmp").mkdir()
    (tmp_path / ".tmp/note.txt").write_text("7_a.png")
    with pytest.raises(CxrflowError, match=cause):
        own(select.format(tmp_path))
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("selct = 1", "selct: unknown key"),
        ("files = '('", "files: .*regular expression"),
        ("[tables.files]\ncolumns = ['a']", "another name"),
        ("[tables.t", "not valid TOML"),
    ],
)
def test_a_faulty_layout_is_refused(own, more, cause):
    with pytest.raises(CxrflowError, match=cause):
        own("from files", more)


@pytest.mark.parametrize(
    ("layout", "tables", "cause"),
    [
        ("nihh", [], "no layout 'nihh'.*nih"),
        ("nih", [], "nih does not fit.*'Image Index'.*none was given.*--labels"),
        ("chexpert", [NIH], r"t0\.csv lacks 'Path'"),
        ("siim-acr", ["ImageId,EncodedPixels\na,x"], "has 'x' under 'EncodedPixels'"),
        ("shenzhen-montgomery", [], "does not fit.*CXR.*'a.png'"),
    ],
)
def test_a_layout_that_does_not_fit_says_why(labelled, layout, tables, cause):
    with pytest.raises(CxrflowError, match=cause):
        labelled(["a.png"], *tables, layout=layout)
