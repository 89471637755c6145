"""A file's cells as the values of known columns. Each cell is read alone, so a bad one spoils only its row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import Feature
from xai_torch.errors import InputError
from xai_torch.io.tables import times
from xai_torch.io.tables.cells import GAPS, PLACEHOLDER
from xai_torch.io.tables.numbers import numbers_under, read_numbers, whole_number
from xai_torch.io.tables.options import Reading

_SAMPLED_VALUES, _FIRM_CELLS = 300, 3


class Caster:
    """Decimal marks and the order of day and month are settled once, from the `head` of the file."""

    def __init__(
        self, features: Sequence[Feature], head: Mapping[str, Any], reading: Reading, separator: str
    ) -> None:
        self._gaps, self._missing = GAPS | set(reading.missing), set(reading.missing)
        texts = {
            own.name: self._figures(head[own.name])
            for own in features
            if own.levels is None or own.level_numbers
        }
        dates = {own.name: texts.pop(own.name) for own in features if own.clock}
        self._marks, self._day_first = (
            _marks(texts, reading.decimal, separator),
            _day_orders(dates, reading.day_first),
        )
        self._spellings = {
            own.name: _spellings(own, bool(separator)) for own in features if own.levels is not None
        }

    def cast(self, feature: Feature, cells: Any) -> tuple[Any, dict[int, str]]:
        """Numbers, or levels with None for a gap; and for each row that has neither, what it has instead."""
        if (
            isinstance(cells, pd.Series)
            and feature.levels is None
            and cells.dtype.kind in ("mM" if feature.clock else "fiub")
        ):
            return self._stored_numbers(feature, cells)
        positions, seen = pd.factorize(_objects(cells))
        values = seen.tolist()
        if feature.levels is not None:
            found = np.fromiter([*(self._level(feature, value) for value in values), None], object)
            return found[positions], {}
        texts = [str(value).strip() for value in values]
        numbers, is_figure = (
            np.full(len(texts) + 1, np.nan),
            np.array([not self._is_gap(text) for text in texts] + [False]),
        )
        figures = [text for text, counts in zip(texts, is_figure, strict=False) if counts]
        numbers[is_figure] = (
            self._times(feature, figures)
            if feature.clock
            else numbers_under(self._marks[feature.name], figures)
        )
        wrong = np.flatnonzero((is_figure & ~np.isfinite(numbers))[positions]).tolist()
        return numbers[positions], {
            row: self._instead(feature, texts[positions[row]]) for row in wrong
        }

    def _stored_numbers(
        self, feature: Feature, cells: "pd.Series[Any]"
    ) -> tuple[Any, dict[int, str]]:
        if feature.clock:
            return feature.clock.numbers(pd.Series(_objects(cells))), {}
        numbers = cells.to_numpy(np.float64, na_value=np.nan)
        return numbers, {
            row: self._instead(feature, str(numbers[row]))
            for row in np.flatnonzero(np.isinf(numbers)).tolist()
        }

    def _is_gap(self, text: str) -> bool:
        return text in self._gaps or (not text[-1].isdigit() and bool(PLACEHOLDER.fullmatch(text)))

    def _figures(self, cells: Any) -> list[str]:
        texts = (own.strip() for own in pd.unique(_objects(cells)) if isinstance(own, str))
        return [text for text in texts if not self._is_gap(text)][:_SAMPLED_VALUES]

    def _level(self, feature: Feature, value: Any) -> Any:
        spellings, text = self._spellings[feature.name], str(value).strip()
        if text in self._missing:
            return None
        for spelling in (str(value), text):
            if spelling in spellings:
                return spellings[spelling]
        # pandas reads "None" as a gap, so a model that does not know the word met it as one.
        if text in self._gaps or text == "None":
            return None
        if feature.level_numbers:
            if text.lower() in ("true", "false"):
                return text.lower() == "true"
            mark = self._marks[feature.name] if isinstance(value, str) else "."
            number = float(numbers_under(mark, [text])[0])
            if not np.isfinite(number):
                return None if self._is_gap(text) else text
            if not number.is_integer():
                return number
            # A level that is a float was rounded, and one that is an integer has all its digits.
            whole = whole_number(mark, text)
            return (
                int(number) if whole is None or isinstance(feature.all_levels[0], float) else whole
            )
        # `Feature.code` reads any other spelling.
        return text

    def _times(self, feature: Feature, texts: list[str]) -> NDArray[np.float64]:
        assert feature.clock is not None
        order, numbers = self._day_first[feature.name], np.full(len(texts), np.nan)
        is_clear = [
            not times.has_short_year(text)
            and (order is not None or len(times.day_orders([text])) < 2)
            for text in texts
        ]
        for group in times.alike(
            [text if clear else "" for text, clear in zip(texts, is_clear, strict=True)]
        ):
            own = [texts[i] for i in group]
            read = times.read_times(own, True in times.day_orders(own) if order is None else order)
            numbers[group] = (
                feature.clock.numbers(read)
                if (read.dtype.kind == "m") == feature.clock.is_duration
                else np.nan
            )
        return numbers

    def _instead(self, feature: Feature, text: str) -> str:
        wanted = "a finite number"
        if feature.clock:
            wanted = (
                "a duration such as 1:30:00"
                if feature.clock.is_duration
                else "a time with a clear day, month and four-digit year"
            )
        elif self._marks[feature.name] == ",":
            wanted += " with a decimal comma"
        return f"{text[:60]!r}, not {wanted}"


def _objects(cells: Any) -> NDArray[Any]:
    if not isinstance(cells, pd.Series):
        return np.asarray(cells)
    values = cells.array.__arrow_array__().to_pylist()  # type: ignore[attr-defined]
    return np.fromiter(
        (str(own) if isinstance(own, list | dict) else own for own in values), object
    )


def _spellings(feature: Feature, is_text_file: bool) -> dict[str, Any]:
    """A level's own text, and that without padding if it fits no other level."""
    levels = feature.levels or ()
    exact = {str(level): level for level in levels}
    if is_text_file and len({text.lstrip(" ") for text in exact}) < len(exact):
        raise InputError(
            f"Some levels of {feature.name!r} differ only in leading spaces, which a text file loses. Use Parquet."
        )
    counts = Counter(map(str.strip, exact))
    return {
        text.strip(): level for text, level in exact.items() if counts[text.strip()] == 1
    } | exact


