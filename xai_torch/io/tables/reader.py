"""A CSV, TSV, workbook or Parquet file: read whole, or a chunk of rows at a time.

`text` splits a text file, `workbooks` a sheet, and pyarrow reads Parquet. What is left is to
find the table among the lines that people put around it.
"""

import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import dropwhile, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import LARGE
from xai_torch.data.frames import plain_column
from xai_torch.data.inference import MAX_COLUMNS
from xai_torch.data.layouts import require_distinct
from xai_torch.errors import InputError, listing
from xai_torch.io.files import reading_of
from xai_torch.io.tables import Reading
from xai_torch.io.tables.spellings import INFINITE, MISSING, TEXT, name_key
from xai_torch.io.tables.text import HEAD_LINES, Line, text_lines
from xai_torch.io.tables.workbooks import WORKBOOKS, sheet_lines
from xai_torch.wording import counted

_BLOCK_CELLS = 2**18
_BUFFER_BYTES = 2**20
_PLAIN_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)


class Chunk(NamedTuple):
    """Some columns of some rows.

    Attributes:
        columns: An array of text, or from Parquet a series in its own type.
        broken: For each row that has too many or too few cells, the sentence that says so.
        lines: The line on which each row starts, if the file has lines.
    """

    columns: dict[str, Any]
    broken: dict[int, str]
    lines: Sequence[int] = ()


