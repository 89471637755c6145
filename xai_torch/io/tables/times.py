"""Dates and times of day as people spell them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

_CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([AaPp]\.?[Mm]\.?)?"
_TIME = rf"(?P<time>(T|,? +(at )?){_CLOCK} ?(?P<zone>Z|UTC|GMT|[-+]\d\d(:?\d\d)?)?)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d{1,2}(st|nd|rd|th|\.)?", r"(\d{4}|(?P<short_year>\d\d))"
_YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d{{1,2}}\1\d{{1,2}}{_TIME}")
_SHORT_ISO = re.compile(r"\d{8}T\d{6}(?P<zone>Z)?|(1[89]|20)\d\d-(0[1-9]|1[0-2])")
_NAMED = re.compile(
    rf"([a-z]{{3,9}},? )?(({_DAY}[- /]?{_MONTH}[- /,]*|{_MONTH} {_DAY},? ){_YEAR}|{_MONTH}[- ]\d{{4}}){_TIME}",
    re.IGNORECASE,
)
# A version such as 1.2.10 is no date.
_YEAR_LAST = re.compile(
    rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d{{1,2}})([-/.])(\d{{1,2}})\2{_YEAR}{_TIME}"
)
_DURATION = re.compile(r"\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?")
_LAST_SHORT_YEAR = 49


def share_of_times(cells: Sequence[str]) -> float:
    # 2010-11 and 2011-12 are seasons.
    if all(
        cell[:4].isdecimal() and cell[4:] == f"-{(int(cell[:4]) + 1) % 100:02}" for cell in cells
    ):
        return 0.0
    return sum(bool(_date_match(cell) or _DURATION.fullmatch(cell)) for cell in cells) / len(cells)


def day_orders(cells: Sequence[str]) -> set[bool]:
    """Whether the day comes first in dates such as 01/02/2024: both answers if the cells allow both."""
    fields = [(int(match[1]), int(match[3])) for match in map(_YEAR_LAST.fullmatch, cells) if match]
    if all(first == second for first, second in fields):
        return set()
    day_first, month_first = (sum(pair[i] > 12 for pair in fields) for i in (0, 1))
    return {True, False} if day_first == month_first == 0 else {day_first > month_first}


def read_times(cells: Sequence[str], day_first: bool) -> "pd.Series[Any]":
    """NaT where a cell is no time. Times in several zones are moved to UTC."""
    if all(map(_DURATION.fullmatch, cells)):
        return pd.Series(pd.to_timedelta([cell + ":00" * (cell.count(":") == 1) for cell in cells]))
    matches = list(map(_date_match, cells))
    years = _full_years(_short_years(matches))
    texts = pd.Series(
        [match and _unambiguous(match, day_first, years) for match in matches], dtype=object
    )
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(texts, errors="coerce", format="mixed", utc=len(_zones(matches)) > 1)


def alike(cells: Sequence[str]) -> list[list[int]]:
    """The positions of the times, in groups that `read_times` reads just as it would read each cell alone."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for position, cell in enumerate(cells):
        if match := _date_match(cell):
            groups[match["zone"], *day_orders([cell])].append(position)
        elif _DURATION.fullmatch(cell):
            groups["duration",].append(position)
    return list(groups.values())


def has_short_year(cell: str) -> bool:
    return bool(_short_years([_date_match(cell)]))


def assumptions(cells: Sequence[str], times: "pd.Series[Any]") -> list[str]:
    """What `read_times` had to choose."""
    matches, remarks = list(map(_date_match, cells)), []
    if _short_years(matches):
        remarks.append(
            f"has two-digit years, and is read as running from {times.min().year} to {times.max().year}"
        )
    return remarks + ["has times in several zones, and is read in UTC"] * (len(_zones(matches)) > 1)


def _date_match(cell: str) -> re.Match[str] | None:
    return next(
        filter(
            None, (form.fullmatch(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _NAMED, _SHORT_ISO))
        ),
        None,
    )


def _zones(matches: Sequence[re.Match[str] | None]) -> set[str | None]:
    return {match["zone"] for match in matches if match}


def _short_years(matches: Sequence[re.Match[str] | None]) -> list[int]:
    return sorted(
        {int(year) for match in matches if match and (year := match.groupdict().get("short_year"))}
    )


def _full_years(short: list[int]) -> dict[int, int]:
    """The years as close together as they can be, so that birth years from 45 to 99 lie in one century."""
    if not short:
        return {}
    latest = max(
        zip(short, [*short[1:], short[0] + 100], strict=True), key=lambda pair: pair[1] - pair[0]
    )[0]
    end = latest + (2000 if latest <= _LAST_SHORT_YEAR else 1900)
    return {year: end - (latest - year) % 100 for year in short}


def _unambiguous(match: re.Match[str], day_first: bool, years: dict[int, int]) -> str | None:
    text, short = match.string, match.groupdict().get("short_year")
    if match.re is not _YEAR_LAST:
        start, end = match.span("short_year") if short else (0, 0)
        return f"{text[:start]}{years[int(short)] if short else ''}{text[end:]}"
    day, month = (int(match[1]), int(match[3]))[:: 1 if day_first else -1]
    year = years[int(short)] if short else int(match[4])
    # pandas would swap the two to make a date of it.
    return None if month > 12 else f"{year:04}-{month:02}-{day:02}{match['time'] or ''}"
