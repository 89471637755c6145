"""The data file matched to the bundle, and a chunk of it turned into lines of CSV or Parquet."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.abductive.result import Reasons, wording
from xai_torch.apps.deployed import RowError, RowExplainer, weight_names
from xai_torch.apps.options import Batching
from xai_torch.core.explanation import Explanation
from xai_torch.data.schema import forgetting
from xai_torch.errors import ROW, InputError, listing
from xai_torch.io.files import file_digest, reading_of
from xai_torch.io.tables.columns import KnownTypes
from xai_torch.io.tables.reader import Chunk, matching_columns, open_table, require_pyarrow
from xai_torch.version import VERSION
from xai_torch.viz.record import plain, shown_fields

_HEAD_CELLS = 2**18
_CHUNK_CELLS = 2**17
_SLOW_ROWS = 256
_LEAST_CHUNKS = 32
_GROUP_ROWS = 2**15
_GROUP_BYTES = 2**26
_NULLABLE = {"b": "boolean", "i": "Int64", "u": "Int64", "f": "Float64"}
_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Part(NamedTuple):
    """A chunk's part of the output, a message for each bad row, and how many have a caution."""

    content: bytes
    errors: list[str]
    cautioned: int


class Chunks:
    """They are cut by the file and the bundle alone, so any number of processes gives one output.

    Attributes:
        count, size: The rows of the file, and of a chunk.
        notes: What was left out of the file, or assumed of it.
    """

    def __init__(self, explainer: RowExplainer, options: Batching) -> None:
        self._explainer = explainer
        self._options = options
        self._is_csv = Path(options.out).suffix.lower() == ".csv"
        if not self._is_csv:
            require_pyarrow()
        path = Path(options.data)
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path} is not a file. It is read more than once, so a pipe or a folder will "
                "not do."
            )
        self.file = file = open_table(path, options.reading, explainer.columns[0].name)
        self._sources = self._matched()
        self._no_lines = _result_lines(explainer.sample).iloc[:0]
        for name in options.keep:
            if name not in file.names:
                raise InputError(f"--keep {name!r} is no column. Columns: {listing(file.names)}.")
            if name in ("row", "error", *self._no_lines):
                raise InputError(f"--keep {name!r} is the name of a result's column.")
        self._names = list(dict.fromkeys([*self._sources.values(), *options.keep]))

        self.count = file.count()
        width = max(len(file.names), len(self._no_lines.columns))
        most = min(_CHUNK_CELLS // width, math.ceil(self.count / _LEAST_CHUNKS))
        self.size = options.chunk_rows or max(
            1, min(most, _SLOW_ROWS) if explainer.is_slow else most
        )

        first = islice(file.blocks(self._names, max(1, _HEAD_CELLS // len(file.names))), 1)
        head = file.chunk(self._names, *first)
        cells = {name: head.columns[source] for name, source in self._sources.items()}
        lines = head.lines or range(1, self.count + 1)
        self._types = KnownTypes(file, explainer.columns, cells, lines)
        self.notes = [*file.notes, *self._types.notes]

    def __len__(self) -> int:
        return math.ceil(self.count / self.size)

    def __iter__(self) -> Iterator[Any]:
        return self.file.blocks(self._names, self.size)

    def rows_before(self, number: int) -> int:
        return min(number * self.size, self.count)

    def identity(self) -> dict[str, Any]:
        """What must be the same in every process, and when the job is resumed."""
        with reading_of(self.file.path, "table"):
            data = file_digest(self.file.path).decode()
        flags = [asdict(self._options.reading), list(self._options.keep), self.size]
        return {
            "bundle": self._explainer.version,
            "data file": data,
            "set of flags": repr(flags),
            "set of output columns": list(self._no_lines),
            "version of xai_torch": VERSION,
        }

    def explained(self, number: int, block: Any) -> Part:
        chunk = self.file.chunk(self._names, block)
        errors = {row: RowError(None, text) for row, text in chunk.broken.items()}
        cells = []
        for column in self._explainer.columns:
            values, wrong = self._types.typed(column, chunk.columns[self._sources[column.name]])
            cells.append(values)
            for row, found in wrong.items():
                template = f"Column {column.name!r} in row {ROW} has {found}."
                errors.setdefault(row, RowError(column.name, template))
        with forgetting(self._explainer.schema):
            results = self._explainer.explained(cells, errors)
            frames = [_result_lines(result).set_axis(rows) for rows, result in results]
        start = self.rows_before(number)
        messages = {}
        for row in sorted(errors):
            place = f" (line {chunk.lines[row]} of the file)" if chunk.lines else ""
            messages[row] = f"{errors[row].message(start + row).rstrip('.')}{place}."
        lines = self._lines(start, chunk, frames, messages)
        content = _csv(lines) if self._is_csv else _parquet(lines)
        return Part(content, list(messages.values()), int(lines["caution"].count()))

    def join(self, parts: Iterable[Path], out: BinaryIO) -> None:
        """Write the whole output from the files of its parts."""
        columns = self._lines(0, self.file.chunk(self._names), [], {})
        if not self._is_csv:
            return _join_parquet(columns, parts, out)
        out.write(_csv(columns, header=True))
        out.writelines(map(Path.read_bytes, parts))

    def _lines(
        self, start: int, chunk: Chunk, frames: list[pd.DataFrame], messages: dict[int, str]
    ) -> pd.DataFrame:
        count = len(chunk.columns[self._names[0]])
        before: dict[str, Any] = {"row": np.arange(start, start + count)}
        for name in self._options.keep:
            cells = chunk.columns[name]
            before[name] = cells if isinstance(cells, pd.Series) else pd.array(cells, "string")
        results = pd.concat(frames or [self._no_lines]).reindex(range(count))
        errors = pd.Series(map(messages.get, range(count)), dtype="string", name="error")
        return pd.concat([pd.DataFrame(before), results, errors], axis=1)

    def _matched(self) -> dict[str, str]:
        """The file's name for each of the bundle's columns."""
        wanted = [column.name for column in self._explainer.columns]
        names = self.file.names
        found = matching_columns(names, wanted)
        if not found and wanted == [f"x{j}" for j in range(len(names))]:
            return dict(zip(wanted, names, strict=True))
        absent = [repr(name) for name in wanted if name not in found]
        if absent:
            raise InputError(
                f"{self.file.path} lacks these columns: {listing(absent)}. "
                f"It has: {listing(names)}."
            )
        return found


def _result_lines(result: Explanation) -> pd.DataFrame:
    """A line a row. A field with a value for each player has a column each, as `values:age`."""
    columns: dict[str, Any] = {}
    per_row = result._per_row()
    names = weight_names(result)
    for field in filter(per_row.__contains__, shown_fields(result)):
        values = per_row[field]
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        parts = {field: values}
        if "interval" in field:
            parts = {f"{field}_low": values[..., 0], f"{field}_high": values[..., 1]}
        for prefix, part in parts.items():
            if part.ndim == 1:
                columns[prefix] = _nullable(part)
            else:
                for name, column in zip(names, part.T, strict=True):
                    columns[f"{prefix}:{name}"] = _nullable(column)
    if isinstance(result, Reasons):
        columns["reason"] = pd.array([", ".join(wording(row)[0]) for row in result], "string")
    columns["caution"] = pd.array([text or None for text in result.caution], "string")
    return pd.DataFrame(columns)


def _nullable(values: Any) -> Any:
    if values.dtype.kind in _NULLABLE:
        return pd.array(values, _NULLABLE[values.dtype.kind])
    return pd.array([None if value is None else str(value) for value in plain(values)], "string")


def _csv(lines: pd.DataFrame, header: bool = False) -> bytes:
    texts = {
        str(name): column.map(_inert, "ignore")
        for name, column in lines.items()
        if column.dtype.kind in "OU"
    }
    names: Any = header and list(map(_inert, lines.columns))
    # With this line end, a cell that holds either of its characters is quoted.
    return lines.assign(**texts).to_csv(index=False, header=names, lineterminator="\r\n").encode()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _parquet(lines: pd.DataFrame) -> bytes:
    return lines.to_parquet(index=False, compression=None)


def _join_parquet(columns: pd.DataFrame, parts: Iterable[Path], out: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    schema = parquet.read_schema(io.BytesIO(_parquet(columns))).remove_metadata()
    with parquet.ParquetWriter(out, schema) as writer:
        group = schema.empty_table()
        for part in parts:
            group = pa.concat_tables([group, parquet.ParquetFile(part).read().cast(schema)])
            if len(group) >= _GROUP_ROWS or group.nbytes >= _GROUP_BYTES:
                writer.write_table(group)
                group = schema.empty_table()
        if len(group):
            writer.write_table(group)
