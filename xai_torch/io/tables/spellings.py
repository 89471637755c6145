"""Missing values, numbers and dates as people and spreadsheets spell them.

Each is only respelt here, so that NumPy or pandas can parse it.
"""

import math
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

TEXT = np.dtypes.StringDType()
# "None" is left out on purpose: it is a common category.
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N"]
)
# These are missing values only among numbers or times.
PLACEHOLDER = re.compile(
    r"[-.\u2013\u2014]+|#[A-Z/0]+[!?]?|n\.?/?a\.?|null|nan|none|missing|unknown", re.IGNORECASE
)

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
