"""One process's view of a job: the file matched to the bundle, and a chunk of it turned into lines."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xai_torch import __version__
from xai_torch.apps.batch.lines import Parquet, format_of, lines_of
from xai_torch.apps.options import Batching
from xai_torch.data.schema import forgetting
from xai_torch.errors import ROW, InputError, listing
from xai_torch.io.bundles.intake import Fault, Intake
from xai_torch.io.tables import sources
from xai_torch.io.tables.casting import Caster
from xai_torch.io.tables.stream import Chunk, open_stream

_HEAD_CELLS, _CHUNK_CELLS, _SLOW_ROWS, _LEAST_CHUNKS = 2**18, 2**17, 256, 32


class Work:
    """Chunks are cut by the file and the bundle alone, so any number of processes gives the same bytes."""

    def __init__(self, intake: Intake, options: Batching) -> None:
        self._intake, self._options, self._path = intake, options, Path(options.data)
        self.format = format_of(Path(options.out))
        if isinstance(self.format, Parquet):
            sources.require_pyarrow()
        self._stream = stream = open_stream(self._path, options.reading, intake.columns[0].name)
        self._sources, self._no_lines = self._matched(), lines_of(intake.sample).iloc[:0]
        for name in options.keep:
            if name not in stream.names or name in ("row", "error", *self._no_lines):
                cause = (
                    "is the name of a result's column"
                    if name in stream.names
                    else f"is no column. Columns: {listing(stream.names)}"
                )
                raise InputError(f"--keep {name!r} {cause}.")
        self._names = list(dict.fromkeys([*self._sources.values(), *options.keep]))
        self.count, self.notes, width = (
            stream.count(),
            stream.notes,
            max(len(stream.names), len(self._no_lines.columns)),
        )
        most = min(
            _SLOW_ROWS if intake.is_slow else _CHUNK_CELLS,
            _CHUNK_CELLS // width,
            -(-self.count // _LEAST_CHUNKS),
        )
        self.size = options.chunk_rows or max(1, most)
        head = next(
            stream.chunks(self._names, max(1, _HEAD_CELLS // len(stream.names))),
            lambda: stream.chunk(self._names),
        )()
        columns = {name: head.columns[source] for name, source in self._sources.items()}
        self._caster = Caster(intake.columns, columns, options.reading, stream.separator)

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same in every process, and when the job is resumed."""
        with sources.reading_of(self._path, "table"), self._path.open("rb") as file:
            data = hashlib.file_digest(file, "sha256").hexdigest()
        flags = repr([asdict(self._options.reading), list(self._options.keep), self.size])
        return {
            "bundle": self._intake.version,
            "data file": data,
            "set of flags": flags,
            "set of output columns": list(self._no_lines),
            "version of xai_torch": __version__,
        }

    @property
    def nothing(self) -> pd.DataFrame:
        """The output's columns."""
        return self._lines(0, self._stream.chunk(self._names), [], {})

    def chunks(self) -> Iterator[Callable[[], Chunk]]:
        return self._stream.chunks(self._names, self.size)

    def explained(self, number: int, chunk: Chunk) -> tuple[bytes, list[str], int]:
        """The chunk's part of the output, a message for each bad row, and the number of rows with a caution."""
        faults, cells, start = (
            {row: Fault(None, text) for row, text in chunk.broken.items()},
            [],
            number * self.size,
        )
        for column in self._intake.columns:
            values, wrong = self._caster.cast(column, chunk.columns[self._sources[column.name]])
            cells.append(values)
            for row, found in wrong.items():
                faults.setdefault(
                    row, Fault(column.name, f"Column {column.name!r} in row {ROW} has {found}.")
                )
        with forgetting(self._intake.schema):
            parts = [
                lines_of(result).set_axis(rows)
                for rows, result in self._intake.explained(cells, faults)
            ]
        places = {
            row: f" (line {chunk.lines[row]} of the file)" if chunk.lines else ""
            for row in sorted(faults)
        }
        messages = {
            row: f"{faults[row].message(start + row).rstrip('.')}{place}."
            for row, place in places.items()
        }
        lines = self._lines(start, chunk, parts, messages)
        return self.format.encoded(lines), list(messages.values()), int(lines["caution"].count())

    def _lines(
        self, start: int, chunk: Chunk, parts: list[pd.DataFrame], messages: dict[int, str]
    ) -> pd.DataFrame:
        count = len(chunk.columns[self._names[0]])
        kept = {
            name: own
            if isinstance(own := chunk.columns[name], pd.Series)
            else pd.array(own, "string")
            for name in self._options.keep
        }
        before = pd.DataFrame({"row": np.arange(start, start + count), **kept})
        results = pd.concat(parts or [self._no_lines]).reindex(range(count))
        errors = pd.DataFrame(
            {"error": pd.array([messages.get(row) for row in range(count)], "string")}
        )
        return pd.concat([before, results, errors], axis=1)

    def _matched(self) -> dict[str, str]:
        """The file's name for each of the bundle's columns."""
        wanted, names = [column.name for column in self._intake.columns], self._stream.names
        folded = [name.casefold() for name in names]
        alike = {
            name: names[folded.index(key)]
            for name in wanted
            if folded.count(key := name.strip().casefold()) == 1
        }
        found = alike | {name: name for name in wanted if name in names}
        has_no_names = wanted == [f"x{j}" for j in range(len(wanted))]
        if has_no_names and not found and len(names) == len(wanted):
            return dict(zip(wanted, names, strict=True))
        if absent := [repr(name) for name in wanted if name not in found]:
            raise InputError(
                f"{self._path} lacks these columns: {listing(absent)}. It has: {listing(names)}."
            )
        return found
