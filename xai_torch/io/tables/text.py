"""A text file as lines of cells.

Python decodes and splits it, CleverCSV finds its delimiter, and `aligned` its aligned columns.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median_low
from typing import Any

import clevercsv

from xai_torch.errors import InputError
from xai_torch.io.files import reading_of
from xai_torch.io.tables import Reading
from xai_torch.io.tables.aligned import aligned_cells

HEAD_LINES = 100
_SAMPLE_CHARACTERS = 50_000
_GAP = re.compile(r"\S  +\S")

Line = tuple[int, list[str]]
"""Its number in the file, and its cells."""


def text_lines(path: Path, reading: Reading) -> tuple[Iterator[Line], str]:
    """Also the delimiter."""
    texts: Iterator[str] = islice(_decoded(path, reading.encoding), reading.skip, None)
    head = list(islice(texts, HEAD_LINES))
    delimiter, texts = reading.delimiter or _delimiter(head, path), chain(head, texts)
    if delimiter != " ":
        return _records(texts, delimiter, reading, path), delimiter
    if len(set(_widths(head, " "))) > 1 or _hides_spaces(head, path, reading):
        # Some cells hold a space, or are blank.
        lines = list(texts)
        cells = _unquoted_cells(lines, path)
        if cells is not None:
            return enumerate(cells, 1 + (reading.skip or 0)), delimiter
        texts = iter(lines)
    return _records(map(_spaced, texts), delimiter, reading, path), delimiter


def _hides_spaces(head: list[str], path: Path, reading: Reading) -> bool:
    """Whether printed lines with as many words each have a space in a name, or in a later cell."""
    if len({len(line.rstrip("\n")) for line in head}) > 1:
        return False
    words = head[0].split()
    cells = aligned_cells(head, len(words), path)
    if cells is not None and cells[0] != words:
        return True
    lines = islice(_decoded(path, reading.encoding), reading.skip, None)
    return any(len(line.split()) not in (0, len(words)) for line in lines)


def _unquoted_cells(lines: list[str], path: Path) -> list[list[str]] | None:
    """Those between wide gaps, or else in aligned columns. None if neither parts the lines."""
    head = lines[:HEAD_LINES]
    widths = _widths(head, " ")
    by_gaps = list(map(_between_gaps, lines))
    counts = [len(cells) for cells in by_gaps if any(cells)]
    has_gaps = len(set(counts[: len(widths)])) == 1 and counts[0] >= max(2, min(widths))
    cells: list[list[str]] | None = by_gaps
    if not has_gaps or len(set(counts)) > 1:
        # A title or a footnote says nothing of the number of columns.
        least = min(widths[len(widths) // 4 : 3 * len(widths) // 4 + 1])
        cells = aligned_cells(lines, least, path) or (by_gaps if has_gaps else None)
    first_cells = chain(*(cells or [])[:HEAD_LINES])
    return None if any(cell.startswith('"') for cell in first_cells) else cells


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    remedy = ", or name its own as in --encoding cp1252 or --encoding utf-16"
    try:
        with reading_of(path, "table", remedy), path.open(encoding=encoding) as file:
            yield from file
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding.") from error


def _delimiter(head: list[str], path: Path) -> str:
    sample = "".join(head)[:_SAMPLE_CHARACTERS]
    if not sample.strip():
        raise InputError(f"{path} is empty.")
    try:
        dialect = clevercsv.Detector().detect(sample, list(",;\t|"))
    except clevercsv.Error as error:
        raise InputError(f"{path} is not plain text: {error}. See --encoding.") from error
    found, spaced = str(dialect.delimiter) if dialect else "", _widths(head, " ")
    if found:
        # Decimal commas, or a tab among the spaces, look like a delimiter too. Spaces win if they
        # give more columns, and are either aligned or the only ones to part all lines alike.
        widths = _widths(head, found)
        has_gap = [bool(_GAP.search(line.split(found)[0])) for line in head if line.strip()]
        is_even, is_uneven = len(set(spaced)) == 1, len(set(widths)) > 1
        is_better = all(has_gap) or (is_uneven and (is_even or bool(median_low(has_gap))))
        # Printed lines are equally long, and a delimiter would part those alike.
        length = median_low(map(len, head))
        printed = [line for line in head if len(line) == length]
        is_better |= len(printed) > 0.9 * len(widths) and len(set(_widths(printed, found))) > 1
        return " " if is_better and median_low(spaced) > median_low(widths) else found
    if median_low(spaced) < 2:
        raise InputError(f"Cannot tell what separates the columns of {path}. Pass --separator.")
    return " "


def _widths(lines: Iterable[str], delimiter: str) -> list[int]:
    """The number of cells in each line that is not blank."""
    texts = (_spaced(line) if delimiter == " " else line for line in lines if line.strip())
    return [
        len(
            next(
                csv.reader([text[:_SAMPLE_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
            )
        )
        for text in texts
    ]


def _spaced(line: str) -> str:
    """Tabs count as spaces, and `numpy.savetxt` writes its header as a comment."""
    return line.replace("\t", " ").strip().removeprefix("# ") + "\n"


def _between_gaps(line: str) -> list[str]:
    return re.split(r" *\t *|  +", line.strip())


def _records(texts: Iterator[str], delimiter: str, reading: Reading, path: Path) -> Iterator[Line]:
    """Not by `read_csv`, which pads a short line and so hides a lost delimiter."""
    quoting: Any = csv.QUOTE_NONE if reading.quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    skipped = reading.skip or 0
    start = skipped + 1
    width = 0
    try:
        for record in reader:
            end = skipped + reader.line_num
            if end > start and reading.quotes is None and _holds_rows(record, delimiter, width):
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
