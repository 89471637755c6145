"""A text file as lines of cells.

Python decodes and splits it, CleverCSV finds its delimiter, and pandas its aligned columns.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import median_low
from typing import Any

import clevercsv
import pandas as pd

from xai_torch.errors import InputError
from xai_torch.io.files import reading_of
from xai_torch.io.tables import Reading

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
    widths = _widths(head, " ")
    if len(set(widths)) > 1 and '"' not in "".join(head):
        # Some cells hold a space, or are blank.
        first, counts = (
            1 + (reading.skip or 0),
            {len(_between_gaps(line)) for line in head if line.strip()},
        )
        if len(counts) == 1 and min(counts) >= max(2, min(widths)):
            return enumerate(map(_between_gaps, texts), first), delimiter
        lines = list(texts)
        # A title or a footnote says nothing of the number of columns.
        cells = _by_position(lines, min(widths[len(widths) // 4 : 3 * len(widths) // 4 + 1]))
        if cells is not None:
            return enumerate(cells, first), delimiter
        texts = iter(lines)
    return _records(map(_spaced, texts), delimiter, reading, path), delimiter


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
        is_better = all(has_gap) or (is_uneven and (is_even or median_low(has_gap)))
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


def _by_position(lines: list[str], least: int) -> list[list[str]] | None:
    """Cells between the places that are blank in all lines, if there are so many."""
    text = io.StringIO("".join(line.expandtabs() for line in lines))
    options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False}
    frame = pd.read_fwf(text, header=None, dtype=str, infer_nrows=len(lines), **options)
    return frame.fillna("").to_numpy().tolist() if frame.shape[1] >= max(2, least) else None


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
