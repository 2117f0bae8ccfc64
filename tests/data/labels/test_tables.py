import csv
import gzip
import io
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrflow.data.labels import tables
from cxrflow.data.labels.columns import Named
from cxrflow.errors import CxrflowError

HEADER = ["file", "label", "patient"]
ROWS = [["é 1.png", "A|B", "00123"], ["2.png", "left, lower; x", "123"]]


def text(rows=(HEADER, *ROWS), **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return stream.getvalue().encode()


def workbook(*sheets, merge=None):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(stream)
    return stream.getvalue()


def parquet(*columns):
    stream = io.BytesIO()
    pq.write_table(pa.table([pa.array(column) for column in columns], names=HEADER), stream)
    return stream.getvalue()


def read(folder, data):
    (folder / "table").write_bytes(data)
    return tables.read_table(folder / "table", Named(None, None, None, None).score)


def rows(table):
    return [list(row) for row in zip(*(c.to_pylist() for c in table.columns), strict=True)]


def zipped(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


FORMS = {
    "csv": text(),
    "tsv": text(delimiter="\t"),
    "semicolons": b"sep=;\n" + text(delimiter=";"),
    "bom and crlf": b"\xef\xbb\xbf" + text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "quoted": text(quoting=csv.QUOTE_ALL),
    "gzip": gzip.compress(text()),
    "zip": zipped(**{"a/t.csv": text(), "__MACOSX/a/._t.csv": b"x", "README.txt": b"x"}),
    "empty rows": text([[], HEADER, ["", "", ""], ROWS[0], [], ROWS[1], [" "]]),
    "title": b"Labels\nMade by a, b, c, d, e\n\n" + text(delimiter=";"),
    "padded": text([[f" {cell} " for cell in row] for row in (HEADER, *ROWS)]),
    "joined files": text([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "parquet": parquet(*zip(*ROWS, strict=True)),
    "xlsx": workbook([["Read me"]], [["Labels"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_ordinary_form_gives_the_same_rows(tmp_path, data):
    table = read(tmp_path, data)
    assert (table.header, rows(table)) == (HEADER, ROWS)


@pytest.mark.parametrize("sign", [",", "\t", ";", " ", "   "])
@pytest.mark.parametrize("title", ["", "# Labels\n\n"])
def test_a_list_without_a_header_loses_no_row(tmp_path, sign, title):
    table = read(tmp_path, f"{title}a.png{sign}disease\r\nb.JPG{sign}A|B\r\nc.png{sign}A".encode())
    assert rows(table) == [["a.png", "disease"], ["b.JPG", "A|B"], ["c.png", "A"]]


def test_columns_can_be_apart_by_spaces(tmp_path):
    table = read(tmp_path, b"CASE 1 a.png x y\n2 b.png z\n")
    assert rows(table) == [["CASE 1", "a.png", "x", "y"], ["2", "b.png", "z", ""]]
    table = read(tmp_path, b"file label\na.png x\nb.png y\n")
    assert (table.header, len(table)) == (["file", "label"], 2)


def test_lines_are_numbered_as_an_editor_shows_them(tmp_path):
    assert read(tmp_path, b'Title\n\nfile,label\n1,"a\nb"\n\n2,c\n').lines.tolist() == [4, 7]
    assert read(tmp_path, workbook([[], ["Title"], HEADER, [], *ROWS])).lines.tolist() == [5, 6]


def test_numbers_and_lists_become_plain_text(tmp_path):
    assert rows(read(tmp_path, workbook([HEADER, [7, 0.5, 123.0]]))) == [["7", "0.5", "123"]]
    table = read(tmp_path, parquet([7, 8], [["A", "B"], None], [123.0, None]))
    assert rows(table) == [["7", "A|B", "123"], ["8", "", ""]]


def test_a_cell_merged_down_a_column_holds_for_each_row(tmp_path):
    data = workbook([HEADER, ["1", "A", "p"], ["2", "B"], ["3", "B"]], merge="C2:C3")
    assert read(tmp_path, data).columns[2].to_pylist() == ["p", "p", ""]


FAULTS = {
    "line 2: byte 0xe9 is not UTF-8.*CSV UTF-8": text().decode().encode("cp1252"),
    "line 1: byte 0xff is not UTF-8": text().decode().encode("utf-16"),
    "UTF-16 or not text": "file,label\n1,A".encode("utf-16-le"),
    "line 3: 'lower' lies beyond": b"file,label\n1,A\n2,left, lower\n",
    "line 2: a quoted value": b'file,label\n1,"A\n2,B\n',
    "no rows": b"file,label\n",
    "needs a header": b"",
    "damaged gzip": FORMS["gzip"][:-9],
    "as Parquet": FORMS["parquet"][:-9],
    "as a workbook": FORMS["xlsx"][:200],
    r"holds 2 tables \(a.csv, b.csv": zipped(**{"a.csv": text(), "b.csv": text()}),
    "several sheets": workbook([HEADER, ROWS[0]], [HEADER, ROWS[1]]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, cause):
    with pytest.raises(CxrflowError, match=cause):
        read(tmp_path, FAULTS[cause])


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped(**{"t.csv": data})])
def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(tables, "MAX_BYTES", 1 << 20)
    with pytest.raises(CxrflowError, match="more than 1 MiB"):
        read(tmp_path, pack(text() * 40_000))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(["csv", "quoted", "gzip", "zip", "parquet", "xlsx"]),
    st.floats(0, 1),
    st.binary(),
)
def test_a_damaged_file_gives_even_rows_or_a_message(tmp_path_factory, form, place, damage):
    data = FORMS[form]
    at = int(place * len(data))
    try:
        table = read(tmp_path_factory.getbasetemp(), data[:at] + damage + data[at + len(damage) :])
    except CxrflowError as error:
        assert "table" in str(error)
    else:
        assert {len(row) for row in rows(table)} == {len(table.header)}
