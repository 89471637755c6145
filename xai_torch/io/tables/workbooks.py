"""The sheet of a workbook that holds the table, as lines of text."""

import datetime
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, iterparse
from zipfile import ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from xai_torch.data.inference import MAX_COLUMNS
from xai_torch.errors import InputError, listing
from xai_torch.io.files import reading_of
from xai_torch.io.tables.spellings import name_key
from xai_torch.io.tables.text import HEAD_LINES, Line

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

# The row and the column of a merged cell's first corner, and those of its last.
Merge = tuple[tuple[int, int], tuple[int, int]]


def sheet_lines(path: Path, wanted: str | None, label: str) -> Iterator[Line]:
    """Those of the `wanted` sheet, or else of the only one that has cells or names the label."""
    # The library refuses to look for merged cells in this one format.
    is_ods = path.suffix.lower() == ".ods"
    try:
        with reading_of(path, "table"), path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
            read = partial(book.get_sheet_by_name, load_merged_cells=not is_ods)
            sheet = _chosen(path, {name: read(name) for name in book.sheet_names}, wanted, label)
            merges = _ods_merges(path, sheet.name) if is_ods else sheet.merged_cell_ranges
    except (CalamineError, ParseError) as error:
        raise InputError(f"{path} is not a workbook that can be read: {error}.") from error
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column holds for each of its rows.
    for (top, left), (bottom, right) in merges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left == right < len(row):
                row[left] = rows[top][left]
    return ((number, list(map(_cell_text, row))) for number, row in enumerate(rows, 1))


def _chosen(
    path: Path, sheets: dict[str, CalamineSheet], wanted: str | None, label: str
) -> CalamineSheet:
    chosen = [sheet for sheet in sheets.values() if sheet.height]
    if wanted is not None:
        chosen = [sheet for name, sheet in sheets.items() if name.casefold() == wanted.casefold()]
    elif len(chosen) > 1:
        chosen = [sheet for sheet in chosen if _mentions(sheet.to_python(nrows=HEAD_LINES), label)]
    if len(chosen) != 1:
        raise InputError(
            f"Say which sheet of {path} holds the table, with --sheet. Sheets: {listing(sheets)}."
        )
    return chosen[0]


def _ods_merges(path: Path, sheet: str) -> list[Merge]:
    merges: list[Merge] = []
    top = 0
    with ZipFile(path) as book, book.open("content.xml") as content:
        for _, element in iterparse(content):
            if element.tag == f"{_TABLE}table":
                if element.get(f"{_TABLE}name") == sheet:
                    break
                merges, top = [], 0
            elif element.tag == f"{_TABLE}table-row":
                merges += _merges_down_from(element, top)
                top += _count(element, "rows-repeated")
                element.clear()
    return merges


def _merges_down_from(row: Element, top: int) -> Iterator[Merge]:
    left = 0
    for cell in row:
        height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
        repeats = _count(cell, "columns-repeated")
        if height > 1:
            for j in range(left, left + min(repeats, MAX_COLUMNS)):
                yield (top, j), (top + height - 1, j + width - 1)
        left += repeats


def _count(element: Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))


def _mentions(rows: list[list[Any]], label: str) -> bool:
    return any(name_key(str(cell)) == label for cell in chain(*rows))


def _cell_text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    text = str(cell)
    # A fourth decimal shows that the point in 1.234 groups no thousands.
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text
