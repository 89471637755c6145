"""The lines of a text file or a sheet, and where its table starts among them.

CleverCSV finds the delimiter, Python's `csv` splits the text, and calamine reads workbooks.
"""

import csv
import datetime
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import clevercsv
from python_calamine import CalamineError, CalamineWorkbook

from xai_torch.data.inference import MAX_COLUMNS
from xai_torch.errors import InputError, listing
from xai_torch.io.files import reading_of
from xai_torch.io.tables.options import Reading

HEAD_LINES = 100
PLAIN_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SAMPLE_CHARACTERS = 50_000

Line = tuple[int, list[str]]
"""Its number in the file, and its cells."""


class Start(NamedTuple):
    """The table's first line, how many lines of text stand above it, and all from its first row."""

    number: int
    cells: list[str]
    lines_above: int
    rows: Iterator[Line]


def read_lines(path: Path, reading: Reading, label: str) -> tuple[Iterator[Line], str]:
    """Also the delimiter, which is empty for a workbook."""
    if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".zst"):
        raise InputError(f"{path} is compressed. Unpack it first.")
    if path.suffix.lower() in _WORKBOOKS:
        return islice(_sheet_lines(path, reading.sheet, label), reading.skip, None), ""
    lines = _decoded(path, reading.encoding)
    skipped = sum(1 for _ in islice(lines, reading.skip or 0))
    head = list(islice(lines, HEAD_LINES))
    sample = "".join(head)[:_SAMPLE_CHARACTERS]
    if "\0" in sample:
        raise InputError(
            f"{path} holds NUL bytes, so it is not plain text. If it is UTF-16, pass "
            "--encoding utf-16."
        )
    if not sample.strip():
        raise InputError(f"{path} is empty.")
    delimiter = reading.delimiter
    if delimiter is None:
        delimiter = getattr(clevercsv.Detector().detect(sample, list(",;\t|")), "delimiter", "")
    if not delimiter:
        raise InputError(
            f"Cannot tell what separates the columns of {path}. Say it with --separator."
        )
    return _records(chain(head, lines), delimiter, reading.quotes, skipped, path), delimiter


def find_start(lines: Iterator[Line], path: Path, reading: Reading, label: str) -> Start:
    """The header is below any title. `label`, the name of a column, helps to find it."""
    seen: list[Line] = []
    head: list[Line] = []
    for number, cells in lines:
        seen.append((number, cells))
        if not is_blank(cells):
            head.append((number, [cell.strip() for cell in cells]))
        if len(head) == HEAD_LINES:
            break
    if not head:
        raise InputError(f"{path} is empty.")
    label = label.strip().casefold()
    start = 0 if reading.skip is not None else _first_line(head, label)
    number, first = head[start]
    below = [cells for _, cells in head[start + 1 :]]
    if len(first) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(first):,} columns, and the limit is {MAX_COLUMNS:,}.")
    if reading.header is None and _looks_like_data(first, below, label):
        raise InputError(
            f"{path} seems to have no header: line {number} reads {shown(first)}. Pass --header "
            "false to name the columns x0, x1 and so on, or --header true if these are their names."
        )
    has_header = reading.header is not False
    if (
        has_header
        and first[-1]
        and {len(cells) for cells in below if cells[-1]} == {len(first) + 1}
    ):
        raise InputError(
            f"The rows of {path} have one cell more than its header. If the first holds row names, "
            "as R's write.table saves them, begin the header with a separator. Otherwise add the "
            "name that it lacks."
        )
    rows = [line for line in seen if line[0] >= number + has_header]
    return Start(number, first, start, chain(rows, lines))


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip().strip("\x1a")


def shown(cells: list[str]) -> str:
    return repr(listing(filter(None, cells), 6)[:80])


def _first_line(head: list[Line], label: str) -> int:
    """The header holds the label, or else is the first line that is nearly as full as any."""
    filled = [sum(map(bool, cells)) for _, cells in head]
    full = [i for i, count in enumerate(filled) if 2 * count > max(filled)]
    labelled = [i for i in full if label and label in map(str.casefold, head[i][1])]
    if labelled:
        # A line such as "Label,risk" in a title block is less full than the header below it.
        return max(labelled, key=filled.__getitem__)
    return next(i for i in full if 4 * filled[i] >= 3 * max(filled))


def _looks_like_data(first: list[str], below: list[list[str]], label: str) -> bool:
    """Whether half of a line's cells are numbers, or occur again in their columns."""
    values = {
        (j, cell) for cells in below if cells != first for j, cell in enumerate(cells) if cell
    }
    like_data = [
        cell for j, cell in enumerate(first) if PLAIN_NUMBER.fullmatch(cell) or (j, cell) in values
    ]
    names = {cell.casefold() for cell in set(first).difference(like_data)}
    return label not in names and 2 * len(like_data) >= sum(map(bool, first))


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    remedy = ", or name its own as in --encoding cp1252 or --encoding utf-16"
    try:
        with reading_of(path, "table", remedy), path.open(encoding=encoding) as file:
            yield from file
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding.") from error


def _records(
    lines: Iterator[str], delimiter: str, quotes: bool | None, skipped: int, path: Path
) -> Iterator[Line]:
    """Not by `read_csv`, which pads a short line and so hides a lost delimiter."""
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    start = skipped + 1
    width = 0
    try:
        for record in reader:
            end = skipped + reader.line_num
            if end > start and quotes is None and _holds_rows(record, delimiter, width):
                raise InputError(
                    f"A quote in line {start} of {path} runs to line {end}, over what look like "
                    "rows. Pass --quotes false if quotes are ordinary characters there, or "
                    "--quotes true if this is one cell."
                )
            yield start, record
            start = end + 1
            width = len(record) or width
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read at line {start}: {error}. Is a quote left open? See --quotes."
        ) from error


def _holds_rows(record: list[str], delimiter: str, width: int) -> bool:
    """Whether a cell has a row's delimiters for each line end, and those that its own row lacks."""
    width = max(width, len(record))
    lacking = width - len(record)
    return any(
        cell.count(delimiter) == cell.rstrip("\n").count("\n") * (width - 1) + lacking > 2
        for cell in record
    )


def _sheet_lines(path: Path, wanted: str | None, label: str) -> Iterator[Line]:
    try:
        with (
            reading_of(path, "table"),
            path.open("rb") as file,
            CalamineWorkbook.from_filelike(file) as book,
        ):
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"{path} is not a workbook that can be read: {error}.") from error
    chosen = [sheet for sheet in sheets.values() if sheet.height]
    if wanted is not None:
        chosen = [sheet for name, sheet in sheets.items() if name.casefold() == wanted.casefold()]
    elif len(chosen) > 1:
        chosen = [sheet for sheet in chosen if _mentions(sheet.to_python(nrows=HEAD_LINES), label)]
    if len(chosen) != 1:
        raise InputError(
            f"Say which sheet of {path} holds the table, with --sheet. Sheets: {listing(sheets)}."
        )
    rows = chosen[0].to_python(skip_empty_area=False)
    # A cell that is merged down a column holds for each of its rows.
    for (top, left), (bottom, right) in chosen[0].merged_cell_ranges or ():
        if left == right < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(rows, 1))


def _mentions(rows: list[list[Any]], label: str) -> bool:
    return any(str(cell).strip().casefold() == label.casefold() for cell in chain(*rows))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = str(cell)
    # A fourth decimal shows that the point in 1.234 groups no thousands.
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text
