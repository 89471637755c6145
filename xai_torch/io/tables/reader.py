"""A CSV, TSV, workbook or Parquet file: read whole, or a chunk of rows at a time."""

import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import LARGE
from xai_torch.data.frames import plain_column
from xai_torch.data.layouts import require_distinct
from xai_torch.errors import InputError, listing
from xai_torch.io.files import reading_of
from xai_torch.io.tables import sources
from xai_torch.io.tables.columns import TypeInference
from xai_torch.io.tables.notation import TEXT
from xai_torch.io.tables.options import Reading
from xai_torch.io.tables.sources import PLAIN_NUMBER, Line, is_blank
from xai_torch.io.tables.spellings import MISSING
from xai_torch.wording import counted

_BLOCK_CELLS = 2**18
_BUFFER_BYTES = 2**20
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)


class Chunk(NamedTuple):
    """Some columns of some rows.

    Attributes:
        columns: Text, or from Parquet a column in its own type.
        broken: For each row that has too many or too few cells, the sentence that says so.
        lines: The line on which each row starts, if the file has lines.
    """

    columns: dict[str, Any]
    broken: dict[int, str]
    lines: Sequence[int] = ()


class TypedTable(NamedTuple):
    """A file's table. What is amiss in a column only matters once that column is known to be used.

    Attributes:
        frame: A column that could not be typed is text.
        notes: What was left out of the file.
        column_notes, errors: By column, what was assumed, and why it could not be typed.
    """

    frame: pd.DataFrame
    notes: list[str]
    column_notes: Mapping[str, list[str]]
    errors: Mapping[str, InputError]

    def require_typed(self, columns: Iterable[str]) -> None:
        for name in columns:
            if name in self.errors:
                raise self.errors[name]

    def notes_on(self, columns: Iterable[str]) -> list[str]:
        """Those on the file as a whole, and those on these columns."""
        return self.notes + [note for name in columns for note in self.column_notes.get(name, ())]


@dataclass(frozen=True)
class RawTable:
    """A file's whole table before its text is typed.

    Attributes:
        columns: An array of text without padding, or a series where the file has its own type.
        lines: The line on which each row starts.
        categories: The columns whose levels the file lists in an order, as a module needs them.
    """

    file: "TextFile | ParquetFile"
    columns: Mapping[str, Any]
    lines: NDArray[np.int64]
    categories: Mapping[str, "pd.Series[Any]"] = field(default_factory=dict)

    @property
    def texts(self) -> dict[str, NDArray[Any]]:
        return {name: one for name, one in self.columns.items() if isinstance(one, np.ndarray)}

    def with_names(self, wanted: Sequence[str]) -> "RawTable":
        """With a model's own name for each column that the file has only in another letter case."""
        found = matching_columns(list(self.columns), wanted)
        renamed = {column: name for name, column in found.items() if column not in wanted}
        columns = {renamed.get(name, name): cells for name, cells in self.columns.items()}
        return replace(self, columns=columns)

    def typed(
        self, dropped: Sequence[str] = (), categorical: Sequence[str] = (), has_model: bool = False
    ) -> TypedTable:
        """The columns as numbers, times, booleans or categories. See `TypeInference`."""
        inference = TypeInference(self.file.reading, self.file.delimiter, categorical, has_model)
        texts = {name: cells for name, cells in self.texts.items() if name not in dropped}
        columns = {name: cells for name, cells in self.columns.items() if name not in dropped}
        frame = pd.DataFrame(columns | inference.typed(texts, self.lines), copy=False)
        if self.file.reading.footer is None and len(frame) > 3:
            numbers = [name for name, cells in frame.items() if cells.dtype.kind in "fi"]
            filled = [name for name in numbers if np.isfinite(frame[name].to_numpy(float)[-1])]
            sums = [name for name in filled if _ends_in_its_sum(frame[name].to_numpy(float))]
            if sums and 2 * len(sums) >= len(filled):
                raise _totals_error(self.file.path, self.lines[-1], f"it sums {listing(sums, 5)}")
        return TypedTable(frame, self.file.notes, inference.notes, inference.errors)