class TextFile:
    """A text file or a sheet.

    Attributes:
        delimiter: Empty for a sheet.
        notes: What was left out. None quotes the file: a report is passed on, and such lines may
            name someone.
        categories: The columns whose levels a file lists in an order, as a module needs them.
        copies: For each column that repeats an earlier one's name, that name. Its own is the one
            that pandas would give it, and its cells must be the same.
    """

    def __init__(self, path: Path, reading: Reading, label: str) -> None:
        self.path = path
        self.reading = reading
        self.notes: list[str] = []
        self.categories: dict[str, pd.Series[Any]] = {}
        self._label = name_key(label)
        self._has_header = reading.header is not False
        lines, self.delimiter = self._lines()
        self._unread, ahead = tee(lines)
        numbered = list(islice(filter(_has_value, ahead), HEAD_LINES))
        if not numbered:
            raise InputError(f"{path} is empty.")
        head = [[cell.strip() for cell in cells] for _, cells in numbered]
        start = 0 if reading.skip is not None else _first_line(head, self._label)
        self._first_number = numbered[start][0]
        self._first = head[start]
        self._width = len(self._first)
        # A line may leave out the cells that have no name.
        self._named = max(j + 1 for j, cell in enumerate(self._first) if cell)
        self._require_header(head[:start], head[start + 1 :])
        self.names = [f"x{j}" for j in range(self._width)]
        if self._has_header:
            # pandas gives these names too, so a model that was fitted on its frame finds them.
            joined = [re.sub(r"\s*\n\s*", " ", cell) for cell in self._first]
            self.names = [name or f"Unnamed: {j}" for j, name in enumerate(joined)]
        self.copies: dict[str, str] = {}
        counts = Counter[str]()
        for j, name in enumerate(self.names):
            if counts[name]:
                self.names[j] = f"{name}.{counts[name]}"
                self.copies[self.names[j]] = name
            counts[name] += 1
        require_distinct(self.names)
        if start:
            place = f"above the table, which starts in line {self._first_number}"
            self.notes.append(f"{counted(start, 'line')} left out {place}.")

    def read(self) -> Chunk:
        """Without padding, footnotes, units, repeated headers and empty columns. Call it once."""
        unread = filter(_has_value, self._below_header(self._unread))
        blocks = [np.empty((0, self._width), TEXT)]
        numbers = array("q")
        broken: dict[int, int] = {}
        # Only a block at a time is held as Python's strings, which take far more memory.
        while block := list(islice(unread, max(1, _BLOCK_CELLS // self._width))):
            blocks.append(np.strings.strip(self._grid(block, TEXT)))
            numbers.extend(number for number, _ in block)
            broken |= {number: len(cells) for number, cells in block if self._is_broken(cells)}
        cells = np.concatenate(blocks)
        del blocks
        is_row = self._is_row(cells, np.array(numbers))
        lines = np.array(numbers)[is_row]
        if not len(lines):
            raise InputError(f"{self.path} has a header but no rows.")
        for number in np.intersect1d(lines, list(broken)).tolist():
            raise InputError(
                f"{self.path} has {broken[number]} cells in line {number}, but {self._width} in "
                f"line {self._first_number}, its header: {_shown(self._first)}. Quote cells that "
                "hold the separator, set --separator or --skip, or pass --ragged true if only "
                "empty cells at a line's end are left out."
            )
        columns: dict[str, Any] = {}
        for j, column in enumerate((cells if is_row.all() else cells[is_row]).T):
            if (self._has_header and self._first[j]) or (column != "").any():
                columns[self.names[j if self._has_header else len(columns)]] = column
        for copy, name in self.copies.items():
            differs = columns.pop(copy) != columns[name]
            if differs.any():
                raise InputError(
                    f"The column name {name!r} occurs more than once in {self.path}, with other "
                    f"cells in line {lines[differs.argmax()]}. Rename one of those columns."
                )
            self.notes.append(f"A copy of the column {name!r}, with the same cells, left out.")
        for name, column in columns.items() if self.reading.footer is None else ():
            if _TOTAL.fullmatch(column[-1]) and (column == column[-1]).sum() == 1:
                raise totals_error(self.path, lines[-1], f"its {name} is {column[-1]!r}")
        return Chunk(columns, {}, lines.tolist())

    def count(self) -> int:
        return sum(map(len, self.blocks([], 1)))

    def blocks(self, names: Sequence[str], size: int) -> Iterator[list[Line]]:
        """Rows for `chunk`, so that a process need not put together those that it skips."""
        rows = self._to_last_value()
        waiting = deque(islice(rows, self.reading.footer or 0))
        while block := list(islice(rows, size)):
            waiting.extend(block)
            yield [waiting.popleft() for _ in block]

    def chunk(self, names: Sequence[str], block: Sequence[Line] = ()) -> Chunk:
        broken = {
            row: f"It has {len(cells)} cells, but the header has {self._width}."
            for row, (_, cells) in enumerate(block)
            if self._is_broken(cells)
        }
        grid = self._grid(block, object)
        for copy, name in self.copies.items():
            pairs = grid[:, [self.names.index(name), self.names.index(copy)]].astype(TEXT)
            first, second = np.strings.strip(pairs).T
            for row in np.flatnonzero(first != second).tolist() if name in names else ():
                broken.setdefault(row, f"Its two columns named {name!r} have different cells.")
        columns = {name: grid[:, self.names.index(name)] for name in names}
        return Chunk(columns, broken, [number for number, _ in block])

    def _lines(self) -> tuple[Iterator[Line], str]:
        """Also the delimiter."""
        path, reading = self.path, self.reading
        if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz", ".zst"):
            raise InputError(f"{path} is compressed. Unpack it first.")
        if path.suffix.lower() in WORKBOOKS:
            return islice(sheet_lines(path, reading.sheet, self._label), reading.skip, None), ""
        return text_lines(path, reading)

    def _require_header(self, above: list[list[str]], below: list[list[str]]) -> None:
        path, first = self.path, self._first
        if len(first) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(first):,} columns. The limit is {MAX_COLUMNS:,}.")
        if self.reading.header is None and _looks_like_data(first, below, self._label):
            if self.delimiter == " " and above and 1 < len(above[0]) < len(first):
                raise InputError(
                    f"Cannot tell the columns of {path}: it starts with {len(above[0])} words, "
                    f"line {self._first_number} has {len(first)}, and they are not aligned. Quote "
                    "the cells that hold a space, or save the table with commas or tabs. Leave a "
                    "title out with --skip."
                )
            raise InputError(
                f"{path} seems to have no header: line {self._first_number} reads {_shown(first)}. "
                "Pass --header false to name the columns x0, x1 and so on, or --header true if "
                "these are their names."
            )
        lengths = {len(cells) for cells in below if cells[-1]}
        if self._has_header and first[-1] and lengths == {len(first) + 1}:
            raise InputError(
                f"The rows of {path} have one cell more than its header. If the first holds row "
                'names, begin the header with "" and a separator. Otherwise add the name that it '
                "lacks."
            )

    def _below_header(self, lines: Iterator[Line]) -> Iterator[Line]:
        return dropwhile(lambda line: line[0] < self._first_number + self._has_header, lines)

    def _is_broken(self, cells: list[str]) -> bool:
        if len(cells) > self._width:
            return bool("".join(cells[self._width :]).strip())
        return len(cells) < self._named and not self.reading.ragged

    def _grid(self, block: Sequence[Line], dtype: Any) -> NDArray[Any]:
        width = self._width
        rows = [one if len(one) == width else (one + [""] * width)[:width] for _, one in block]
        return np.array(rows, dtype).reshape(len(block), width)

    def _is_row(self, cells: NDArray[Any], lines: NDArray[np.int64]) -> NDArray[np.bool_]:
        is_row = np.arange(len(cells)) < _end(cells, self.reading.footer)
        if not is_row.all():
            below = lines[~is_row]
            place = f"below the table, from line {below[0]} on"
            self.notes.append(f"{counted(len(below), 'line')} left out {place}.")
        if not self._has_header:
            return is_row
        is_header = is_row & (cells == np.array(self._first, TEXT)).all(1)
        if is_header.any():
            repeats = counted(int(is_header.sum()), "line")
            self.notes.append(f"{repeats} that repeat the header left out.")
        if _starts_with_units(cells):
            self.notes.append(f"Line {lines[0]} left out as a row of units.")
            is_row[0] = False
        is_row[is_header] = False
        return is_row

    def _to_last_value(self) -> Iterator[Line]:
        """No row is dropped that would shift a later one's number, only empty ones at the end."""
        empty = array("q")
        for line in self._below_header(self._lines()[0]):
            if _has_value(line):
                yield from ((number, [""] * self._width) for number in empty)
                yield line
                del empty[:]
            elif len(line[1]) > 1:
                empty.append(line[0])
        note = f"{counted(len(empty), 'empty row')} at the end left out."
        if empty and note not in self.notes:
            self.notes.append(note)


class ParquetFile:
    """Has the members of `TextFile`."""

    delimiter = ""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self.reading = reading
        self.notes: list[str] = []
        self.categories: dict[str, pd.Series[Any]] = {}
        self.copies: dict[str, str] = {}
        with self._opened() as file:
            self._empty = file.schema_arrow.empty_table()
            self._count = max(0, int(file.metadata.num_rows) - (reading.footer or 0))
        self.names = [name.strip() for name in self._empty.column_names]
        self._stored = dict(zip(self.names, self._empty.column_names, strict=True))
        require_distinct(self.names)

    def read(self) -> Chunk:
        with self._opened() as file:
            table = file.read()
            frame = table.to_pandas()
        # Integers with a missing value come as floats, which round long ones.
        for name, column in frame.select_dtypes("float").items():
            if column.abs().max() >= LARGE:
                frame[name] = pd.array(table[str(name)].to_pylist())
        frame = frame.reset_index(drop=not any(frame.index.names)).iloc[: self._count]
        stored = {str(label).strip(): column for label, column in frame.items()}
        self.categories = {name: one for name, one in stored.items() if one.dtype == "category"}
        columns: dict[str, Any] = {name: plain_column(one) for name, one in stored.items()}
        for name, column in columns.items():
            if column.dtype.kind == "O":
                texts = column.astype(object).where(column.notna(), "").map(str).tolist()
                columns[name] = np.strings.strip(np.array(texts, TEXT))
        return Chunk(columns, {}, range(1, len(frame) + 1))

    def count(self) -> int:
        return self._count

    def blocks(self, names: Sequence[str], size: int) -> Iterator[Any]:
        import pyarrow as pa

        stored = [self._stored[name] for name in names]
        left = self._count
        table = self._empty.select(stored)
        with self._opened() as file:
            # A batch may end early, with its row group.
            for batch in file.iter_batches(size, columns=stored):
                table = pa.concat_tables([table, pa.Table.from_batches([batch]).select(stored)])
                while left and len(table) >= min(size, left):
                    yield table.slice(0, min(size, left))
                    table = table.slice(size)
                    left = max(0, left - size)

    def chunk(self, names: Sequence[str], block: Any = None) -> Chunk:
        table = self._empty if block is None else block
        arrays = {name: pd.arrays.ArrowExtensionArray(table[self._stored[name]]) for name in names}
        return Chunk({name: pd.Series(cells) for name, cells in arrays.items()}, {})

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        require_pyarrow()
        from pyarrow import ArrowException, parquet

        try:
            with reading_of(self.path, "table"), self.path.open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except ArrowException as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{self.path} is no Parquet file that can be read: {cause}") from error


def open_table(path: Path, reading: Reading, label: str = "") -> TextFile | ParquetFile:
    """`label`, the name of a column, helps to find the header and the sheet."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetFile(path, reading)
    return TextFile(path, reading, label)


def matching_columns(columns: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """The column for each name that has one: in another case or spacing if that singles one out."""
    alike: dict[str, list[str]] = {}
    for column in columns:
        alike.setdefault(name_key(column), []).append(column)
    found = {}
    for name in wanted:
        candidates = alike.get(name_key(name), [])
        if name in candidates or len(candidates) == 1:
            found[name] = name if name in candidates else candidates[0]
    return found


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise InputError("Parquet files need pyarrow. Install it with `pip install pyarrow`.")


def totals_error(path: Path, line: int, sign: str) -> InputError:
    return InputError(
        f"Line {line} of {path} looks like a row of totals: {sign}. "
        "Leave it out with --footer, the number of last rows to skip, or keep it with --footer 0."
    )


def _has_value(line: Line) -> bool:
    return bool("".join(line[1]).strip().strip("\x1a"))


def _shown(cells: list[str]) -> str:
    return repr(listing(filter(None, cells), 6)[:80])


def _first_line(head: list[list[str]], label: str) -> int:
    """The header holds the label, or else is the first line that is nearly as full as any."""
    filled = [sum(map(bool, cells)) for cells in head]
    full = [i for i, count in enumerate(filled) if 2 * count > max(filled)]
    # Above pandas' index, the header has a blank cell.
    headers = [i for i, cells in enumerate(head) if i in full or cells[:1] + cells[2:] == [""]]
    labelled = [i for i in headers if label and label in map(name_key, head[i])]
    if labelled:
        # A line such as "Label,risk" in a title block is less full than the header below it.
        return max(labelled, key=filled.__getitem__)
    return next(i for i in full if 4 * filled[i] >= 3 * max(filled))


def _looks_like_data(first: list[str], below: list[list[str]], label: str) -> bool:
    """Whether half of a line's cells are numbers, or occur again in their columns."""
    values = {pair for cells in below if cells != first for pair in enumerate(cells) if pair[1]}
    like_data = [
        cell for j, cell in enumerate(first) if _PLAIN_NUMBER.fullmatch(cell) or (j, cell) in values
    ]
    names = {name_key(cell) for cell in set(first).difference(like_data)}
    return label not in names and 2 * len(like_data) >= sum(map(bool, first))


def _end(cells: NDArray[Any], footer: int | None) -> int:
    """The number of rows above the last ones that hold a single remark, and above `footer` more."""
    end = len(cells)
    while footer != 0 and end and (cells[end - 1] != "").sum() == 1:
        remark = "".join(cells[end - 1].tolist())
        # A value of its column is a row with missing values, not a remark.
        if _PLAIN_NUMBER.fullmatch(remark) or (cells[: end - 1] == remark).any():
            break
        end -= 1
    return end - (footer or 0)


def _starts_with_units(cells: NDArray[Any]) -> bool:
    """Whether the first row has words, and no number, above the columns of numbers."""
    units = []
    for column in cells[:HEAD_LINES].T.tolist():
        below = column[1:]
        if any(below) and all(_PLAIN_NUMBER.fullmatch(one) or one in MISSING for one in below):
            units.append(column[0])
    if any(map(INFINITE.fullmatch, units)):
        return False
    if any(unit.strip("$€£% ")[:1].isdigit() or _PLAIN_NUMBER.fullmatch(unit) for unit in units):
        return False
    return len(units) > 1 and not MISSING.issuperset(units)
