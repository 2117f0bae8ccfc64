import pyarrow as pa

from cxrflow.data.images import ImageSet, among, mapped

FILES = ImageSet.of(
    [
        {"path": "1", "image_id": "b"},
        {"path": "2", "image_id": "a"},
        {"path": "3", "error": "too large"},
        {"path": "4", "image_id": "b"},
    ]
)


def test_identical_files_are_one_image_with_the_last_path():
    assert FILES.ids.to_pylist() == ["a", "b"]
    assert FILES.paths().to_pydict() == {"image_id": ["b", "a"], "path": ["4", "2"]}


def test_a_refused_image_takes_all_its_files_with_it():
    files = FILES.refusing({"b": "truncated"})
    assert files.paths()["path"].to_pylist() == ["2"]
    assert [file["error"] for file in files.refusals()] == ["truncated", "too large", "truncated"]


def test_null_matches_nothing_and_is_not_mapped():
    values = pa.array(["a", None, "a"])
    assert among(values, values).tolist() == [True, False, True]
    assert mapped(values, str.upper).to_pylist() == ["A", None, "A"]
