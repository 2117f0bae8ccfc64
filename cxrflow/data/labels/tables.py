"""Read a CSV, TSV, Parquet or Excel file as a header and columns of text."""

import csv
import datetime
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cxrflow.data.sources.names import EXTENSION, has_extension
from cxrflow.errors import CxrflowError

MAX_BYTES = 256 << 20
_HEADER_WITHIN, _ROWS_AT_ONCE = 50, 10_000
_DELIMITERS = ",\t;|"
_GZIP, _PARQUET, _ZIP, _OLD_WORKBOOK = b"\x1f\x8b", b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls")
_IMAGE_NAME = re.compile(rf".+{EXTENSION}")
_AROUND_A_NAME = re.compile(rf"(?:(.*?)\s+)??(\S+{EXTENSION})(?:\s+(.*))?")

# How many of the columns that the caller is after a row would name, were it the header.
HeaderScore = Callable[[Sequence[str]], int]
_Line = tuple[int, list[str]]


@dataclass(frozen=True, eq=False)
class TextTable:
    """Cells without outer spaces; `lines` are the numbers of the rows in the file."""

    path: Path
    header: list[str]
    columns: list[pa.Array]
    lines: np.ndarray
    has_header: bool = True
    """Otherwise the columns are called `column 1`, `column 2` and so on."""

    def __len__(self) -> int:
        return len(self.lines)

    def distinct(self, at: int) -> list[str]:
        return list(pc.unique(self.columns[at]).to_pylist())

    def filled(self, at: int) -> pa.Array:
        """A column with null for each empty cell."""
        return pc.if_else(pc.equal(self.columns[at], ""), None, self.columns[at])

    def is_filled(self, at: int) -> bool:
        return bool(pc.any(pc.not_equal(self.columns[at], "")).as_py())

    def names_images(self, at: int) -> bool:
        return bool(2 * has_extension(self.columns[at]).true_count > len(self))


def read_table(path: Path, score: HeaderScore) -> TextTable:
    """Read a table, telling its format from its content and its header row by `score`."""
    data = _read_bytes(path)
    if data.startswith(_PARQUET):
        return _table(path, iter(_parquet_lines(path, data)))
    if data.startswith((_ZIP, _OLD_WORKBOOK)):
        lines = iter(_workbook_lines(path, data, score))
    else:
        lines = _delimited_lines(path, _decode(path, data), score)
    start = list(islice(_filled(lines), _HEADER_WITHIN))
    first = next((at for at, (_, cells) in enumerate(start) if _names_an_image(cells)), None)
    at = _find_header(start[:first], score)[1]
    # Above a list with no header there may be a title, which has only its first cell.
    if first is None or (first and (any(start[at][1][1:]) or not any(start[first][1][1:]))):
        return _table(path, chain(start[at:], lines))
    rows = [*start[first:], *lines]
    header = [f"column {at + 1}" for at in range(max(len(cells) for _, cells in rows))]
    return _table(path, chain([(0, header)], rows), has_header=False)


def _names_an_image(cells: Iterable[str]) -> bool:
    return any(map(_IMAGE_NAME.fullmatch, cells))


