"""Dates and durations as numbers, and the parts of a date that a default model gets."""

from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_TICKS_A_SECOND = 10**6
_TICKS_A_DAY = 86_400 * _TICKS_A_SECOND
PARTS = {"month": "month", "weekday": "day_of_week", "hour": "hour"}
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


@dataclass(frozen=True)
class DatetimeEncoder:
    """Days since 1970 in a column of plain dates, and else seconds, to the microsecond.

    Attributes:
        period: The frequency of a column of periods, each of which counts as its start.
    """

    in_days: bool = False
    zone: tzinfo | None = None
    is_duration: bool = False
    period: str | None = None

    @classmethod
    def of(cls, column: "pd.Series[Any]", is_duration: bool) -> "DatetimeEncoder":
        if is_duration:
            return cls(is_duration=True)
        period = pd.PeriodIndex(column).freqstr if _holds_periods(column) else None
        times = pd.DatetimeIndex(_as_times(column).dropna())
        in_days = times.tz is None and bool((times == times.normalize()).all())
        return cls(in_days, times.tz, period=period)

    def numbers(self, column: "pd.Series[Any]") -> NDArray[np.float64]:
        """NaN for a cell that is neither a time nor one in ISO notation."""
        times: Any
        if self.is_duration:
            times = pd.to_timedelta(_as_times(column), errors="coerce")
        else:
            times = pd.to_datetime(_as_times(column), errors="coerce", format="ISO8601")
            if self.zone is not None and times.dt.tz is None:
                times = times.dt.tz_localize(self.zone, ambiguous="NaT", nonexistent="NaT")
        ticks = pd.Index(times).as_unit("us").asi8
        return np.where(times.isna(), np.nan, ticks / self._unit)

    def number(self, cell: Any) -> float:
        """NaN also where `numbers` would raise, or the time could not be given back."""
        # pandas reads these two words as the present.
        if cell in (None, "now", "today"):
            return np.nan
        try:
            number = float(self.numbers(pd.Series([cell], dtype=object))[0])
            return np.nan if pd.isna(self.value(number)) else number
        except (ValueError, OverflowError, NotImplementedError):
            return np.nan

    def times(self, numbers: NDArray[np.float64]) -> "pd.Series[Any]":
        ticks = np.round(numbers * self._unit)
        if self.is_duration:
            return pd.Series(ticks.astype("timedelta64[us]"))
        times = pd.Series(ticks.astype("datetime64[us]"))
        return times if self.zone is None else times.dt.tz_localize("UTC").dt.tz_convert(self.zone)

    def value(self, number: float) -> Any:
        time = self.times(np.array([number]))[0]
        if self.period is not None:
            return time.to_period(self.period)
        return time.date() if self.in_days and number.is_integer() else time

    @property
    def _unit(self) -> int:
        return _TICKS_A_DAY if self.in_days else _TICKS_A_SECOND


def _holds_periods(column: "pd.Series[Any]") -> bool:
    return pd.api.types.infer_dtype(column, skipna=True) == "period"


def _as_times(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Periods as their starts, and Arrow's times in NumPy's dtypes."""
    if _holds_periods(column):
        return pd.Series(pd.PeriodIndex(column).start_time)
    if not (isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "mM"):
        return column
    if column.dtype.kind == "m":
        return column.astype("timedelta64[us]")
    return pd.Series(pd.DatetimeIndex(column))


def date_part(times: "pd.Series[Any]", part: str) -> "pd.Series[Any]":
    values: pd.Series[Any] = getattr(times.dt, PARTS[part])
    return values.map(dict(enumerate(_WEEKDAYS))) if part == "weekday" else values


def part_name(column: object, part: str) -> str:
    return f"{column} ({part})"


def source_of(name: str) -> tuple[str, str]:
    """It undoes `part_name`."""
    column, _, part = name.removesuffix(")").rpartition(" (")
    return column, part
