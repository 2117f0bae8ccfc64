import pytest

from cxrflow.data.labels.folders import read_folders

TRAIN, VAL, TEST = "train", "validation", "test"
KERMANY = {
    f"{wrapper}{folder}/{name}": (name, part)
    for wrapper in ("", "chest_xray/")
    for folder, part in (("train", TRAIN), ("val", VAL), ("test", TEST))
    for name in ("NORMAL", "PNEUMONIA")
}

LAYOUTS = {
    "flat": {"": (None, None)},
    "classes and a loose file": {"A": ("A", None), "B": ("B", None), "": (None, None)},
    "one class": {"A": ("A", None)},
    "one class of patients": {"A/patient1/x": ("A", None), "A/patient2/x": ("A", None)},
    "nested": {"A/ann/may": ("A", None), "A/bob": ("A", None), "B/cy/june": ("B", None)},
    "radiography": {"DB/COVID/images": ("COVID", None), "DB/Normal/images": ("Normal", None)},
    "wrapped": {"x/y/A": ("A", None), "x/y/B": ("B", None), "x": (None, None)},
    "wrapped in a study": {"study_2020/A": ("A", None), "study_2020/B": ("B", None)},
    "numbered classes": {"0": ("0", None), "1": ("1", None)},
    "under parts": {"Training/A": ("A", TRAIN), "valid/B": ("B", VAL), "test_set/A": ("A", TEST)},
    "above parts": {"A/train": ("A", TRAIN), "A/test": ("A", TEST), "B/train": ("B", TRAIN)},
    "above parts of patients": {
        "A/train/ann": ("A", TRAIN),
        "A/test/bob": ("A", TEST),
        "B/train/cy": ("B", TRAIN),
    },
    "above parts of one view": {"A/train/PA": ("A", TRAIN), "B/train/PA": ("B", TRAIN)},
    "parts beside other folders": {
        "set/train/A": ("A", TRAIN),
        "set/test/B": ("B", TEST),
        "images": (None, None),
        "C": ("C", None),
    },
    "parts alone": {"train": (None, TRAIN), "test": (None, TEST)},
    "a wrapper called test": {"test/train/A": ("A", TRAIN), "test/val/B": ("B", VAL)},
    "kermany": KERMANY,
    "kermany from above": {f"chest_xray/{folder}": found for folder, found in KERMANY.items()},
    "nih": {"images_001/images": (None, None), "images_002/images": (None, None)},
    "chexpert": {
        "train/patient00001/study1": (None, TRAIN),
        "valid/patient64541/study1": (None, VAL),
    },
    "mimic": {"files/p10/p10000032/s50414267": (None, None), "files/p11/p11000011": (None, None)},
    "case and spaces": {"covid": ("COVID", None), "COVID ": ("COVID", None), "B": ("B", None)},
    "unicode forms": {"e\u0301": ("\u00e9", None), "\u00e9": ("\u00e9", None), "B": ("B", None)},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("order", [list, reversed])
def test_a_layout_gives_its_classes_and_parts_in_any_order(layout, order):
    folders = list(order(layout))
    found = read_folders([f"{folder}/1.png".lstrip("/") for folder in folders])
    assert dict(zip(folders, found, strict=True)) == layout


def test_a_single_class_with_a_few_images_in_subfolders_is_no_wrapper():
    paths = ["A/1.png", "A/2.png", "A/3.png", "A/old/4.png", "A/new/5.png"]
    assert set(read_folders(paths)) == {("A", None)}
