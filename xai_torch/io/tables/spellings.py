"""Missing values, numbers and dates as people and spreadsheets spell them.

Each is only respelt here, so that NumPy or pandas can parse it. What a cell leaves open, `explain`
settles on the whole file and `batch` on its start, by the same rules.
"""

import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.errors import InputError
from xai_torch.io.tables import Reading

T = TypeVar("T")
TEXT = np.dtypes.StringDType()
# "None" is left out on purpose: it is a common category.
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N"]
)
# These are missing values only among numbers or times.
PLACEHOLDER = re.compile(
    r"[-.\u2013\u2014]+|#[A-Z/0]+[!?]?|n\.?/?a\.?|null|nan|none|missing|unknown", re.IGNORECASE
)

INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
DECIMALS = (".", ",")
_UNIT = r"[$€£¥₹₩%]|USD|EUR|GBP|CHF|JPY|R\$|US\$"
_NUMBER = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{_UNIT})? ?(?P<inner>[-+(]?)(?P<digits>[.,]?\d[\d.,' ]*?)"
    rf"(?P<power>[eE][-+]?\d+)? ?(?P<after>{_UNIT})? ?(?P<end>[-)]?)"
)
# Under each decimal separator, the whole part (in groups of three or as in India) and the fraction.
_DIGITS = [
    re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:\{group}\d\d)+\{group}\d{{3}})"
        rf"(?:\{decimal}(\d*))?"
    )
    for decimal, group in (DECIMALS, DECIMALS[::-1])
]
_LOOKALIKES = str.maketrans({"−": "-", "\u2013": "-", "\u2019": "'"})
_THREE_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")

