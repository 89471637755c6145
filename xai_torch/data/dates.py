"""The parts of a date that a teacher gets as features of their own."""

from typing import Any

import pandas as pd

PARTS = {"month": "month", "weekday": "day_of_week", "hour": "hour"}
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def date_part(times: "pd.Series[Any]", part: str) -> "pd.Series[Any]":
    values: pd.Series[Any] = getattr(times.dt, PARTS[part])
    return values.map(dict(enumerate(_WEEKDAYS))) if part == "weekday" else values


def part_name(column: object, part: str) -> str:
    return f"{column} ({part})"


def source_of(name: str) -> tuple[str, str]:
    """It undoes `part_name`."""
    column, _, part = name.removesuffix(")").rpartition(" (")
    return column, part
