"""Dates and times of day as people spell them."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd

_CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([AaPp]\.?[Mm]\.?)?"
_TIME = rf"(?P<time>(T|,? +(at )?){_CLOCK} ?(?P<zone>Z|UTC|GMT|[-+]\d\d(:?\d\d)?)?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d{1,2}(st|nd|rd|th|\.)?", r"(\d{4}|\d\d)"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d{{1,2}}\1\d{{1,2}}{_TIME}")
_NAMED = re.compile(
    rf"([a-z]{{3,9}},? )?({_DAY}[- /]?{_MONTH}[- /,]*{_YEAR}|{_MONTH} {_DAY},? {_YEAR}|{_MONTH}[- ]\d{{4}}){_TIME}",
    re.IGNORECASE,
)
# A version such as 1.2.10 is no date.
_YEAR_LAST = re.compile(rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d{{1,2}})([-/.])(\d{{1,2}})\2{_YEAR}{_TIME}")
_DURATION = re.compile(r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?")
_LAST_SHORT_YEAR = 68


def looks_like_time(cell: str) -> bool:
    return bool(_date_match(cell) or _DURATION.fullmatch(cell))


def day_orders(cells: Sequence[str]) -> set[bool]:
    """Whether the day comes first in dates such as 01/02/2024: both answers if the cells allow both."""
    fields = [(int(match[1]), int(match[3])) for match in map(_YEAR_LAST.fullmatch, cells) if match]
    if all(first == second for first, second in fields):
        return set()
    day_first, month_first = (sum(pair[i] > 12 for pair in fields) for i in (0, 1))
    return {True, False} if day_first == month_first == 0 else {day_first > month_first}


def read_times(cells: Sequence[str], day_first: bool) -> "pd.Series[Any]":
    """NaT where a cell is no time. Times that state their zone are moved to UTC."""
    if all(map(_DURATION.fullmatch, cells)):
        return pd.Series(pd.to_timedelta([cell + ":00" * (cell.count(":") == 1) for cell in cells]))
    matches = list(map(_date_match, cells))
    texts = [match and _unambiguous(match, day_first) for match in matches]
    has_zone = any(match and match["zone"] for match in matches)
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(pd.Series(texts, dtype=object), errors="coerce", format="mixed", utc=has_zone)


def _date_match(cell: str) -> re.Match[str] | None:
    return _YEAR_FIRST.fullmatch(cell) or _YEAR_LAST.fullmatch(cell) or _NAMED.fullmatch(cell)


def _unambiguous(match: re.Match[str], day_first: bool) -> str | None:
    if match.re is not _YEAR_LAST:
        return match.string
    day, month = (int(match[1]), int(match[3]))[:: 1 if day_first else -1]
    year = (
        int(match[4]) if len(match[4]) == 4 else int(match[4]) + (2000 if int(match[4]) <= _LAST_SHORT_YEAR else 1900)
    )
    # pandas would swap the two to make a date of it.
    return None if month > 12 else f"{year:04}-{month:02}-{day:02}{match['time'] or ''}"
