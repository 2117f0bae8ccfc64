import shutil

import pytest
from PIL import Image

from cxrflow.data.metadata import CONFLICTING, ImageMetadata
from cxrflow.data.phantoms import draw_phantom

pytestmark = pytest.mark.slow


@pytest.fixture
def twins(trained, tmp_path):
    """Twelve images, each in files a, b and c. Only b has a table row, but for three images."""
    folder, rows = tmp_path / "twins", ["file,label,site,age"]
    folder.mkdir()
    for number in range(12):
        finding = ("normal", "opacity", "effusion")[number % 3]
        Image.fromarray(draw_phantom(400 + number, 0, finding)).save(folder / f"b{number}.png")
        for copy in "ac":
            shutil.copy(folder / f"b{number}.png", folder / f"{copy}{number}.png")
        rows.append(f"b{number}.png,{finding},north,{30 + number}")
    rows += ["c0.png,normal,south,30", "c1.png,opacity,,31", "c2.png,effusion,north,"]
    (tmp_path / "table.csv").write_text("\n".join(rows))
    trained.ingest(folder, labels=tmp_path / "table.csv", dataset="twins")
    return trained


def test_identical_files_pool_their_table_rows(twins):
    facts = ImageMetadata.of(twins.store, "twins")
    ids = facts.files.ids.to_pylist()
    fields = facts.fields(ids)
    assert dict(zip(fields["age"], fields["site"], strict=True)) == {
        "30": CONFLICTING,
        **{str(age): "north" for age in range(31, 42)},
    }
    assert {path.rsplit("/", 1)[1][0] for path in facts.paths(ids)["path"].to_pylist()} == {"b"}


def test_subgroups_follow_a_correction_to_any_of_the_identical_files(twins, tmp_path):
    def sites():
        result = twins.evaluate("m", dataset="twins", by=["site"], audit=False)
        return {value: row["images"] for value, row in result.by_column["site"].items()}

    assert sites() == {"north": 11, CONFLICTING: 1}
    table = tmp_path / "table.csv"
    table.write_text(table.read_text().replace("b0.png,normal,north", "b0.png,normal,south"))
    twins.ingest(tmp_path / "twins", labels=table, dataset="twins")
    assert sites() == {"north": 11, "south": 1}