_TIME_OF_DAY = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([AaPp]\.?[Mm]\.?)?"
_TIME = rf"(?P<time>(T|,? +(at )?){_TIME_OF_DAY} ?(?P<zone>Z|UTC|GMT|[-+]\d\d(:?\d\d)?)?)?"
_DAY = r"\d{1,2}(st|nd|rd|th|\.)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(\d{4}|(?P<short_year>\d\d))"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d{{1,2}}\1\d{{1,2}}{_TIME}")
# A version such as 1.2.10 is no date.
_YEAR_LAST = re.compile(
    rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d{{1,2}})([-/.])(\d{{1,2}})\2{_YEAR}{_TIME}"
)
_NAMED_MONTH = re.compile(
    rf"([a-z]{{3,9}},? )?(({_DAY}[- /]?{_MONTH}[- /,]*|{_MONTH} {_DAY},? ){_YEAR}"
    rf"|{_MONTH}[- ]\d{{4}}){_TIME}",
    re.IGNORECASE,
)
_SHORT_ISO = re.compile(r"\d{8}T\d{6}(?P<zone>Z)?|(1[89]|20)\d\d-(0[1-9]|1[0-2])")
_DURATION = re.compile(r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?")
_LAST_SHORT_YEAR = 49

# Fewer cells than this, or than this share of the ambiguous ones, may be slips of the hand. The
# share is well below the tenth of all numbers with three decimals that end in 0 and drop it.
_FIRM_ROWS = 3
_FIRM_SHARE = 0.03
# But 0,125 and 1.234,5 are none.
_NO_SLIP = re.compile(r"[.,]\d{3}")


@dataclass(frozen=True)
class TextColumn:
    """A column as its distinct `values`, and each row's position among them or -1 if missing."""

    name: str
    values: NDArray[Any]
    codes: NDArray[np.intp]
    lines: Sequence[int]

    @classmethod
    def of(
        cls, name: str, cells: Any, lines: Sequence[int], missing: Collection[str]
    ) -> "TextColumn":
        codes, texts = pd.factorize(np.asarray(cells, object))
        is_missing = np.fromiter(map(missing.__contains__, texts), bool)
        return cls(name, texts.astype(TEXT), codes, lines).without(is_missing)

    def without(self, is_missing: Any) -> "TextColumn":
        if not is_missing.any():
            return self
        positions = np.append(np.where(is_missing, -1, (~is_missing).cumsum() - 1), -1)
        return replace(self, values=self.values[~is_missing], codes=positions[self.codes])

    def placeholders(self) -> NDArray[np.bool_]:
        """Which values stand for a missing one among numbers or times."""
        texts = self.values
        # None begins as a number does, and comparing is much quicker than matching.
        found = ~(((texts >= "0") & (texts < ":")) | ((texts >= "-0") & (texts < "-:")))
        found[found] = [bool(PLACEHOLDER.fullmatch(text)) for text in texts[found].tolist()]
        return found

    def commas(self) -> Any:
        return np.strings.find(self.values, ",") >= 0

    @cached_property
    def parsed(self) -> tuple[NDArray[np.float64], set[str]]:
        return parse_numbers(self.values.tolist())

    def numbers(self, decimal: str) -> Any:
        return self.parsed[0][DECIMALS.index(decimal)]

    @property
    def is_read(self) -> Any:
        """`[2, values]` which are numbers under each decimal separator."""
        return ~np.isnan(self.parsed[0])

    @property
    def counts(self) -> NDArray[np.intp]:
        """The rows that have each value."""
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def spread(self, values: Any) -> "pd.Series[Any]":
        """A cell for each row, from one for each value."""
        return pd.Series(values).reindex(self.codes).reset_index(drop=True)

    def line(self, is_meant: Any) -> int:
        """The first one with any of these values."""
        return self.lines[int((self.codes == is_meant.argmax()).argmax())]

    def cell(self, is_meant: Any) -> str:
        """The start of a message about the first of these values."""
        text = self.values[is_meant.argmax()][:60]
        return f"Column {self.name!r} has {text!r} in line {self.line(is_meant)}"


class _Evidence:
    """What a column's own cells say of its decimal separator.

    Attributes:
        decimal, votes: The separator under which alone the most rows are numbers, and how many.
        enough: The votes that it takes to settle its cells such as 1,234, which are another number
            under each separator.
        is_firm: Whether its own votes decide, whatever else is known.
        doubts: Unless they do, which values are such cells with a comma, or else with a point.
        mark: That comma or point; empty without any doubt.
    """

    def __init__(self, column: TextColumn) -> None:
        is_read, counts = column.is_read, column.counts
        voters = is_read & ~is_read[::-1]
        best = (voters @ counts).argmax()
        self.decimal = DECIMALS[best]
        self.votes = int(voters[best] @ counts)
        is_ambiguous = is_read.all(0) & (column.numbers(".") != column.numbers(","))
        share = _FIRM_SHARE * (is_ambiguous @ counts)
        self.enough = min(_FIRM_ROWS, share)
        self.is_firm = self.votes >= max(_FIRM_ROWS, share) or any(
            map(_NO_SLIP.search, column.values[voters[best]].tolist())
        )
        self.doubts = is_ambiguous
        self.mark = ""
        if is_ambiguous.any() and not self.is_firm:
            with_comma = is_ambiguous & column.commas()
            self.mark = "," if with_comma.any() else "."
            self.doubts = with_comma if with_comma.any() else is_ambiguous


class Notation:
    """A column's own cells decide if they are clear, then the flag, then the other columns.

    Attributes:
        notes: By column, what was assumed. They go into reports, so they quote no value that
            could identify someone.
    """

    def __init__(
        self,
        numbers: list[TextColumn],
        times: Iterable[TextColumn],
        reading: Reading,
        delimiter: str,
    ) -> None:
        self.notes: dict[str, list[str]] = defaultdict(list)
        self._reading = reading
        self._evidence = {column.name: _Evidence(column) for column in numbers}
        voting = [one for one in self._evidence.values() if one.votes]
        marks = {one.mark for one in self._evidence.values()}
        self._votes = sum(one.votes for one in voting)
        self._shown = {one.decimal for one in voting}
        self._firm = {one.decimal for one in voting if one.is_firm and one.votes >= _FIRM_ROWS}
        # Programs write points where people type commas, so 0.5 says nothing of 1,234.
        self._with_commas = self._shown & {","}
        for column in numbers if "," in marks else ():
            if self._evidence[column.name].votes and column.commas().any():
                self._with_commas.add(self._evidence[column.name].decimal)
        # Files with semicolons come from places that group thousands with a point.
        self._default = None if delimiter == ";" else "."
        self._doubts_points = "." in marks
        self._orders = {one.name: day_orders(one.values.tolist()) for one in times}

    def decimal(self, column: TextColumn, is_whole: bool = False) -> str:
        """`is_whole` says that the model knows the column as whole numbers."""
        evidence = self._evidence[column.name]
        flag = self._reading.decimal
        stated = flag or _only(self._firm)
        if not evidence.mark:
            # A stray 7,5 is reported where 7.925 was taken to have a decimal point.
            is_stray = self._doubts_points and self._default and not (stated or evidence.is_firm)
            if evidence.votes and not is_stray:
                return evidence.decimal
            return stated or self._default or _only(self._shown) or ","
        decimal = flag or self._by_others(evidence, is_whole)
        if decimal is None:
            raise ambiguous_decimal(column, evidence.doubts)
        is_usual = decimal == evidence.mark == "." and not is_whole
        if self._shown - {decimal} or not (flag or is_usual):
            value = "1.234" if decimal == evidence.mark else "1234"
            other = "," if decimal == "." else "."
            text = f"is read with 1{evidence.mark}234 as {value}"
            self.note(column, f"{text}. If that is wrong, pass --decimal {other} instead")
        return decimal

    def day_first(self, column: TextColumn) -> bool | None:
        """None if nothing tells, and nothing depends on it."""
        if self._reading.day_first is not None:
            return self._reading.day_first
        orders = self._orders[column.name]
        shown = {min(both) for both in self._orders.values() if len(both) == 1}
        day_first = _only(orders if len(orders) == 1 else shown)
        if orders and day_first is None:
            is_open = np.array([bool(day_orders([text])) for text in column.values])
            raise InputError(
                f"{column.cell(is_open)}, in which the day or the month may come first. "
                "Say which with --day-first true or --day-first false."
            )
        return day_first

    def note(self, column: TextColumn, text: str) -> None:
        self.notes[column.name].append(f"Column {column.name!r} {text}.")

    def _by_others(self, evidence: _Evidence, is_whole: bool) -> str | None:
        if evidence.mark == "." and self._default:
            return _only(self._firm) or self._default
        if self._votes < evidence.enough:
            return None
        # 90,75 among cells like 52,849 is no slip where another column has that separator too.
        if evidence.votes and evidence.decimal == evidence.mark and evidence.mark in self._firm:
            return evidence.decimal
        if evidence.mark == ".":
            return _only(self._shown)
        return _only(self._with_commas) or (_only(self._shown) if is_whole else None)


def ambiguous_decimal(column: TextColumn, is_meant: Any) -> InputError:
    return InputError(
        f"{column.cell(is_meant)}, so its numbers may have a decimal point or a decimal comma. "
        "Say which the file uses: --decimal . or --decimal ,"
    )


def _only(values: set[T]) -> T | None:
    return next(iter(values)) if len(values) == 1 else None


def parse_numbers(cells: list[str]) -> tuple[NDArray[np.float64], set[str]]:
    """`[2, cells]` their values under each of `DECIMALS`, or NaN; and their currencies or `%`."""
    text = "".join(cells)
    has_comma = "," in text
    # Most columns end here. Python alone reads 1_000.
    if "_" not in text and not (has_comma and "." in text):
        plain = [cell.replace(",", ".") for cell in cells] if has_comma else cells
        with suppress(ValueError):
            values = np.array(plain, np.float64)
            both = np.stack([values, _as_thousands(plain, values)])
            return both[::-1] if has_comma else both, set()
    spellings, units = zip(*map(_python_spellings, cells), strict=True)
    return np.array(spellings, np.float64).T, set(units) - {""}


def whole_number(cell: str, decimal: str) -> int | None:
    """A cell with all its digits, which a float rounds from 2^53 on; None unless it is whole."""
    text = _python_spellings(cell)[0][DECIMALS.index(decimal)]
    if not math.isfinite(float(text)):
        return None
    # Decimal refuses an exponent that is far too small.
    number = Decimal(text if float(text) else 0)
    return int(number) if number == number.to_integral_value() else None


def is_serial(distinct: NDArray[np.float64]) -> bool:
    """Whether distinct numbers are whole, and lie so densely that measurements would repeat."""
    count = len(distinct)
    if not np.isfinite(distinct).all():
        return False
    return bool((distinct % 1 == 0).all() and np.ptp(distinct) < min(3, max(1, count / 30)) * count)


def _as_thousands(cells: list[str], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The same cells if their point can only group thousands."""
    points = np.fromiter(map(str.find, cells, repeat(".")), int)
    others = np.where(points < 0, values, np.nan)
    likely = np.flatnonzero(points == np.fromiter(map(len, cells), int) - 4).tolist()
    grouped = [i for i in likely if _THREE_DECIMALS.fullmatch(cells[i])]
    others[grouped] = np.round(1000 * values[grouped])
    return others


def _python_spellings(cell: str) -> tuple[list[str], str]:
    """The cell under each decimal separator as Python spells a number, or "nan"; and its unit."""
    # Spreadsheets mark a number as text with a leading apostrophe, or as ="1".
    text = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES).lstrip("'=").strip('"')
    if INFINITE.fullmatch(text):
        return [text, text], ""
    match = _NUMBER.fullmatch(text)
    signs = match and match["sign"] + match["inner"] + match["end"]
    if not match or signs not in ("", "+", "-", "()"):
        return ["nan", "nan"], ""
    unit = (match["before"] or "") + (match["after"] or "")
    power = int((match["power"] or "e0")[1:]) - (2 if unit == "%" else 0)
    sign = "-" if signs in ("-", "()") else ""
    return [
        f"{sign}{re.sub(r'[^0-9]', '', parts[1])}.{parts[2] or 0}e{power}" if parts else "nan"
        for parts in [pattern.fullmatch(match["digits"]) for pattern in _DIGITS]
    ], unit


def share_of_times(cells: Sequence[str]) -> float:
    # 2010-11 and 2011-12 are seasons.
    if all(one[:4].isdecimal() and one[4:] == f"-{(int(one[:4]) + 1) % 100:02}" for one in cells):
        return 0.0
    return sum(bool(_date_match(cell) or _DURATION.fullmatch(cell)) for cell in cells) / len(cells)


def zone_of(cell: str) -> str:
    """Cells with the same answer can be parsed together. It is empty for a time without a zone."""
    match = _date_match(cell)
    if match:
        return match["zone"] or ""
    return "duration" if _DURATION.fullmatch(cell) else ""


def day_orders(cells: Sequence[str]) -> set[bool]:
    """Whether the day comes first in dates such as 01/02/2024: both answers if both fit."""
    pairs = [(int(match[1]), int(match[3])) for match in map(_YEAR_LAST.fullmatch, cells) if match]
    if all(first == second for first, second in pairs):
        return set()
    day_first = sum(first > 12 for first, _ in pairs)
    month_first = sum(second > 12 for _, second in pairs)
    return {True, False} if day_first == month_first == 0 else {day_first > month_first}


def years_and_zones(cells: Sequence[str]) -> tuple[dict[str, int], bool]:
    """The year that each two-digit one stands for, and whether there are several zones.

    The years lie as close together as they can, so that births from 45 to 99 are in one century.
    """
    found = {(_short_year(match), match["zone"]) for match in map(_date_match, cells) if match}
    has_zones = len({zone for _, zone in found}) > 1
    short = {text: int(text) for text, _ in found if text}
    if not short:
        return {}, has_zones
    ordered = sorted(short.values())
    latest = ordered[np.diff(ordered, append=ordered[0] + 100).argmax()]
    end = latest + (2000 if latest <= _LAST_SHORT_YEAR else 1900)
    return {text: end - (latest - year) % 100 for text, year in short.items()}, has_zones


def parse_times(
    cells: Sequence[str], day_first: bool | None, years: Mapping[str, int], utc: bool = False
) -> "pd.Series[Any]":
    """NaT for a cell that is no time, or that needs a `day_first` or a year which is not given."""
    if all(map(_DURATION.fullmatch, cells)):
        durations = [f"{cell}:00" if cell.count(":") == 1 else cell for cell in cells]
        return pd.Series(pd.to_timedelta(durations))
    texts = pd.Series([_unambiguous(cell, day_first, years) for cell in cells], dtype=object)
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(texts, errors="coerce", format="mixed", utc=utc)


def _date_match(cell: str) -> re.Match[str] | None:
    for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH, _SHORT_ISO):
        if match := form.fullmatch(cell):
            return match
    return None


def _short_year(match: re.Match[str]) -> str | None:
    return match["short_year"] if match.re in (_YEAR_LAST, _NAMED_MONTH) else None


def _unambiguous(cell: str, day_first: bool | None, years: Mapping[str, int]) -> str | None:
    match = _date_match(cell)
    if match is None:
        return None
    short = _short_year(match)
    if short:
        start, end = match.span("short_year")
        cell = f"{cell[:start]}{years.get(short)}{cell[end:]}"
        return _unambiguous(cell, day_first, {}) if short in years else None
    if match.re is not _YEAR_LAST:
        return cell
    orders = day_orders([cell]) if day_first is None else {day_first}
    day, month = map(int, match.group(1, 3) if True in orders else match.group(3, 1))
    # pandas would swap a month above 12 with the day, to make a date of it.
    if len(orders) > 1 or month > 12:
        return None
    return f"{match[4]}-{month:02}-{day:02}{match['time'] or ''}"


def name_key(name: str) -> str:
    """A header cell may be broken over several lines."""
    return " ".join(name.split()).casefold()
