"""A file's columns of text, and the decimal separator and order of day and month in each.

`explain` settles them on the whole file and `batch` on its start, by the same rules.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.errors import InputError
from xai_torch.io.tables.options import Reading
from xai_torch.io.tables.spellings import PLACEHOLDER, Numbers, day_orders, parse_numbers

T = TypeVar("T")
TEXT = np.dtypes.StringDType()
# Fewer cells than this, or than this share of the ambiguous ones, may be slips of the hand. The
# share is well below the tenth of all numbers with three decimals that end in 0 and drop it.
_FIRM_ROWS = 3
_FIRM_SHARE = 0.03
# But 0,125 and 1.234,5 are none.
_NO_SLIP = re.compile(r"[.,]\d{3}")


@dataclass(frozen=True)
class TextColumn:
    """A column as its distinct `values`, and each row's position among them or -1 if missing.

    Attributes:
        lines: The file's line of each row.
    """

    name: str
    values: NDArray[Any]
    codes: NDArray[np.intp]
    lines: Sequence[int] | NDArray[np.int64]

    @classmethod
    def of(
        cls, name: str, cells: NDArray[Any], lines: Any, missing: Collection[str]
    ) -> "TextColumn":
        """`cells` are text without padding."""
        codes, texts = pd.factorize(cells.astype(object, copy=False))
        is_missing = np.fromiter(map(missing.__contains__, texts), bool)
        return cls(name, texts.astype(TEXT), codes, lines).without(is_missing)

    def without(self, is_missing: Any) -> "TextColumn":
        is_kept = ~np.asarray(is_missing, bool)
        if is_kept.all():
            return self
        positions = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)
        return replace(self, values=self.values[is_kept], codes=positions[self.codes])

    def placeholders(self) -> NDArray[np.bool_]:
        """Which values stand for a missing one among numbers or times."""
        texts = self.values
        # None begins as a number does, and comparing is much quicker than matching.
        is_like_number = ((texts >= "0") & (texts < ":")) | ((texts >= "-0") & (texts < "-:"))
        found = ~is_like_number
        found[found] = [bool(PLACEHOLDER.fullmatch(text)) for text in texts[found].tolist()]
        return found

    @cached_property
    def numbers(self) -> Numbers:
        return parse_numbers(self.values.tolist())

    @property
    def counts(self) -> NDArray[np.intp]:
        """The rows that have each value."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def share(self, is_counted: NDArray[np.bool_]) -> float:
        return float(np.average(is_counted, weights=self.counts))

    def spread(self, values: Any) -> "pd.Series[Any]":
        """A cell for each row, from one for each value."""
        return pd.Series(values).reindex(self.codes).reset_index(drop=True)

    def line_of(self, value: int | np.integer[Any]) -> int:
        return int(self.lines[(self.codes == value).argmax()])

    def cell(self, value: int | np.integer[Any]) -> str:
        """The start of a message about a value."""
        return f"Column {self.name!r} has {self.values[value][:60]!r} in line {self.line_of(value)}"


class _Evidence:
    """What a column's own cells say of its decimal separator.

    Attributes:
        decimal, votes: The separator under which alone the most rows are numbers, and how many.
        ambiguous: The number of rows that are another number under each.
        is_firm: Whether the votes decide this column, whatever else is known.
    """

    def __init__(self, column: TextColumn) -> None:
        self.column = column
        numbers, counts = column.numbers, column.counts
        voters = {
            decimal: np.isfinite(numbers.values[decimal]) & np.isnan(numbers.values[other])
            for decimal, other in (".,", ",.")
        }
        self.decimal = max(voters, key=lambda decimal: counts[voters[decimal]].sum())
        self.votes = int(counts[voters[self.decimal]].sum())
        self.ambiguous = int(counts[numbers.is_ambiguous].sum())
        self.is_firm = self.votes >= max(_FIRM_ROWS, _FIRM_SHARE * self.ambiguous) or any(
            map(_NO_SLIP.search, column.values[voters[self.decimal]].tolist())
        )

    @cached_property
    def has_comma(self) -> NDArray[np.bool_]:
        return np.strings.find(self.column.values, ",") >= 0


