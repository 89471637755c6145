"""Finds the table among a file's lines: below any title, and above any footnote."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.inference import MAX_COLUMNS
from xai_torch.data.layouts import require_distinct
from xai_torch.errors import InputError, listing
from xai_torch.io.tables.cells import GAPS
from xai_torch.io.tables.options import Reading
from xai_torch.io.tables.sources import HEAD_LINES, Line
from xai_torch.wording import counted

_BLOCK_CELLS = 2**18
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)
_TEXT = np.dtypes.StringDType()


@dataclass(frozen=True)
class Grid:
    """Each named column's cells as text without padding, and the line on which each row starts."""

    columns: dict[str, NDArray[Any]]
    lines: NDArray[np.int64]
    notes: list[str]


class Start(NamedTuple):
    """The table's first line, and those that are not blank from its first row on."""

    first: Line
    rest: Iterator[Line]
    notes: list[str]


def find_start(
    source: Iterator[Line], path: Path, reading: Reading, label: str, keeps_gaps: bool = False
) -> Start:
    """With `keeps_gaps`, a line of separators alone is a row."""
    lines = (
        line
        for line in dropwhile(is_blank, source)
        if not is_blank(line) or (keeps_gaps and len(line[1]) > 1)
    )
    padded = list(islice(lines, HEAD_LINES))
    head = [(number, [cell.strip() for cell in cells]) for number, cells in padded]
    if not head:
        raise InputError(f"{path} is empty.")
    start = 0 if reading.skip is not None else _first_line(head, label)
    first = head[start][1]
    if len(first) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(first):,} columns, and the limit is {MAX_COLUMNS:,}.")
    has_header = reading.header is not False
    if reading.header is None:
        _require_header(head[start:], label, path)
    if (
        has_header
        and first[-1]
        and {len(cells) for _, cells in head[start + 1 :] if cells[-1]} == {len(first) + 1}
    ):
        raise InputError(
            f"The rows of {path} have one cell more than its header. If the first holds row names, as R's write.table "
            "saves them, begin the header with a separator. Otherwise add the name that it lacks."
        )
    # No note quotes the file: a report is passed on, and these lines may name someone.
    notes = (
        [
            f"{counted(start, 'line')} left out above the table, which starts in line {head[start][0]}."
        ]
        if start
        else []
    )
    return Start(head[start], chain(padded[start + has_header :], lines), notes)


def is_blank(line: Line) -> bool:
    return not "".join(line[1]).strip(" \t\x1a\xa0")


def column_name(cell: str, position: int) -> str:
    """pandas gives these names too, so a model that was fitted on its frame finds them."""
    return re.sub(r"\s*\n\s*", " ", cell) or f"Unnamed: {position}"


def find_grid(source: Iterator[Line], path: Path, reading: Reading, label: str) -> Grid:
    (number, first), rest, notes = find_start(source, path, reading, label)
    has_header, (cells, numbers, lengths) = (
        reading.header is not False,
        _cells(rest, (number, first), path),
    )

    is_row = np.arange(len(cells)) < _end(cells, reading.footer)
    if not is_row.all():
        below = numbers[~is_row]
        notes.append(
            f"{counted(len(below), 'line')} left out below the table, from line {below[0]} on."
        )
    if has_header and (repeats := is_row & (cells == np.array(first, _TEXT)).all(1)).any():
        notes.append(f"{counted(int(repeats.sum()), 'line')} that repeat the header left out.")
        is_row &= ~repeats
    if has_header and _starts_with_units(cells):
        notes.append(f"Line {numbers[0]} left out as a row of units.")
        is_row[0] = False
    if not is_row.any():
        raise InputError(f"{path} has a header but no rows.")
    named = max(j for j, cell in enumerate(first) if cell) + 1
    if not reading.ragged and (is_short := is_row & (lengths < named)).any():
        raise InputError(
            f"{path} has {lengths[is_short][0]} cells in line {numbers[is_short][0]}, but {named} in its header. "
            "Mend the line, or pass --ragged true if only empty cells at its end are left out."
        )

    rows = slice(None) if is_row.all() else is_row
    used = [
        j for j in range(len(first)) if (has_header and first[j]) or (cells[rows, j] != "").any()
    ]
    names = [column_name(first[j], j) if has_header else f"x{i}" for i, j in enumerate(used)]
    require_distinct(names)
    grid = Grid(
        {name: cells[rows, j] for name, j in zip(names, used, strict=True)}, numbers[rows], notes
    )
    if reading.footer is None:
        _refuse_named_total(grid, path)
    return grid


