"""A table file of any size, a chunk of rows at a time."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xai_torch.data.layouts import require_distinct
from xai_torch.errors import InputError
from xai_torch.io.tables import sources
from xai_torch.io.tables.grid import column_name, find_start, is_blank
from xai_torch.io.tables.options import Reading
from xai_torch.io.tables.sources import Line
from xai_torch.wording import counted

_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Chunk:
    """Some columns of some rows.

    Attributes:
        columns: Text, or from Parquet a column in its own type.
        broken: For each row that has too many or too few cells, the sentence that says so.
        lines: The line on which each row starts, if the file has lines.
    """

    columns: dict[str, Any]
    broken: dict[int, str]
    lines: Sequence[int] = ()


class TextStream:
    """A text file or a sheet. `label` is a column's name, which helps to find the header."""

    def __init__(self, path: Path, reading: Reading, label: str) -> None:
        self._path, self._reading, self._label = path, reading, label
        lines, self.separator = sources.lines_of(path, reading, label)
        (_, self._first), _, self.notes = find_start(lines, path, reading, label)
        self.names = [
            column_name(cell, j) if reading.header is not False else f"x{j}"
            for j, cell in enumerate(self._first)
        ]
        require_distinct(self.names)

    def count(self) -> int:
        return sum(1 for _ in self._rows())

    def chunks(self, names: Sequence[str], size: int) -> Iterator[Callable[[], Chunk]]:
        """A chunk is only put together if it is called for."""
        rows = self._rows()
        while block := list(islice(rows, size)):
            yield partial(self.chunk, names, block)

    def chunk(self, names: Sequence[str], block: Sequence[Line] = ()) -> Chunk:
        width, broken = len(self._first), {}
        least = (
            0 if self._reading.ragged else max(j + 1 for j, cell in enumerate(self._first) if cell)
        )
        for row, (_, cells) in enumerate(block):
            if len(cells) < least or "".join(cells[width:]).strip():
                broken[row] = f"It has {len(cells)} cells, but the header has {width}."
        places = {name: self.names.index(name) for name in names}
        columns = {
            name: [cells[j] if j < len(cells) else "" for _, cells in block]
            for name, j in places.items()
        }
        return Chunk(
            {name: np.array(own, object) for name, own in columns.items()},
            broken,
            [number for number, _ in block],
        )

    def _rows(self) -> Iterator[Line]:
        rows = self._to_last_value()
        waiting = deque(islice(rows, self._reading.footer or 0))
        for line in rows:
            waiting.append(line)
            yield waiting.popleft()

    def _to_last_value(self) -> Iterator[Line]:
        """No line is dropped that would shift a later row's number. Spreadsheets add empty rows at the end."""
        lines, _ = sources.lines_of(self._path, self._reading, self._label)
        empty = array("q")
        for line in find_start(lines, self._path, self._reading, self._label, keeps_gaps=True).rest:
            if is_blank(line):
                empty.append(line[0])
                continue
            yield from ((number, [""] * len(self._first)) for number in empty)
            yield line
            del empty[:]
        if (
            empty
            and (note := f"{counted(len(empty), 'empty row')} at the end left out.")
            not in self.notes
        ):
            self.notes.append(note)


class ParquetStream:
    separator = ""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self.notes = path, list[str]()
        with sources.parquet_file(path) as file:
            parquet = _opened(file)
            self._schema, self._count = (
                parquet.schema_arrow,
                max(0, parquet.metadata.num_rows - (reading.footer or 0)),
            )
        self.names = [name.strip() for name in self._schema.names]
        require_distinct(self.names)

    def count(self) -> int:
        return int(self._count)

    def chunks(self, names: Sequence[str], size: int) -> Iterator[Callable[[], Chunk]]:
        import pyarrow as pa

        stored, left = [self._schema.names[self.names.index(name)] for name in names], self._count
        with sources.parquet_file(self._path) as file:
            table = self._schema.empty_table().select(stored)
            # A batch may end early, with its row group.
            for batch in chain(_opened(file).iter_batches(size, columns=stored), [None]):
                table = (
                    table
                    if batch is None
                    else pa.concat_tables([table, pa.Table.from_batches([batch]).select(stored)])
                )
                while left and len(table) >= min(size, left):
                    yield partial(self.chunk, names, table.slice(0, min(size, left)))
                    table, left = table.slice(size), max(0, left - size)

    def chunk(self, names: Sequence[str], table: Any = None) -> Chunk:
        table = self._schema.empty_table() if table is None else table
        stored = {name: table[self._schema.names[self.names.index(name)]] for name in names}
        return Chunk(
            {name: pd.Series(pd.arrays.ArrowExtensionArray(own)) for name, own in stored.items()},
            {},
        )


def open_stream(path: Path, reading: Reading, label: str) -> TextStream | ParquetStream:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a file. It is read more than once, so a pipe or a folder will not do."
        )
    return (
        ParquetStream(path, reading)
        if path.suffix.lower() in sources.PARQUET
        else TextStream(path, reading, label)
    )


def _opened(file: Any) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