def _marks(columns: Mapping[str, list[str]], given: str | None, separator: str) -> dict[str, str]:
    """The flag decides, or else a column's own cells, or else the other columns'. One stray cell decides nothing."""
    if given is not None:
        return dict.fromkeys(columns, given)
    shown, doubts = {}, {}
    for name, texts in columns.items():
        values = [read_numbers([text]).values for text in texts]
        votes = [
            mark
            for own in values
            for mark, other in (".,", ",.")
            if np.isfinite(own[mark]) and np.isnan(own[other])
        ]
        doubtful = [
            text for text, own in zip(texts, values, strict=True) if abs(own["."] - own[","]) > 0
        ]
        mark = max(".,", key=votes.count)
        if votes.count(mark) >= (
            1 if mark == "." and not doubtful else max(_FIRM_CELLS, len(doubtful) / 10)
        ):
            shown[name] = mark
        elif doubtful:
            doubts[name] = next((text for text in doubtful if "," in text), doubtful[0])
    known = set(shown.values())
    for name, text in doubts.items():
        # Files with semicolons come from places that group thousands with a point.
        if len(known) != 1 and ("," in text or separator == ";"):
            raise InputError(
                f"Column {name!r} has {text!r}, which is one number with a decimal point and another with a decimal "
                "comma. Say which the file uses: --decimal . or --decimal ,"
            )
    usual = known.pop() if len(known) == 1 else "," if separator == ";" and not known else "."
    return {name: shown.get(name, usual) for name in columns}


def _day_orders(columns: Mapping[str, list[str]], given: bool | None) -> dict[str, bool | None]:
    """Whether the day comes first; None if nothing tells."""
    orders = {name: times.day_orders(texts) for name, texts in columns.items()}
    known = {order for own in orders.values() if len(own) == 1 for order in own}
    usual = next(iter(known)) if len(known) == 1 else None
    if (
        given is None
        and usual is None
        and (doubtful := [name for name, own in orders.items() if len(own) == 2])
    ):
        raise InputError(
            f"In column {doubtful[0]!r} the day or the month may come first. Say which with --day-first true or false."
        )
    return {
        name: given if given is not None else next(iter(own)) if len(own) == 1 else usual
        for name, own in orders.items()
    }
