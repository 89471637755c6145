"""Columns of text as numbers, times, booleans or categories."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.disclosure import common_levels
from xai_torch.data.identifiers import LARGE
from xai_torch.errors import InputError, listing
from xai_torch.io.tables import times
from xai_torch.io.tables.numbers import Readings, is_serial, read_numbers, whole_number
from xai_torch.io.tables.options import Reading
from xai_torch.wording import counted

# "None" is left out on purpose: it is a common category.
GAPS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N"]
)
# These are gaps only among numbers or times.
PLACEHOLDER = re.compile(
    r"[-.–—]+|#[A-Z/0]+[!?]?|n\.?/?a\.?|null|nan|none|missing|unknown",  # noqa: RUF001
    re.IGNORECASE,
)
_CODE = re.compile(r"[A-Z]{2}")
_MOSTLY = 0.9
_FEW_VALUES = 10
_SAMPLED_CELLS = 200
_MOST_UNIFIED = 255


@dataclass
class _Column:
    """A column as its distinct `values` and each row's position among them, or -1 for a gap."""

    name: str
    values: list[str]
    codes: NDArray[np.intp]

    @classmethod
    def of(cls, name: str, cells: NDArray[Any], gaps: Collection[str]) -> "_Column":
        codes, values = pd.factorize(cells.astype(object))
        return cls(name, values.tolist(), codes).without([value in gaps for value in values])

    def without(self, is_gap: list[bool]) -> "_Column":
        if not any(is_gap):
            return self
        positions = np.append(np.where(is_gap, -1, np.cumsum(np.logical_not(is_gap)) - 1), -1)
        values = [value for value, gap in zip(self.values, is_gap, strict=True) if not gap]
        return _Column(self.name, values, positions[self.codes])

    @cached_property
    def figures(self) -> "_Column":
        """Without what stands for a gap among numbers. Beside a few numbers, a word is rather one more level."""
        has_few = len(self.values) <= _FEW_VALUES
        is_gap = [
            not value[-1].isdigit()
            and bool(PLACEHOLDER.fullmatch(value))
            and not (has_few and len(value) > 3 and value.isalpha())
            for value in self.values
        ]
        return self if all(is_gap) else self.without(is_gap)

    def share(self, is_counted: Any) -> float:
        return float(np.asarray(is_counted)[self.codes[self.codes >= 0]].mean())

    def spread(self, values: Any) -> "pd.Series[Any]":
        return pd.Series(values).reindex(self.codes).reset_index(drop=True)