class Notation:
    """A column's own cells decide if they are clear, then the flag, then the other columns.

    Attributes:
        decimal: The separator of each column of numbers.
        day_first: For each column of times; None if nothing tells.
        errors: For each column whose values depend on a choice that nothing settles.
        borrowed: The columns in which only another's decimal point says that 1,234 is 1234.
    """

    def __init__(
        self,
        numbers: Iterable[TextColumn],
        times: Iterable[TextColumn],
        reading: Reading,
        delimiter: str,
    ) -> None:
        self.decimal: dict[str, str] = {}
        self.day_first: dict[str, bool | None] = {}
        self.errors: dict[str, InputError] = {}
        self.borrowed: set[str] = set()
        self._settle_decimals(list(map(_Evidence, numbers)), reading.decimal, delimiter)
        self._settle_days(list(times), reading.day_first)

    def _settle_decimals(self, columns: list[_Evidence], flag: str | None, delimiter: str) -> None:
        firm = [one for one in columns if one.is_firm and one.votes >= _FIRM_ROWS]
        voting = [one for one in columns if one.votes]
        # Files with semicolons come from places that group thousands with a point.
        default = None if delimiter == ";" else "."
        assumed = None
        for evidence in (one for one in columns if one.ambiguous and not one.is_firm):
            column = evidence.column
            needed = min(_FIRM_ROWS, _FIRM_SHARE * evidence.ambiguous)
            hints = voting if sum(one.votes for one in voting) >= needed else []
            with_comma = column.numbers.is_ambiguous & evidence.has_comma
            if with_comma.any():
                telling = [one for one in hints if one.decimal == "," or one.has_comma.any()]
                # Beside semicolons, and in sheets, programs write points where people type commas.
                if not (telling or flag) and delimiter not in (";", ""):
                    telling = hints
                    self.borrowed.add(column.name)
                decimal = flag or _agreed([one for one in telling if one in firm] or telling)
            else:
                decimal = flag or _agreed(firm)
                assumed = assumed if decimal else default
                decimal = decimal or default or _agreed(hints)
            self.decimal[column.name] = decimal or "."
            if decimal is None:
                shown = with_comma if with_comma.any() else column.numbers.is_ambiguous
                self.errors[column.name] = ambiguous_decimal(column, int(shown.argmax()))
        usual = flag or _agreed(firm) or default or _agreed(voting) or ","
        for one in columns:
            if one.is_firm:
                self.decimal[one.column.name] = one.decimal
            # A stray 7,5 is reported where 7.925 was taken to have a decimal point.
            self.decimal.setdefault(
                one.column.name, assumed or (one.decimal if one.votes else usual)
            )

    def _settle_days(self, columns: list[TextColumn], flag: bool | None) -> None:
        orders = {column.name: day_orders(column.values.tolist()) for column in columns}
        shown = {name: min(both) for name, both in orders.items() if len(both) == 1}
        usual = _only(shown.values())
        for column in columns:
            self.day_first[column.name] = shown.get(column.name, usual) if flag is None else flag
            if orders[column.name] and self.day_first[column.name] is None:
                first = next(i for i, text in enumerate(column.values) if day_orders([text]))
                self.errors[column.name] = InputError(
                    f"{column.cell(first)}, in which the day or the month may come first. "
                    "Say which with --day-first true or --day-first false."
                )


def ambiguous_decimal(column: TextColumn, value: int) -> InputError:
    return InputError(
        f"{column.cell(value)}, so its numbers may have a decimal point or a decimal comma. "
        "Say which the file uses: --decimal . or --decimal ,"
    )


def _agreed(columns: Iterable[_Evidence]) -> str | None:
    return _only(one.decimal for one in columns)


def _only(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