def totals_error(path: Path, line: int, sign: str) -> InputError:
    return InputError(
        f"Line {line} of {path} looks like a row of totals: {sign}. "
        "Leave it out with --footer, the number of last rows to skip, or keep it with --footer 0."
    )


def _first_line(head: list[Line], label: str) -> int:
    """The header holds the label, or else is the first line that is nearly as full as any."""
    filled = [sum(map(bool, cells)) for _, cells in head]
    full = [i for i, count in enumerate(filled) if 2 * count > max(filled)]
    labelled = [i for i in full if label.strip().casefold() in map(str.casefold, head[i][1])]
    # A line such as "Label,risk" in a title block is less full than the header right below it.
    labelled = [i for i in labelled if not any(filled[j] > filled[i] for j in labelled)]
    return labelled[0] if labelled else next(i for i in full if 4 * filled[i] >= 3 * max(filled))


def _require_header(head: list[Line], label: str, path: Path) -> None:
    (number, first), below = head[0], [cells for _, cells in head[1:]]
    like_data = [
        cell
        for j, cell in enumerate(first)
        if _NUMBER.fullmatch(cell)
        or (cell and any(cells[j : j + 1] == [cell] for cells in below if cells != first))
    ]
    names_label = label.strip().casefold() in (
        cell.casefold() for cell in first if cell not in like_data
    )
    if not names_label and 2 * len(like_data) >= sum(map(bool, first)):
        raise InputError(
            f"{path} seems to have no header: line {number} reads {_shown(first)}. Pass --header false to name the "
            "columns x0, x1 and so on, or --header true if these are their names."
        )


def _cells(
    lines: Iterator[Line], first: Line, path: Path
) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
    """`[rows, columns]` of text, and each row's line and own length. Only a block is ever held as Python strings."""
    width = len(first[1])
    blocks, places = [np.empty((0, width), _TEXT)], [np.empty((0, 2), np.int64)]
    while block := list(islice(lines, max(1, _BLOCK_CELLS // width))):
        for number, cells in block:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise InputError(
                    f"{path} has {len(cells)} cells in line {number}, but {width} in line {first[0]}, its header: "
                    f"{_shown(first[1])}. Quote cells that hold the separator, or set --separator or --skip."
                )
        blocks.append(
            np.strings.strip(
                np.array([(cells + [""] * width)[:width] for _, cells in block], _TEXT)
            )
        )
        places.append(np.array([(number, len(cells)) for number, cells in block]))
    numbers, lengths = np.concatenate(places).T
    return np.concatenate(blocks), numbers, lengths


def _starts_with_units(cells: NDArray[Any]) -> bool:
    """Whether the first row has words, and no number, above the columns of numbers."""
    columns = [column for column in cells[:HEAD_LINES].T.tolist() if any(column[1:])]
    units = [
        own[0]
        for own in columns
        if all(_NUMBER.fullmatch(cell) or cell in GAPS for cell in own[1:])
    ]
    return (
        len(units) > 1
        and not GAPS.issuperset(units)
        and not any(unit.strip("$€£% ")[:1].isdigit() or _NUMBER.fullmatch(unit) for unit in units)
    )


def _end(cells: NDArray[Any], footer: int | None) -> int:
    """The number of rows above the last ones that hold a single remark, and above `footer` more."""
    end = len(cells)
    while footer != 0 and end and (cells[end - 1] != "").sum() == 1:
        remark = "".join(cells[end - 1].tolist())
        # A value of its column is a row with gaps, not a remark.
        if _NUMBER.fullmatch(remark) or (cells[: end - 1] == remark).any():
            break
        end -= 1
    return end - (footer or 0)


def _refuse_named_total(grid: Grid, path: Path) -> None:
    for name, cells in grid.columns.items():
        if _TOTAL.fullmatch(cells[-1]) and (cells == cells[-1]).sum() == 1:
            raise totals_error(path, grid.lines[-1], f"its {name} is {cells[-1]!r}")


def _shown(cells: Any) -> str:
    return repr(listing((cell for cell in cells if cell), 6)[:80])
