"""Read a CSV, TSV, Parquet or Excel file as a header and rows of text."""

import csv
import datetime
import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from cxrflow.errors import CxrflowError

MAX_BYTES = 256 << 20
_HEADER_WITHIN = 50
_DELIMITERS = ",\t;|"
_GZIP, _PARQUET, _WORKBOOKS = b"\x1f\x8b", b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# How many of the columns that the caller is after a row would name, were it the header.
HeaderScore = Callable[[Sequence[str]], int]
_Line = tuple[int, list[str]]


@dataclass(frozen=True)
class TextTable:
    """Rows as wide as the header, without outer spaces; `lines` are their numbers in the file."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]


def read_table(path: Path, score: HeaderScore) -> TextTable:
    """Read a table, telling its format from its content and its header row by `score`."""
    data = _read_bytes(path)
    if data.startswith(_PARQUET):
        return _table(path, _parquet_lines(path, data))
    if data.startswith(_WORKBOOKS):
        lines = _workbook_lines(path, data, score)
    else:
        lines = _delimited_lines(path, _decode(path, data), score)
    return _table(path, lines[_find_header(lines, score)[1] :])


def read_list(path: Path) -> list[tuple[int, str]]:
    """The (line number, text) of each line of a text file that is not blank."""
    lines = enumerate(_decode(path, _read_bytes(path)).splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            data = stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CxrflowError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise CxrflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise CxrflowError(
            f"{path} holds more than {MAX_BYTES >> 20} MiB. Keep only the columns that you need."
        )
    return data


def _decode(path: Path, data: bytes) -> str:
    fix = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CxrflowError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not UTF-8, so the "
            f"file has another encoding. {fix}"
        ) from None
    if "\0" in text:
        raise CxrflowError(f"{path} holds NUL bytes, so it is UTF-16 or not text. {fix}")
    return text


def _filled(lines: Iterable[tuple[int, Iterable[str]]]) -> Iterator[_Line]:
    for number, cells in lines:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield number, stripped


def _find_header(lines: Iterable[_Line], score: HeaderScore) -> tuple[tuple[int, int], int]:
    """The merit and index of the likeliest header: best score, then widest, then first."""
    merits = [
        (score(cells), sum(map(bool, cells))) for _, cells in islice(lines, _HEADER_WITHIN)
    ] or [(0, 0)]
    return max(merits), merits.index(max(merits))


def _delimited_lines(path: Path, text: str, score: HeaderScore) -> list[_Line]:
    sample = text[: csv.field_size_limit()]

    def merit(delimiter: str) -> tuple[int, int]:
        return _find_header(_filled(_parse(path, sample, delimiter, strict=False)), score)[0]

    return list(_filled(_parse(path, text, max(_DELIMITERS, key=merit), strict=True)))


def _parse(path: Path, text: str, delimiter: str, *, strict: bool) -> Iterator[_Line]:
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CxrflowError(
            f"{path}, line {line}: a quoted value does not end where it should ({error}). "
            "Close the quote, and double any quote inside it."
        ) from None


def _parquet_lines(path: Path, data: bytes) -> list[_Line]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        columns = [map(_cell_text, column.to_pylist()) for column in table.columns]
        return list(_filled(enumerate([table.column_names, *zip(*columns, strict=True)])))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise CxrflowError(f"{path} cannot be read as Parquet ({error}). Save it again.") from None


def _workbook_lines(path: Path, data: bytes, score: HeaderScore) -> list[_Line]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for about in book.sheets_metadata:
            if about.visible == SheetVisibleEnum.Visible:
                sheet = book.get_sheet_by_name(about.name, load_merged_cells=True)
                grid = [list(map(_cell_text, row)) for row in sheet.to_python(False)]
                # Cells merged down a column hold their value in the top one only.
                for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                    for row in grid[top + 1 : bottom + 1]:
                        row[left : left + 1] = grid[top][left : left + 1]
                sheets[about.name] = list(_filled(enumerate(grid, 1)))
    except CalamineError as error:
        raise CxrflowError(
            f"{path} cannot be read as a workbook ({error}). Save it again as xlsx or CSV, "
            "without a password."
        ) from None
    merits = {name: _find_header(lines, score)[0] for name, lines in sheets.items()}
    rivals = [name for name, (named, _) in merits.items() if named >= 2]
    if len(rivals) > 1:
        raise CxrflowError(
            f"{path} has a table on several sheets ({', '.join(rivals)}). "
            "Put all rows on one sheet, and hide or delete the others."
        )
    return sheets[max(merits, key=merits.__getitem__)] if sheets else []


def _cell_text(value: object) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        # Past 15 digits a float has dropped some, and its exponent shows that.
        case float() if value.is_integer():
            return f"{value:.0f}" if abs(value) < 1e15 else f"{value:.14e}"
        case bytes():
            return value.decode("utf-8-sig")
        case list():
            return "|".join(map(_cell_text, value))
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


def _table(path: Path, lines: list[_Line]) -> TextTable:
    header = lines[0][1] if lines else []
    width = len(header)
    rows, numbers = [], []
    for number, cells in lines[1:]:
        if len(cells) != width:
            if extra := next(filter(None, cells[width:]), None):
                raise CxrflowError(
                    f"{path}, line {number}: {extra!r} lies beyond the header's {width} columns. "
                    "Quote values that contain the separator, and give every column a header."
                )
            cells = (cells + [""] * width)[:width]
        # Files joined end to end repeat their header.
        if cells != header:
            rows.append(cells)
            numbers.append(number)
    if not rows:
        raise CxrflowError(f"{path} has no rows. It needs a header, then a row for each image.")
    return TextTable(path, header, rows, numbers)