@dataclass
class Typist:
    """Types one file's columns. A spelling that one column leaves open is settled by the others.

    Attributes:
        lines: The file's line of each row.
        keeps_dates: Dates stay text.
        keeps_spellings: Levels that are nearly the same stay apart.
        notes: By column, what was assumed. They go into reports, so they quote no value that could identify someone.
        faults: By column, why it could not be typed. Such a column stays text.
    """

    reading: Reading
    lines: NDArray[np.int64]
    separator: str = ""
    keeps_dates: bool = False
    keeps_spellings: bool = False
    notes: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    faults: dict[str, InputError] = field(default_factory=dict)
    # What other columns show: decimal marks, the same where a comma shows them, and whether days come first.
    _marks: set[str] = field(default_factory=set)
    _marks_by_comma: set[str] = field(default_factory=set)
    _day_orders: set[bool] = field(default_factory=set)

    def typed(
        self, columns: Mapping[str, NDArray[Any]], categorical: Collection[str]
    ) -> dict[str, "pd.Series[Any]"]:
        typed: dict[str, pd.Series[Any] | None] = dict.fromkeys(columns)
        for is_last_try in (False, True):
            for name in [name for name, column in typed.items() if column is None]:
                cells = self._column(name, columns[name])
                try:
                    typed[name] = self._typed(cells, name in categorical, is_last_try)
                except InputError as fault:
                    typed[name], self.faults[name] = cells.spread(cells.values), fault
        return {name: column for name, column in typed.items() if column is not None}

    def _column(self, name: str, cells: NDArray[Any]) -> _Column:
        column = _Column.of(name, cells, (GAPS - {"NA"}) | set(self.reading.missing))
        # Among regions or countries, NA is North America or Namibia.
        is_code = (
            len(column.values) > 2
            and all(map(_CODE.fullmatch, column.values))
            and not self.keeps_spellings
        )
        if is_code and "NA" in column.values:
            self.notes[name].append(
                f"In column {name!r}, NA is read as a code like the others. If not, pass --missing NA."
            )
        return column.without([value == "NA" and not is_code for value in column.values])

    def _typed(
        self, column: _Column, is_categorical: bool, is_last_try: bool
    ) -> "pd.Series[Any] | None":
        """None if the spelling is open and other columns may still settle it."""
        if not column.values:
            return column.spread(np.zeros(0))
        if len(column.values) <= _FEW_VALUES and {value.lower() for value in column.values} <= {
            "true",
            "false",
        }:
            return column.spread([value.lower() == "true" for value in column.values])
        figures = column.figures
        present = figures.codes[figures.codes >= 0]
        sample = [figures.values[code] for code in present[:: 1 + len(present) // _SAMPLED_CELLS]]
        if np.isfinite(np.fmax(*read_numbers(sample).values.values())).mean() > 0.5:
            readings = read_numbers(figures.values)
            is_code = is_categorical and any(re.match(r"0\d", value) for value in figures.values)
            if (
                self.keeps_spellings
                and not is_code
                and (ids := _long_integers(figures, readings)) is not None
            ):
                return ids
            if (
                readings.marks
                and len(readings.units) <= 1
                and not is_code
                and not _lose_digits(figures, readings)
            ):
                return self._numbers(figures, readings, is_last_try)
            if not (is_categorical or (readings.marks and len(readings.units) <= 1)):
                self._refuse_spoilt_numbers(figures, readings)
        elif not (is_categorical or self.keeps_dates) and times.share_of_times(sample) >= _MOSTLY:
            return self._times(figures, is_last_try)
        is_kept = self.keeps_spellings or is_categorical or len(column.values) > _MOST_UNIFIED
        return column.spread(column.values if is_kept else self._unified(column))

    def _unified(self, column: _Column) -> list[str]:
        """Each value in the commonest of the spellings that differ from it only in case, spacing or a last point."""
        keys = list(map(_spelling_key, column.values))
        rare_first = np.bincount(column.codes[column.codes >= 0]).argsort(kind="stable").tolist()
        commonest = {keys[code]: column.values[code] for code in rare_first}
        levels = [commonest[key] for key in keys]
        changes = {
            value: level
            for value, level in zip(column.values, levels, strict=True)
            if value != level
        }
        if changes:
            common = common_levels(column.name, column.spread(levels).value_counts().to_dict())
            shown = [
                f"{value!r} as {level!r}" for value, level in changes.items() if level in common
            ]
            if len(shown) < len(changes):
                shown.append(f"{counted(len(changes) - len(shown), 'spelling')} as a commoner one")
            self.notes[column.name].append(
                f"Column {column.name!r} is read with {listing(shown, 3)}."
            )
        return levels

    def _numbers(
        self, column: _Column, readings: Readings, is_last_try: bool
    ) -> "pd.Series[Any] | None":
        marks = readings.marks
        if len(marks) == 1:
            self._marks |= set(marks)
            self._marks_by_comma |= (
                set(marks) if any("," in value for value in column.values) else set()
            )
        elif readings.doubtful.any():
            if not is_last_try:
                return None
            marks = [self._settled_mark(column, int(readings.doubtful.argmax()))]
        values = readings.values[marks[0]]
        if readings.units == {"%"}:
            self.notes[column.name].append(
                f"Column {column.name!r} is read as fractions: 12% is 0.12."
            )
        is_whole = bool((np.abs(values) < LARGE).all() and (values % 1 == 0).all())
        return column.spread(values.astype(np.int64) if is_whole else values)

    def _settled_mark(self, column: _Column, doubtful: int) -> str:
        known = self._marks_by_comma
        if "," not in column.values[doubtful]:
            # Files with semicolons come from places that group thousands with a point.
            known = self._marks or (set() if self.separator == ";" else {"."})
        if self.reading.decimal is None and len(known) != 1:
            raise InputError(
                f"{self._cell(column, doubtful)}, which is one number with a decimal point and another with a decimal "
                "comma. Say which the file uses: --decimal . or --decimal ,"
            )
        return self.reading.decimal or next(iter(known))

    def _refuse_spoilt_numbers(self, column: _Column, readings: Readings) -> None:
        if column.share(is_number := np.isfinite(np.fmax(*readings.values.values()))) < _MOSTLY:
            if _FEW_VALUES < len(column.values) <= len(column.codes) / 2:
                self._note_text(
                    column,
                    int(is_number.argmin()),
                    "so it is read as a category, although most of it is numbers",
                )
            return
        is_read = max(
            (np.isfinite(values) for values in readings.values.values()), key=column.share
        )
        if is_read.all():
            cause = f"Column {column.name!r} mixes the units {listing(sorted(readings.units))}"
        else:
            spoilt = int(is_read.argmin())
            cause = f"{self._cell(column, spoilt)}, but looks like numbers otherwise"
            if len(column.values) <= _FEW_VALUES:
                self._note_text(
                    column, spoilt, "so it is read as a category, although most of it is numbers"
                )
                return
            if len(column.values) == len(column.codes) and is_serial(readings.values["."][is_read]):
                self._note_text(
                    column, spoilt, "but otherwise numbers the rows, so it is read as an identifier"
                )
                return
        raise InputError(f"{cause}. {self._ways_out(column)}")

    def _times(self, column: _Column, is_last_try: bool) -> "pd.Series[Any] | None":
        orders = times.day_orders(column.values)
        if orders and self.reading.day_first is not None:
            orders = {self.reading.day_first}
        elif len(orders) == 1:
            self._day_orders |= orders
        elif orders and not is_last_try:
            return None
        elif orders and len(orders := self._day_orders) != 1:
            doubtful = next(i for i, value in enumerate(column.values) if times.day_orders([value]))
            raise InputError(
                f"{self._cell(column, doubtful)}, in which the day or the month may come first. "
                "Say which with --day-first true or --day-first false."
            )
        values = times.read_times(column.values, True in orders)
        if values.hasnans:
            cause = f"{self._cell(column, int(values.isna().to_numpy().argmax()))}, which is no date like its others"
            raise InputError(f"{cause}. {self._ways_out(column)}")
        for remark in times.assumptions(column.values, values):
            self.notes[column.name].append(f"Column {column.name!r} {remark}.")
        return column.spread(values)

    def _note_text(self, column: _Column, value: int, consequence: str) -> None:
        line = self._line(column, value)
        self.notes[column.name].append(
            f"Column {column.name!r} has text in line {line}, {consequence}."
        )

    def _cell(self, column: _Column, value: int) -> str:
        return f"Column {column.name!r} has {column.values[value][:60]!r} in line {self._line(column, value)}"

    def _line(self, column: _Column, value: int) -> int:
        return int(self.lines[(column.codes == value).argmax()])

    def _ways_out(self, column: _Column) -> str:
        return f"Mend it, name it as a gap with --missing, or pass {column.name!r} to --categorical or --drop."


def _spelling_key(value: str) -> str:
    key = " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
    # In a short code such as Ms or MS, the case is the meaning.
    return key if len(key) > 2 or key == "no" else value


def _long_integers(column: _Column, readings: Readings) -> "pd.Series[Any] | None":
    """Whole numbers with more digits than a float has, exactly; None for any other column."""
    if (
        not readings.marks
        or readings.doubtful.any()
        or not (np.abs(readings.values[readings.marks[0]]) >= LARGE).any()
    ):
        return None
    numbers = [whole_number(readings.marks[0], value) for value in column.values]
    # With an exponent, it is a measurement.
    if None in numbers or any("e" in value.lower() for value in column.values):
        return None
    integers = pd.Series(numbers)
    # Among NumPy's integers, a missing value would make floats of all.
    return column.spread(integers.convert_dtypes() if (column.codes < 0).any() else integers)


def _lose_digits(column: _Column, readings: Readings) -> bool:
    """Whether these are long codes, some of which would become the same float."""
    values = readings.values["."]
    return bool(
        values.max() >= LARGE
        and len(np.unique(values)) < len(values)
        and all(map(str.isdigit, column.values))
    )
