from pathlib import Path

import pytest

from cxrflow.data.labels.matching import FileIndex
from cxrflow.errors import CxrflowError


def match(files, names, root="/data/xrays"):
    found = FileIndex(root, files).match(Path("t.csv"), list(enumerate(names, 2)))
    return {files[file]: [names[row] for row in rows] for file, rows in found.items()}


@pytest.mark.parametrize(
    "name",
    [
        "A/é 1.jpg",
        "./A/é 1.jpg",
        "A\\é 1.jpg",
        "é 1.jpg",
        "é 1",
        "A/é 1",
        "é 1.png",
        "É 1.JPG",
        "e\u0301\u00a01.jpg",
        "../xrays/A/é 1.jpg",
        "/data/xrays/A/é 1.jpg",
        "D:\\export\\old name\\A\\é 1.jpg",
    ],
)
def test_every_ordinary_way_to_write_a_path_finds_the_file(name):
    assert match(["A/é 1.jpg", "A/2.jpg"], [name]) == {"A/é 1.jpg": [name]}


@pytest.mark.parametrize(
    "files",
    [
        ["1.png", "1.jpg"],
        ["a.png", "A.png"],
        ["00123", "123"],
        ["1.2.840.1", "1.2.840.2"],
        ["1.png", "A/1.png", "B/A/1.png"],
    ],
)
def test_similar_names_each_find_their_own_file(files):
    assert match(files, files) == {file: [file] for file in files}


def test_the_exact_row_wins_over_one_with_another_extension():
    assert match(["1.png"], ["1.jpg", "1.png"]) == {"1.png": ["1.png"]}


@pytest.mark.parametrize(
    ("files", "name"),
    [(["A/1.png", "B/1.png"], "1.png"), (["1.png", "1.jpg"], "1")],
)
def test_a_name_that_fits_two_files_is_an_error(files, name):
    with pytest.raises(CxrflowError, match=f"line 2: '{name}' is ambiguous: it fits 2 files"):
        match(files, [name])


def test_a_name_that_is_a_whole_path_is_never_ambiguous():
    assert match(["A/1.png", "1.png", "B/1.png"], ["1.png"]) == {"1.png": ["1.png"]}


def test_rows_about_a_sibling_folder_do_not_label_this_one():
    found = match(["1.png", "2.png"], ["A/1.png", "B/1.png", "B/2.png"], root="/data/A")
    assert found == {"1.png": ["A/1.png"]}


@pytest.mark.parametrize(
    ("root", "file", "name"),
    [("/x", "A/1.png", "B/1.png"), ("/x/test", "1.png", "train/1.png"), ("/x", "1.png", "01")],
)
def test_names_that_fit_no_file_at_all_are_an_error(root, file, name):
    with pytest.raises(CxrflowError, match=f"names none of the images.*'{name}'.*'{file}'"):
        match([file], [name], root)


def test_a_number_that_lost_its_zeros_is_an_error():
    with pytest.raises(CxrflowError, match=r"line 3: .*'123'.*'00123\.png'.*leading zeros"):
        match(["10000.png", "00123.png"], ["10000", "123"])


def test_a_padded_file_with_its_own_row_is_not_taken_for_lost_zeros():
    assert match(["00123.png"], ["00123", "123"]) == {"00123.png": ["00123"]}