class TextFile:
    """A text file or a sheet.

    Attributes:
        delimiter: Empty for a sheet.
        notes: What was left out. None quotes the file: a report is passed on, and such lines may
            name someone.
    """

    def __init__(self, path: Path, reading: Reading, label: str) -> None:
        self.path = path
        self.reading = reading
        self._label = label
        lines, self.delimiter = sources.read_lines(path, reading, label)
        self._start = start = sources.find_start(lines, path, reading, label)
        self._has_header = reading.header is not False
        self._width = len(start.cells)
        # A line may leave out the cells that have no name.
        self._named = max(j + 1 for j, cell in enumerate(start.cells) if cell)
        self.names = [f"x{j}" for j in range(self._width)]
        if self._has_header:
            # pandas gives these names too, so a model that was fitted on its frame finds them.
            joined = [re.sub(r"\s*\n\s*", " ", cell) for cell in start.cells]
            self.names = [name or f"Unnamed: {j}" for j, name in enumerate(joined)]
        require_distinct(self.names)
        self.notes: list[str] = []
        if start.lines_above:
            above = counted(start.lines_above, "line")
            self.notes.append(
                f"{above} left out above the table, which starts in line {start.number}."
            )

    def read(self) -> RawTable:
        """Without footnotes, units, repeated headers and empty columns. Call it once."""
        cells, lines, lengths = self._cells()
        is_row = self._is_row(cells, lines)
        if not is_row.any():
            raise InputError(f"{self.path} has a header but no rows.")
        is_short = is_row & (lengths < self._named)
        if is_short.any() and not self.reading.ragged:
            raise InputError(
                f"{self.path} has {lengths[is_short][0]} cells in line {lines[is_short][0]}, but "
                f"{self._named} in its header. Mend the line, or pass --ragged true if only empty "
                "cells at its end are left out."
            )
        rows = slice(None) if is_row.all() else is_row
        columns: dict[str, Any] = {}
        for j, name in enumerate(self.names):
            column = cells[rows, j]
            if (self._has_header and self._start.cells[j]) or (column != "").any():
                columns[name if self._has_header else f"x{len(columns)}"] = column
        for name, column in columns.items() if self.reading.footer is None else ():
            if _TOTAL.fullmatch(column[-1]) and (column == column[-1]).sum() == 1:
                raise _totals_error(self.path, lines[rows][-1], f"its {name} is {column[-1]!r}")
        return RawTable(self, columns, lines[rows])

    def count(self) -> int:
        return sum(1 for _ in self._rows())

    def chunks(self, names: Sequence[str], size: int) -> Iterator[Callable[[], Chunk]]:
        """A chunk is only put together if it is called for."""
        rows = self._rows()
        while block := list(islice(rows, size)):
            yield partial(self.chunk, names, block)

    def chunk(self, names: Sequence[str], block: Sequence[Line] = ()) -> Chunk:
        least = 0 if self.reading.ragged else self._named
        broken = {
            row: f"It has {len(cells)} cells, but the header has {self._width}."
            for row, (_, cells) in enumerate(block)
            if len(cells) < least or self._is_long(cells)
        }
        table = np.array(self._padded(block), object).reshape(len(block), self._width)
        columns = {name: table[:, self.names.index(name)] for name in names}
        return Chunk(columns, broken, [number for number, _ in block])

    def _is_long(self, cells: list[str]) -> bool:
        return len(cells) > self._width and bool("".join(cells[self._width :]).strip())

    def _padded(self, block: Sequence[Line]) -> list[list[str]]:
        width = self._width
        return [one if len(one) == width else (one + [""] * width)[:width] for _, one in block]

    def _cells(self) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
        """`[rows, columns]` text, and each row's line and length. Only a block is Python's."""
        lines = (line for line in self._start.rows if not is_blank(line[1]))
        blocks = [np.empty((0, self._width), TEXT)]
        places = [np.empty((0, 2), np.int64)]
        while block := list(islice(lines, max(1, _BLOCK_CELLS // self._width))):
            for number, cells in block:
                if self._is_long(cells):
                    raise InputError(
                        f"{self.path} has {len(cells)} cells in line {number}, but {self._width} "
                        f"in line {self._start.number}, its header: "
                        f"{sources.shown(self._start.cells)}. Quote cells that hold the "
                        "separator, or set --separator or --skip."
                    )
            blocks.append(np.strings.strip(np.array(self._padded(block), TEXT)))
            places.append(np.array([(number, len(cells)) for number, cells in block]))
        numbers, lengths = np.concatenate(places).T
        return np.concatenate(blocks), numbers, lengths

    def _is_row(self, cells: NDArray[Any], lines: NDArray[np.int64]) -> NDArray[np.bool_]:
        is_row = np.arange(len(cells)) < _end(cells, self.reading.footer)
        if not is_row.all():
            below = lines[~is_row]
            self.notes.append(
                f"{counted(len(below), 'line')} left out below the table, from line {below[0]} on."
            )
        if not self._has_header:
            return is_row
        is_header = is_row & (cells == np.array(self._start.cells, TEXT)).all(1)
        if is_header.any():
            repeats = counted(int(is_header.sum()), "line")
            self.notes.append(f"{repeats} that repeat the header left out.")
        if _starts_with_units(cells):
            self.notes.append(f"Line {lines[0]} left out as a row of units.")
            is_row[0] = False
        is_row[is_header] = False
        return is_row

    def _rows(self) -> Iterator[Line]:
        rows = self._to_last_value()
        waiting = deque(islice(rows, self.reading.footer or 0))
        for line in rows:
            waiting.append(line)
            yield waiting.popleft()

    def _to_last_value(self) -> Iterator[Line]:
        """No row is dropped that would shift a later one's number, only empty ones at the end."""
        first = self._start.number + self._has_header
        empty = array("q")
        for number, cells in sources.read_lines(self.path, self.reading, self._label)[0]:
            if number < first:
                continue
            if not is_blank(cells):
                yield from ((earlier, [""] * self._width) for earlier in empty)
                yield number, cells
                del empty[:]
            elif len(cells) > 1:
                empty.append(number)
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
        with self._opened() as file:
            parquet = _arrow_reader(file)
            self._schema = parquet.schema_arrow
            self._count = max(0, int(parquet.metadata.num_rows) - (reading.footer or 0))
        self.names = [name.strip() for name in self._schema.names]
        require_distinct(self.names)

    def read(self) -> RawTable:
        with self._opened() as file:
            frame = pd.read_parquet(file, engine="pyarrow")
            # Integers with a missing value come as floats, which round long ones.
            floats = frame.select_dtypes("float")
            long = floats.columns[floats.abs().max() >= LARGE]
            if len(long):
                frame[long] = pd.read_parquet(file, "pyarrow", dtype_backend="numpy_nullable")[long]
        frame = frame.reset_index(drop=not any(frame.index.names)).iloc[: self._count]
        stored = {str(label).strip(): column for label, column in frame.items()}
        columns: dict[str, Any] = {name: plain_column(one) for name, one in stored.items()}
        for name, column in columns.items():
            if column.dtype.kind == "O":
                texts = column.astype(object).where(column.notna(), "").map(str).tolist()
                columns[name] = np.strings.strip(np.array(texts, TEXT))
        categories = {name: one for name, one in stored.items() if one.dtype == "category"}
        return RawTable(self, columns, np.arange(1, len(frame) + 1), categories)

    def count(self) -> int:
        return self._count

    def chunks(self, names: Sequence[str], size: int) -> Iterator[Callable[[], Chunk]]:
        import pyarrow as pa

        stored = list(map(self._stored_name, names))
        left = self._count
        table = self._schema.empty_table().select(stored)
        with self._opened() as file:
            # A batch may end early, with its row group.
            for batch in _arrow_reader(file).iter_batches(size, columns=stored):
                table = pa.concat_tables([table, pa.Table.from_batches([batch]).select(stored)])
                while left and len(table) >= min(size, left):
                    yield partial(self.chunk, names, table.slice(0, min(size, left)))
                    table = table.slice(size)
                    left = max(0, left - size)

    def chunk(self, names: Sequence[str], table: Any = None) -> Chunk:
        table = self._schema.empty_table() if table is None else table
        arrays = {
            name: pd.arrays.ArrowExtensionArray(table[self._stored_name(name)]) for name in names
        }
        return Chunk({name: pd.Series(cells) for name, cells in arrays.items()}, {})

    def _stored_name(self, name: str) -> Any:
        return self._schema.names[self.names.index(name)]

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        require_pyarrow()
        try:
            with reading_of(self.path, "table"), self.path.open("rb") as file:
                yield file
        except InputError:
            raise
        except ValueError as error:
            cause = str(error).splitlines()[0]
            message = f"{self.path} is not a Parquet file that can be read: {cause}"
            raise InputError(message) from error


def open_table(path: Path, reading: Reading, label: str = "") -> TextFile | ParquetFile:
    """`label`, the name of a column, helps to find the header and the sheet."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return ParquetFile(path, reading)
    return TextFile(path, reading, label)


def matching_columns(columns: Sequence[str], wanted: Iterable[str]) -> dict[str, str]:
    """The column for each name that has one: in another letter case if that singles one out."""
    alike: dict[str, list[str]] = {}
    for column in columns:
        alike.setdefault(column.casefold(), []).append(column)
    found = {}
    for name in wanted:
        candidates = alike.get(name.strip().casefold(), [])
        if name in candidates or len(candidates) == 1:
            found[name] = name if name in candidates else candidates[0]
    return found


def require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise InputError("Parquet files need pyarrow. Install it with `pip install pyarrow`.")


def _arrow_reader(file: BinaryIO) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _end(cells: NDArray[Any], footer: int | None) -> int:
    """The number of rows above the last ones that hold a single remark, and above `footer` more."""
    end = len(cells)
    while footer != 0 and end and (cells[end - 1] != "").sum() == 1:
        remark = "".join(cells[end - 1].tolist())
        # A value of its column is a row with missing values, not a remark.
        if PLAIN_NUMBER.fullmatch(remark) or (cells[: end - 1] == remark).any():
            break
        end -= 1
    return end - (footer or 0)


def _starts_with_units(cells: NDArray[Any]) -> bool:
    """Whether the first row has words, and no number, above the columns of numbers."""
    units = []
    for column in cells[: sources.HEAD_LINES].T.tolist():
        below = column[1:]
        if any(below) and all(PLAIN_NUMBER.fullmatch(one) or one in MISSING for one in below):
            units.append(column[0])
    if any(unit.strip("$€£% ")[:1].isdigit() or PLAIN_NUMBER.fullmatch(unit) for unit in units):
        return False
    return len(units) > 1 and not MISSING.issuperset(units)


def _ends_in_its_sum(values: NDArray[np.float64]) -> bool:
    above = np.nan_to_num(values[:-1])
    is_sum = np.isclose(values[-1], above.sum(), 1e-4, 0)
    return bool(is_sum and 2 * np.abs(above).max() < abs(values[-1]))


def _totals_error(path: Path, line: int, sign: str) -> InputError:
    return InputError(
        f"Line {line} of {path} looks like a row of totals: {sign}. "
        "Leave it out with --footer, the number of last rows to skip, or keep it with --footer 0."
    )