def read_list(path: Path) -> list[tuple[int, str]]:
    """The (line number, text) of each line of a text file that is not blank."""
    lines = enumerate(_decode(path, _read_bytes(path)).splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            data = stream.read(MAX_BYTES + 1)
        if data.startswith(_ZIP) and len(data) <= MAX_BYTES:
            data = _unzipped(path, data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CxrflowError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise CxrflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise CxrflowError(
            f"{path} holds more than {MAX_BYTES >> 20} MiB. Keep only the columns that you need."
        )
    return data


def _unzipped(path: Path, data: bytes) -> bytes:
    """The one table in a zip file. A workbook is a zip file too, and stays as it is."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            if {"[Content_Types].xml", "mimetype"}.intersection(names):
                return data
            shown = [name for name in names if not name.rpartition("/")[2].startswith(".")]
            tables = [name for name in shown if name.lower().endswith(_TABLE_SUFFIXES)]
            tables = [name for name in tables if "readme" not in name.lower()]
            if len(tables) != 1:
                raise CxrflowError(
                    f"{path} holds {len(tables)} tables ({', '.join((tables or shown)[:5])}), and "
                    "one is expected. Unpack it, and give each table with its own --labels."
                )
            with archive.open(tables[0]) as member:
                return member.read(MAX_BYTES + 1)
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError, zlib.error) as error:
        raise CxrflowError(
            f"{path} cannot be read as a workbook or zip file ({error}). Copy it again, or "
            "unpack it if it has a password."
        ) from None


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


def _delimited_lines(path: Path, text: str, score: HeaderScore) -> Iterator[_Line]:
    sample = text[: csv.field_size_limit()]
    starts = {
        sign: list(islice(_filled(_parse(path, sample, sign, strict=False)), _HEADER_WITHIN))
        for sign in _DELIMITERS
    }

    def merit(sign: str) -> tuple[int, tuple[int, int]]:
        lines = starts[sign]
        apart = sum(len(cells) > 1 and _names_an_image(cells) for _, cells in lines)
        return 2 * apart >= len(lines), _find_header(lines, score)[0]

    sign = max(_DELIMITERS, key=merit)
    first = [line.split() for line in sample.splitlines()[:_HEADER_WITHIN] if line.strip()]
    spaced = sum(len(words) > 1 and _names_an_image(words) for words in first)
    whole = sum(_names_an_image(cells) for _, cells in starts[sign])
    # A list of `label name.png` reads as one name with a space, as well as it does as two columns.
    if 2 * spaced >= len(first) > 0 and (merit(sign)[1][1] == 1 or 2 * whole < spaced):
        return _spaced_lines(text)
    return _parse(path, text, sign, strict=True)


def _spaced_lines(text: str) -> Iterator[_Line]:
    """Columns apart by spaces. All before the file's name is one, since an id may hold a space."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    found = [(n, line, _AROUND_A_NAME.fullmatch(line)) for n, line in lines if line[:1] not in "#"]
    leads = any(match and match[1] for _, _, match in found)
    for number, line, match in found:
        if match and found[0][2]:
            yield number, [*[match[1] or ""] * leads, match[2], *(match[3] or "").split()]
        else:
            yield number, line.split()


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


def _table(path: Path, lines: Iterator[_Line], has_header: bool = True) -> TextTable:
    header = next(lines, (0, list[str]()))[1]
    width, blocks, numbers = len(header), [], []
    while width and (block := list(islice(lines, _ROWS_AT_ONCE))):
        for number, cells in block:
            if len(cells) != width:
                if extra := next(filter(None, map(str.strip, cells[width:])), None):
                    raise CxrflowError(
                        f"{path}, line {number}: {extra!r} lies beyond the header's {width} "
                        "columns. Quote values that contain the separator, and give every column "
                        "a header."
                    )
                cells[:] = (cells + [""] * width)[:width]
        rows = pa.array([cells for _, cells in block], pa.list_(pa.string()))
        blocks.append(pc.utf8_trim_whitespace(rows.flatten()))
        numbers += [number for number, _ in block]
    texts = pa.chunked_array(blocks, pa.string()).combine_chunks()
    columns = [texts.take(np.arange(at, len(texts), width)) for at in range(width)]
    # Files joined end to end repeat their header.
    kept = np.any([pc.not_equal(c, name) for c, name in zip(columns, header, strict=True)], axis=0)
    kept &= np.any([pc.not_equal(column, "") for column in columns], axis=0)
    if not kept.any():
        raise CxrflowError(f"{path} has no rows. It needs a header, then a row for each image.")
    columns = [column.filter(kept) for column in columns]
    return TextTable(path, header, columns, np.array(numbers)[kept], has_header)
