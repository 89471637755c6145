"""The lines of a text file or a sheet, each as its number and its cells."""

import csv
import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import clevercsv
from python_calamine import CalamineError, CalamineWorkbook

from xai_torch.errors import InputError, listing
from xai_torch.io.tables.options import Reading

Line: TypeAlias = tuple[int, list[str]]

PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
HEAD_LINES = 100
_SAMPLE_CHARACTERS = 50_000


@contextmanager
def reading_of(path: Path, role: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {role} {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        encoding = str(getattr(error, "encoding", "valid")).upper()
        raise InputError(
            f"The {role} {path} is not {encoding} text. Save it as UTF-8{remedy}."
        ) from error


def read_text(path: Path, role: str) -> str:
    with reading_of(path, role):
        return path.read_text(encoding="utf-8-sig")


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise InputError("Parquet files need pyarrow. Install it with `pip install pyarrow`.")


@contextmanager
def parquet_file(path: Path) -> Iterator[BinaryIO]:
    require_pyarrow()
    try:
        with reading_of(path, "table"), path.open("rb") as file:
            yield file
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path} is not a Parquet file that can be read: {str(error).splitlines()[0]}"
        ) from error


def lines_of(path: Path, reading: Reading, label: str) -> tuple[Iterator[Line], str]:
    """Also the separator, which is empty for a workbook."""
    if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".zst"):
        raise InputError(f"{path} is compressed. Unpack it first.")
    return (
        (sheet_lines(path, reading, label), "")
        if path.suffix.lower() in WORKBOOKS
        else text_lines(path, reading)
    )


def text_lines(path: Path, reading: Reading) -> tuple[Iterator[Line], str]:
    """Also the separator. Not `read_csv`, which fills a short line with gaps and so hides a lost separator."""
    lines = _decoded(path, reading.encoding)
    skipped = sum(1 for _ in islice(lines, reading.skip or 0))
    head = list(islice(lines, HEAD_LINES))
    sample = "".join(head)[:_SAMPLE_CHARACTERS]
    if "\0" in sample:
        raise InputError(
            f"{path} holds NUL bytes, so it is not plain text. If it is UTF-16, pass --encoding utf-16."
        )
    if not sample.strip():
        raise InputError(f"{path} is empty.")
    separator = reading.delimiter or getattr(
        clevercsv.Detector().detect(sample, list(",;\t|")), "delimiter", ""
    )
    if not separator:
        raise InputError(
            f"Cannot tell what separates the columns of {path}. Say it with --separator."
        )
    return _records(chain(head, lines), separator, reading.quotes, skipped, path), separator


def sheet_lines(path: Path, reading: Reading, label: str) -> Iterator[Line]:
    try:
        with (
            reading_of(path, "table"),
            path.open("rb") as file,
            CalamineWorkbook.from_filelike(file) as book,
        ):
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"{path} is not a workbook that can be read: {error}.") from error
    names = [name for name, sheet in sheets.items() if sheet.height]
    if reading.sheet is not None:
        names = [name for name in sheets if name.casefold() == reading.sheet.casefold()]
    elif len(names) > 1:
        heads = {name: chain(*sheets[name].to_python(nrows=HEAD_LINES)) for name in names}
        names = [
            name
            for name in names
            if label.casefold() in (str(cell).strip().casefold() for cell in heads[name])
        ]
    if len(names) != 1:
        raise InputError(
            f"Say which sheet of {path} holds the table, with --sheet. Sheets: {listing(sheets)}."
        )
    sheet = sheets[names[0]]
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column holds for each of its rows.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right < len(rows[0]) else ():
            row[left] = rows[top][left]
    return (
        (number, list(map(_cell_text, row)))
        for number, row in islice(enumerate(rows, 1), reading.skip, None)
    )


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    remedy = ", or name its own as in --encoding cp1252 or --encoding utf-16"
    try:
        with reading_of(path, "table", remedy), path.open(encoding=encoding) as file:
            yield from file
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding.") from error


def _records(
    lines: Iterator[str], separator: str, quotes: bool | None, skipped: int, path: Path
) -> Iterator[Line]:
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader, start = (
        csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting),
        skipped + 1,
    )
    width = 0
    try:
        for record in reader:
            end = skipped + reader.line_num
            if (
                end > start
                and quotes is None
                and _holds_rows(record, separator, max(width, len(record)))
            ):
                raise InputError(
                    f"A quote in line {start} of {path} runs to line {end}, over what look like rows. Pass --quotes "
                    "false if quotes are ordinary characters there, or --quotes true if this is one cell."
                )
            yield start, record
            start, width = end + 1, len(record) or width
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read at line {start}: {error}. Is a quote left open? See --quotes."
        ) from error


def _holds_rows(record: list[str], separator: str, width: int) -> bool:
    """Whether a cell has, for each of its line ends, as many separators as a row, and those that its own row lacks."""
    lacking = width - len(record)
    return any(
        cell.count(separator) == cell.rstrip("\n").count("\n") * (width - 1) + lacking > 2
        for cell in record
    )


def _cell_text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if not isinstance(cell, float):
        return str(cell)
    # A fourth decimal shows that the point in 1.234 groups no thousands.
    return str(int(cell)) if cell.is_integer() else repr(cell) + "0" * (repr(cell)[-4:-3] == ".")
