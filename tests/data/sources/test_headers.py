import pyarrow as pa
from PIL import Image

from cxrflow.data.sources.headers import likely_images


def test_an_ending_counts_if_some_file_with_it_is_an_image(tmp_path):
    for name in ("a.png", "notes.txt", "README"):
        (tmp_path / name).write_text("text")
    Image.new("L", (8, 8)).save(tmp_path / "b.img", "PNG")
    paths = [str(tmp_path / name) for name in ("a.png", "b.img", "notes.txt", "README")]
    assert likely_images(pa.chunked_array([paths])).to_pylist() == paths[:2]
