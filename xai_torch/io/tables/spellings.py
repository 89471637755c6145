"""Missing values, numbers and dates as people and spreadsheets spell them."""

import math
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# "None" is left out on purpose: it is a common category.
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "NaT", "\\N"]
)
# These are missing values only among numbers or times.
PLACEHOLDER = re.compile(
    r"[-.\u2013\u2014]+|#[A-Z/0]+[!?]?|n\.?/?a\.?|null|nan|none|missing|unknown", re.IGNORECASE
)

_UNIT = r"[$€£¥₹₩%]|USD|EUR|GBP|CHF|JPY|R\$|US\$"
_NUMBER = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{_UNIT})? ?(?P<inner>[-+(]?)(?P<digits>[.,]?\d[\d.,' ]*?)"
    rf"(?P<power>[eE][-+]?\d+)? ?(?P<after>{_UNIT})? ?(?P<end>[-)]?)"
)
# Under each decimal separator, the whole part (in groups of three or as in India) and the fraction.
_DIGITS = {
    decimal: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
        rf"(?:\{decimal}(\d*))?"
    )
    for decimal, group in ((".", ","), (",", r"\."))
}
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


class Numbers(NamedTuple):
    """Some cells' values under each decimal separator, or NaN; and their currencies or `%`."""

    values: dict[str, NDArray[np.float64]]
    units: set[str]

    @property
    def separators(self) -> list[str]:
        """Those under which every cell is a number."""
        return [decimal for decimal, values in self.values.items() if not np.isnan(values).any()]

    @property
    def is_number(self) -> NDArray[np.bool_]:
        return np.isfinite(self.values["."]) | np.isfinite(self.values[","])

    @property
    def is_ambiguous(self) -> NDArray[np.bool_]:
        """The cells, such as 1,234, that are another number under each separator."""
        point, comma = self.values["."], self.values[","]
        return np.isfinite(point) & np.isfinite(comma) & np.not_equal(point, comma)


def parse_numbers(cells: list[str]) -> Numbers:
    """A cell's values do not depend on the other cells."""
    text = "".join(cells)
    decimal, other = (",", ".") if "," in text else (".", ",")
    # Most columns end here. Python alone reads 1_000.
    if "_" not in text and other not in text:
        plain = [cell.replace(",", ".") for cell in cells] if decimal == "," else cells
        with suppress(ValueError):
            values = np.array(plain, np.float64)
            return Numbers({decimal: values, other: _as_thousands(plain, values)}, set())
    spelled = [_python_spellings(cell) for cell in cells]
    both = {one: np.array([float(texts[one]) for texts, _ in spelled]) for one in _DIGITS}
    return Numbers(both, {unit for _, unit in spelled if unit})


def _as_thousands(cells: list[str], values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The same cells if their point can only group thousands."""
    points = np.fromiter(map(str.find, cells, repeat(".")), int)
    others = np.where(points < 0, values, np.nan)
    likely = np.flatnonzero(points == np.fromiter(map(len, cells), int) - 4).tolist()
    grouped = [i for i in likely if _THREE_DECIMALS.fullmatch(cells[i])]
    others[grouped] = np.round(1000 * values[grouped])
    return others


def whole_number(cell: str, decimal: str) -> int | None:
    """A cell with all its digits, which a float rounds from 2^53 on; None unless it is whole."""
    text = _python_spellings(cell)[0][decimal]
    if float(text) == 0:
        return 0
    if not math.isfinite(float(text)):
        return None
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else None


def is_serial(distinct: NDArray[np.float64]) -> bool:
    """Whether distinct numbers are whole, and lie so densely that measurements would repeat."""
    count = len(distinct)
    return bool((distinct % 1 == 0).all() and np.ptp(distinct) < min(3, max(1, count / 30)) * count)


def _python_spellings(cell: str) -> tuple[dict[str, str], str]:
    """The cell under each decimal separator as Python spells a number, or "nan"; and its unit."""
    texts = dict.fromkeys(_DIGITS, "nan")
    # Spreadsheets mark a number as text with a leading apostrophe, or as ="1".
    text = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES).lstrip("'=").strip('"')
    match = _NUMBER.fullmatch(text)
    signs = match and match["sign"] + match["inner"] + match["end"]
    if not match or signs not in ("", "+", "-", "()"):
        return texts, ""
    unit = (match["before"] or "") + (match["after"] or "")
    power = int((match["power"] or "e0")[1:]) - (2 if unit == "%" else 0)
    sign = "-" if signs in ("-", "()") else ""
    for decimal, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(match["digits"]):
            texts[decimal] = f"{sign}{re.sub(r'[^0-9]', '', parts[1])}.{parts[2] or 0}e{power}"
    return texts, unit


def share_of_times(cells: Sequence[str]) -> float:
    # 2010-11 and 2011-12 are seasons.
    if all(one[:4].isdecimal() and one[4:] == f"-{(int(one[:4]) + 1) % 100:02}" for one in cells):
        return 0.0
    return sum(bool(_date_match(cell) or _DURATION.fullmatch(cell)) for cell in cells) / len(cells)


def day_orders(cells: Sequence[str]) -> set[bool]:
    """Whether the day comes first in dates such as 01/02/2024: both answers if both fit."""
    pairs = [(int(match[1]), int(match[3])) for match in map(_YEAR_LAST.fullmatch, cells) if match]
    if all(first == second for first, second in pairs):
        return set()
    day_first = sum(first > 12 for first, _ in pairs)
    month_first = sum(second > 12 for _, second in pairs)
    return {True, False} if day_first == month_first == 0 else {day_first > month_first}


def parse_times(cells: Sequence[str], day_first: bool) -> tuple["pd.Series[Any]", list[str]]:
    """The times, with NaT where a cell is none; and what had to be assumed for that."""
    if all(map(_DURATION.fullmatch, cells)):
        durations = [f"{cell}:00" if cell.count(":") == 1 else cell for cell in cells]
        return pd.Series(pd.to_timedelta(durations)), []
    matches = list(map(_date_match, cells))
    years = _full_years({_short_year(match) for match in matches if match} - {""})
    has_zones = len({match["zone"] for match in matches if match}) > 1
    texts = pd.Series(
        [one and _unambiguous(one, day_first, years) for one in matches], dtype=object
    )
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, errors="coerce", format="mixed", utc=has_zones)
    assumptions = []
    if years:
        span = f"from {times.min().year} to {times.max().year}"
        assumptions.append(f"has two-digit years, and is read as running {span}")
    if has_zones:
        assumptions.append("has times in several zones, and is read in UTC")
    return times, assumptions


def independent_times(cells: Sequence[str]) -> list[list[int]]:
    """The positions of times, in groups that `parse_times` reads as it would each cell alone.

    The century of a two-digit year depends on the other cells, so such a time is in no group.
    """
    groups: dict[Any, list[int]] = defaultdict(list)
    for position, cell in enumerate(cells):
        match = _date_match(cell)
        if match and not _short_year(match):
            groups[match["zone"], *day_orders([cell])].append(position)
        elif _DURATION.fullmatch(cell):
            groups["duration"].append(position)
    return list(groups.values())


def _date_match(cell: str) -> re.Match[str] | None:
    for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH, _SHORT_ISO):
        if match := form.fullmatch(cell):
            return match
    return None


def _short_year(match: re.Match[str]) -> str:
    return match.groupdict().get("short_year") or ""


def _full_years(texts: set[str]) -> dict[str, int]:
    """The years as close together as can be, so that births from 45 to 99 lie in one century."""
    if not texts:
        return {}
    short = sorted(map(int, texts))
    latest = short[np.diff(short, append=short[0] + 100).argmax()]
    end = latest + (2000 if latest <= _LAST_SHORT_YEAR else 1900)
    return {text: end - (latest - int(text)) % 100 for text in texts}


def _unambiguous(match: re.Match[str], day_first: bool, years: dict[str, int]) -> str | None:
    text = match.string
    short = _short_year(match)
    if match.re is _YEAR_LAST:
        day, month = match.group(1, 3) if day_first else match.group(3, 1)
        date = f"{years.get(short, match[4])}-{int(month):02}-{int(day):02}"
        # pandas would swap the two to make a date of it.
        return None if int(month) > 12 else date + (match["time"] or "")
    if not short:
        return text
    start, end = match.span("short_year")
    return f"{text[:start]}{years[short]}{text[end:]}"
