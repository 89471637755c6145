"""A CSV, TSV, workbook or Parquet file as a frame."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.frames import plain_column
from xai_torch.data.identifiers import LARGE
from xai_torch.data.layouts import require_distinct
from xai_torch.errors import InputError, listing
from xai_torch.io.tables import sources
from xai_torch.io.tables.cells import Typist
from xai_torch.io.tables.grid import Grid, find_grid, totals_error
from xai_torch.io.tables.options import Reading


@dataclass(frozen=True)
class TypedTable:
    """A file's table. What is amiss in a column only matters once that column is known to be used.

    Attributes:
        frame: A column that could not be typed is text.
        notes: What was left out of the file.
        column_notes, faults: By column, what was assumed, and why it could not be typed.
    """

    frame: pd.DataFrame
    notes: list[str]
    column_notes: Mapping[str, list[str]]
    faults: Mapping[str, InputError]

    def require_typed(self, columns: Iterable[str]) -> None:
        for name in columns:
            if name in self.faults:
                raise self.faults[name]

    def notes_on(self, columns: Iterable[str]) -> list[str]:
        """Those on the file as a whole, and those on these columns."""
        return [
            *self.notes,
            *(note for name in columns for note in self.column_notes.get(name, ())),
        ]


@dataclass(frozen=True)
class TableFile:
    """A file's table before its text is typed.

    Attributes:
        stored: The columns that the file itself gives a type other than text.
        separator: Empty unless the file is text.
        categories: The columns whose levels the file lists in an order, which gives a module their codes.
    """

    path: Path
    reading: Reading
    names: list[str]
    grid: Grid
    stored: Mapping[str, "pd.Series[Any]"]
    separator: str = ""
    categories: Mapping[str, "pd.Series[Any]"] = field(default_factory=dict)

    def column(self, wanted: str, flag: str) -> str:
        """The column of that name, in any letter case if that singles one out."""
        alike = [name for name in self.names if name.casefold() == wanted.strip().casefold()]
        if wanted in self.names or len(alike) == 1:
            return wanted if wanted in self.names else alike[0]
        guess = "".join(
            f" Did you mean {name!r}?" for name in difflib.get_close_matches(wanted, self.names, 1)
        )
        raise InputError(
            f"{flag} {wanted!r} is not a column.{guess} Columns: {listing(self.names, 60)}."
        )

    def with_names(self, wanted: Sequence[str]) -> "TableFile":
        """With a model's own name for each column that the file has only in another letter case."""
        names = {name: name for name in self.names}
        for name in set(wanted) - set(self.names):
            alike = [other for other in self.names if other.casefold() == name.casefold()]
            if len(alike) == 1 and alike[0] not in wanted:
                names[alike[0]] = name
        grid = replace(
            self.grid, columns={names[name]: cells for name, cells in self.grid.columns.items()}
        )
        stored = {names[name]: cells for name, cells in self.stored.items()}
        return replace(self, names=list(names.values()), grid=grid, stored=stored)

    def typed(
        self, dropped: Sequence[str] = (), categorical: Sequence[str] = (), has_model: bool = False
    ) -> TypedTable:
        """The columns as numbers, times, booleans or categories.

        Args:
            has_model: The columns are for a model that exists, which most likely met its text as `read_csv` gives it.
        """
        typist = Typist(
            self.reading,
            self.grid.lines,
            self.separator,
            has_model and bool(self.separator),
            has_model,
        )
        texts = {name: cells for name, cells in self.grid.columns.items() if name not in dropped}
        columns = {**typist.typed(texts, categorical), **self.stored}
        frame = pd.DataFrame(
            {name: columns[name] for name in self.names if name not in dropped}, copy=False
        )
        if self.reading.footer is None:
            self._refuse_totals(frame)
        return TypedTable(frame, self.grid.notes, typist.notes, typist.faults)

    def _refuse_totals(self, frame: pd.DataFrame) -> None:
        numbers = {
            name: c.to_numpy(float)
            for name, c in frame.items()
            if c.dtype.kind in "fi" and len(c) > 3
        }
        filled = {name: values for name, values in numbers.items() if np.isfinite(values[-1])}
        sums = [name for name, values in filled.items() if _ends_in_its_sum(values)]
        if sums and 2 * len(sums) >= len(filled):
            raise totals_error(self.path, self.grid.lines[-1], f"it sums {listing(sums, 5)}")


def open_table(path: Path, reading: Reading, label: str = "") -> TableFile:
    """`label`, the name of a column, helps to find the header and the sheet."""
    if path.suffix.lower() in sources.PARQUET:
        return _parquet(path, reading)
    lines, separator = sources.lines_of(path, reading, label)
    grid = find_grid(lines, path, reading, label)
    return TableFile(path, reading, list(grid.columns), grid, {}, separator)


def _parquet(path: Path, reading: Reading) -> TableFile:
    with sources.parquet_file(path) as file:
        frame = pd.read_parquet(file, engine="pyarrow")
        # Integers with a missing value come as floats, which round long ones.
        floats = frame.select_dtypes("float")
        if len(long := floats.columns[floats.abs().max() >= LARGE]):
            frame[long] = pd.read_parquet(file, engine="pyarrow", dtype_backend="numpy_nullable")[
                long
            ]
    frame = frame.reset_index(drop=not any(frame.index.names)).iloc[
        : max(0, len(frame) - (reading.footer or 0))
    ]
    names = [str(label).strip() for label in frame.columns]
    require_distinct(names)
    columns = {
        name: plain_column(column) for name, (_, column) in zip(names, frame.items(), strict=True)
    }
    texts = {name: texts_of(column) for name, column in columns.items() if column.dtype.kind == "O"}
    stored = {name: column for name, column in columns.items() if name not in texts}
    categories = {
        name: column
        for name, (_, column) in zip(names, frame.items(), strict=True)
        if column.dtype == "category"
    }
    return TableFile(
        path, reading, names, Grid(texts, np.arange(1, len(frame) + 1), []), stored, "", categories
    )


def texts_of(column: "pd.Series[Any]") -> NDArray[Any]:
    texts = column.astype(object).where(column.notna(), "").map(str).tolist()
    return np.strings.strip(np.array(texts, np.dtypes.StringDType()))


def _ends_in_its_sum(values: NDArray[np.float64]) -> bool:
    above = np.nan_to_num(values[:-1])
    return bool(
        np.isclose(values[-1], above.sum(), 1e-4, 0) and 2 * np.abs(above).max() < abs(values[-1])
    )
