"""Columns of text as numbers, times, booleans or categories, whether inferred or known.

`explain` settles their notation on the whole file and `batch` on its start, by the same rules.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import LARGE, Feature
from xai_torch.data.levels import caseless_key, common_levels
from xai_torch.errors import InputError, listing
from xai_torch.io.tables import spellings
from xai_torch.io.tables.reader import Chunk, ParquetFile, TextFile, totals_error
from xai_torch.io.tables.spellings import DECIMALS, MISSING, PLACEHOLDER, parse_numbers
from xai_torch.wording import counted

T = TypeVar("T")
_CODE = re.compile(r"[A-Z]{2}")
_MOSTLY = 0.9
_FEW_VALUES = 10
_SAMPLED_CELLS = 200
_SAMPLED_VALUES = 300
_MOST_UNIFIED = 255
# Fewer cells than this, or than this share of the ambiguous ones, may be slips of the hand. The
# share is well below the tenth of all numbers with three decimals that end in 0 and drop it.
_FIRM_ROWS = 3
_FIRM_SHARE = 0.03
# But 0,125 and 1.234,5 are none.
_NO_SLIP = re.compile(r"[.,]\d{3}")


@dataclass(frozen=True)
class _Column:
    """A column as its distinct `values`, and each row's position among them or -1 if missing."""

    name: str
    values: NDArray[Any]
    codes: NDArray[np.intp]
    lines: Sequence[int]

    @classmethod
    def of(cls, name: str, cells: Any, lines: Sequence[int], missing: Collection[str]) -> "_Column":
        codes, texts = pd.factorize(np.asarray(cells, object))
        is_missing = np.fromiter(map(missing.__contains__, texts), bool)
        return cls(name, texts.astype(spellings.TEXT), codes, lines).without(is_missing)

    def without(self, is_missing: Any) -> "_Column":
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

    def __init__(self, column: _Column) -> None:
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


class _Notation:
    """A column's own cells decide if they are clear, then the flag, then the other columns.

    Attributes:
        notes: By column, what was assumed. They go into reports, so they quote no value that
            could identify someone.
    """

    def __init__(
        self, numbers: list[_Column], times: Iterable[_Column], file: TextFile | ParquetFile
    ) -> None:
        self.notes: dict[str, list[str]] = defaultdict(list)
        self._reading = file.reading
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
        self._default = None if file.delimiter == ";" else "."
        self._doubts_points = "." in marks
        self._orders = {one.name: spellings.day_orders(one.values.tolist()) for one in times}

    def decimal(self, column: _Column, is_whole: bool = False) -> str:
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
            raise _ambiguous_decimal(column, evidence.doubts)
        is_usual = decimal == evidence.mark == "." and not is_whole
        if self._shown - {decimal} or not (flag or is_usual):
            value = "1.234" if decimal == evidence.mark else "1234"
            other = "," if decimal == "." else "."
            text = f"is read with 1{evidence.mark}234 as {value}"
            self.note(column, f"{text}. If that is wrong, pass --decimal {other} instead")
        return decimal

    def day_first(self, column: _Column) -> bool | None:
        """None if nothing tells, and nothing depends on it."""
        if self._reading.day_first is not None:
            return self._reading.day_first
        orders = self._orders[column.name]
        shown = {min(both) for both in self._orders.values() if len(both) == 1}
        day_first = _only(orders if len(orders) == 1 else shown)
        if orders and day_first is None:
            is_open = np.array([bool(spellings.day_orders([text])) for text in column.values])
            raise InputError(
                f"{column.cell(is_open)}, in which the day or the month may come first. "
                "Say which with --day-first true or --day-first false."
            )
        return day_first

    def note(self, column: _Column, text: str) -> None:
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


class TypedTable:
    """A file's whole table. What is amiss in a column only matters once that is known to be used.

    Args:
        categorical: Columns whose text need not be numbers or times.
        has_model: The columns are for a model that exists. Then levels that are nearly the same
            stay apart, and a text file's dates stay text, as `read_csv` most likely gave them.

    Attributes:
        frame: A column that could not be typed is text.
    """

    def __init__(
        self,
        file: TextFile | ParquetFile,
        cells: Chunk,
        categorical: Collection[str] = (),
        has_model: bool = False,
    ) -> None:
        self._file = file
        self._categorical = categorical
        self._has_model = has_model
        self._errors: dict[str, InputError] = {}
        texts = {name: one for name, one in cells.columns.items() if isinstance(one, np.ndarray)}
        columns = [self._column(name, one, cells.lines) for name, one in texts.items()]
        numbers, times = self._figures(columns)
        consistent = [column for column in numbers.values() if column.is_read.all(1).any()]
        self._notation = _Notation(consistent, times.values(), file)
        typed = dict(cells.columns)
        for column in columns:
            try:
                found = None
                if column.name in numbers:
                    found = self._numbers(numbers.pop(column.name))
                elif column.name in times:
                    found = self._times(times.pop(column.name))
                typed[column.name] = self._levels(column) if found is None else found
            except InputError as error:
                typed[column.name] = column.spread(column.values.tolist())
                self._errors[column.name] = error
        self.frame = frame = pd.DataFrame(typed, copy=False)
        if file.reading.footer is None and len(frame) > 3:
            numeric = [name for name, one in frame.items() if one.dtype.kind in "fi"]
            filled = [name for name in numeric if np.isfinite(frame[name].to_numpy(float)[-1])]
            sums = [name for name in filled if _ends_in_its_sum(frame[name].to_numpy(float))]
            if sums and 2 * len(sums) >= len(filled):
                raise totals_error(file.path, cells.lines[-1], f"it sums {listing(sums, 5)}")

    def require_typed(self, columns: Iterable[str]) -> None:
        for name in filter(self._errors.__contains__, columns):
            raise self._errors[name]

    def notes_on(self, columns: Iterable[str]) -> list[str]:
        """Those on the file as a whole, and those on these columns."""
        return self._file.notes + [note for name in columns for note in self._notation.notes[name]]

    def _column(self, name: str, cells: NDArray[Any], lines: Sequence[int]) -> _Column:
        column = _Column.of(name, cells, lines, (MISSING - {"NA"}) | {*self._file.reading.missing})
        # Among regions or countries, NA is North America or Namibia.
        keeps_na = _are_codes(column) and not self._has_model
        return column if keeps_na else column.without(column.values == "NA")

    def _figures(self, columns: list[_Column]) -> tuple[dict[str, _Column], dict[str, _Column]]:
        """Those that are mostly numbers, and mostly times, without their placeholders."""
        numbers, times = {}, {}
        keeps_dates = self._has_model and self._file.delimiter
        for column in columns:
            is_missing = column.placeholders()
            texts = column.values
            # Beside a few numbers, a word is rather one more level.
            if len(texts) <= _FEW_VALUES:
                is_missing &= ~(np.strings.isalpha(texts) & (np.strings.str_len(texts) > 3))
            figures = column.without(is_missing)
            present = figures.codes[figures.codes >= 0]
            sample = figures.values[present[:: 1 + len(present) // _SAMPLED_CELLS]].tolist()
            may_be_times = sample and not (keeps_dates or column.name in self._categorical)
            if 2 * np.isfinite(parse_numbers(sample)[0]).any(0).sum() > len(sample):
                numbers[column.name] = figures
            elif may_be_times and spellings.share_of_times(sample) >= _MOSTLY:
                times[column.name] = figures
        return numbers, times

    def _numbers(self, column: _Column) -> "pd.Series[Any] | None":
        """None for a column that is text after all."""
        is_categorical = column.name in self._categorical
        units = column.parsed[1]
        if not column.is_read.all(1).any() or len(units) > 1:
            if not is_categorical:
                self._refuse_spoilt_numbers(column)
            return None
        if is_categorical and any(re.match(r"0\d", text) for text in column.values.tolist()):
            return None
        decimal = self._notation.decimal(column)
        values = column.numbers(decimal)
        if np.isnan(values).any():
            raise _ambiguous_decimal(column, np.isnan(values))
        if (np.abs(values) >= LARGE).any():
            ids = _long_integers(column, decimal) if self._has_model else None
            # Long codes stay text if some would become the same float.
            is_lossy = len(np.unique(values)) < len(values)
            if ids is not None or (is_lossy and np.strings.isdigit(column.values).all()):
                return ids
        elif (values % 1 == 0).all():
            values = values.astype(np.int64)
        if units == {"%"}:
            self._notation.note(column, "is read as fractions: 12% is 0.12")
        return column.spread(values)

    def _refuse_spoilt_numbers(self, column: _Column) -> None:
        """Unless they are more likely a category or an identifier, which gets a note."""
        distinct, rows = len(column.values), len(column.codes)
        is_text = ~column.is_read[(column.is_read @ column.counts).argmax()]
        outcome = "so it is read as a category, although most of it is numbers"
        if np.average(column.is_read.any(0), weights=column.counts) < _MOSTLY:
            if not _FEW_VALUES < distinct <= rows / 2:
                return
        elif not is_text.any():
            units = listing(sorted(column.parsed[1]))
            raise _mend(column, f"Column {column.name!r} mixes the units {units}")
        elif distinct > _FEW_VALUES:
            if distinct < rows or not spellings.is_serial(column.numbers(".")[~is_text]):
                raise _mend(column, f"{column.cell(is_text)}, but looks like numbers otherwise")
            outcome = "but otherwise numbers the rows, so it is read as an identifier"
        self._notation.note(column, f"has text in line {column.line(is_text)}, {outcome}")

    def _times(self, column: _Column) -> "pd.Series[Any]":
        texts = column.values.tolist()
        years, has_zones = spellings.years_and_zones(texts)
        times = spellings.parse_times(texts, self._notation.day_first(column), years, has_zones)
        if times.hasnans:
            raise _mend(column, f"{column.cell(times.isna())}, which is no date like its others")
        if years:
            span = f"from {times.min().year} to {times.max().year}"
            self._notation.note(column, f"has two-digit years, and is read as running {span}")
        if has_zones:
            self._notation.note(column, "has times in several zones, and is read in UTC")
        return column.spread(times)

    def _levels(self, column: _Column) -> "pd.Series[Any]":
        texts = column.values.tolist()
        if not texts:
            return column.spread(np.zeros(0))
        if "NA" in texts:
            text = "is read with NA as a code like the others. If it is not, pass --missing NA"
            self._notation.note(column, text)
        if len(texts) <= _FEW_VALUES and set(map(str.lower, texts)) <= {"true", "false"}:
            return column.spread([text.lower() == "true" for text in texts])
        if self._has_model or column.name in self._categorical or len(texts) > _MOST_UNIFIED:
            return column.spread(texts)
        # Each takes the commonest spelling that differs only in case, spacing or a last point.
        keys = list(map(_level_key, texts))
        commonest = {keys[code]: texts[code] for code in column.counts.argsort(kind="stable")}
        unified = [commonest[key] for key in keys]
        levels = column.spread(unified)
        changes = {text: level for text, level in zip(texts, unified, strict=True) if text != level}
        if changes:
            common = common_levels(column.name, levels.value_counts().to_dict())
            shown = [f"{text!r} as {level!r}" for text, level in changes.items() if level in common]
            if len(shown) < len(changes):
                shown.append(f"{counted(len(changes) - len(shown), 'spelling')} as a commoner one")
            self._notation.note(column, f"is read with {listing(shown, 3)}")
        return levels


class KnownTypes:
    """Types the chunks of a file as known features. A bad cell spoils only its own row.

    Args:
        head, lines: The first cells of each feature, which settle the notation, and their lines.
    """

    def __init__(
        self,
        file: TextFile | ParquetFile,
        features: Sequence[Feature],
        head: Mapping[str, Any],
        lines: Sequence[int],
    ) -> None:
        self._flagged = set(file.reading.missing)
        self._missing = MISSING | self._flagged
        self._levels = {one.name: _levels_by_text(one, bool(file.delimiter)) for one in features}
        numbers: list[_Column] = []
        times: list[_Column] = []
        for feature in features:
            if feature.levels is None or feature.level_numbers:
                cells = head[feature.name]
                column = self._figures(feature, [] if _is_typed(feature, cells) else cells, lines)
                column = column.without(np.arange(len(column.values)) >= _SAMPLED_VALUES)
                (times if feature.datetime else numbers).append(column)
        notation = _Notation(numbers, times, file)
        whole = {feature.name for feature in features if feature.whole}
        self._decimal = {one.name: notation.decimal(one, one.name in whole) for one in numbers}
        self._day_first = {one.name: notation.day_first(one) for one in times}
        self.notes = [note for notes in notation.notes.values() for note in notes]

    def typed(self, feature: Feature, cells: Any) -> tuple[Any, dict[int, str]]:
        """Numbers, or levels with None for a missing one; and what each other row has instead."""
        if feature.levels is not None:
            codes, distinct = pd.factorize(_objects(cells))
            levels = [self._level(feature, value) for value in distinct.tolist()]
            return np.fromiter([*levels, None], object)[codes], {}
        if _is_typed(feature, cells):
            if feature.datetime:
                return feature.datetime.numbers(pd.Series(_objects(cells))), {}
            numbers = cells.to_numpy(np.float64, na_value=np.nan)
            rows = np.flatnonzero(np.isinf(numbers)).tolist()
            return numbers, {row: f"'{numbers[row]}', not a finite number" for row in rows}
        column = self._figures(feature, cells, ())
        if feature.datetime is None:
            values = column.numbers(self._decimal[feature.name])
            has_comma = self._decimal[feature.name] == ","
            wanted = "a finite number with a decimal comma" if has_comma else "a finite number"
        else:
            values = self._times(feature, column.values)
            wanted = "a time with a clear day, month and four-digit year"
            wanted = "a duration such as 1:30:00" if feature.datetime.is_duration else wanted
        numbers = np.append(values, np.nan)[column.codes]
        rows = np.flatnonzero((column.codes >= 0) & ~np.isfinite(numbers)).tolist()
        texts = {row: column.values[column.codes[row]][:60] for row in rows}
        return numbers, {row: f"{text!r}, not {wanted}" for row, text in texts.items()}

    def _figures(self, feature: Feature, cells: Any, lines: Sequence[int]) -> _Column:
        objects = _objects(cells)
        texts = [str(cell).strip() for cell in np.where(pd.isna(objects), "", objects)]
        column = _Column.of(feature.name, texts, lines, self._missing)
        return column.without(column.placeholders())

    def _level(self, feature: Feature, value: Any) -> Any:
        text = str(value).strip()
        if text in self._flagged:
            return None
        for spelling in (str(value), text):
            if spelling in self._levels[feature.name]:
                return self._levels[feature.name][spelling]
        # pandas reads "None" as missing, so a model that does not know the word met it so.
        if text in self._missing or text == "None":
            return None
        if not feature.level_numbers:
            # `Feature.code` reads any other spelling.
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        decimal = self._decimal[feature.name] if isinstance(value, str) else "."
        number = float(parse_numbers([text])[0][DECIMALS.index(decimal), 0])
        if not np.isfinite(number):
            return None if PLACEHOLDER.fullmatch(text) else text
        if not number.is_integer():
            return number
        # A level that is a float was rounded, and one that is an integer has all its digits.
        whole = spellings.whole_number(text, decimal)
        return int(number) if whole is None or isinstance(feature.all_levels[0], float) else whole

    def _times(self, feature: Feature, texts: NDArray[Any]) -> NDArray[np.float64]:
        """No cell's value may depend on the others in its chunk, as a two-digit year's would."""
        assert feature.datetime is not None
        numbers = np.full(len(texts), np.nan)
        zones = np.array(list(map(spellings.zone_of, texts)))
        for zone in set(zones):
            if (zone == "duration") == feature.datetime.is_duration:
                alike = texts[zones == zone].tolist()
                times = spellings.parse_times(alike, self._day_first[feature.name], {})
                numbers[zones == zone] = feature.datetime.numbers(times)
        return numbers


def _only(values: set[T]) -> T | None:
    return next(iter(values)) if len(values) == 1 else None


def _are_codes(column: _Column) -> bool:
    return len(column.values) > 2 and all(map(_CODE.fullmatch, column.values))


def _level_key(text: str) -> str:
    key = caseless_key(text).rstrip(".")
    # In a short code such as Ms or MS, the case is the meaning.
    return key if len(key) > 2 or key == "no" else text


def _long_integers(column: _Column, decimal: str) -> "pd.Series[Any] | None":
    """Whole numbers with all their digits; None for any other column."""
    texts = column.values.tolist()
    numbers = [spellings.whole_number(text, decimal) for text in texts]
    # With an exponent, it is a measurement.
    if None in numbers or any("e" in text.lower() for text in texts):
        return None
    integers = pd.Series(numbers)
    # Among NumPy's integers, a missing value would make floats of all.
    return column.spread(integers.convert_dtypes() if (column.codes < 0).any() else integers)


def _ends_in_its_sum(values: NDArray[np.float64]) -> bool:
    above = np.nan_to_num(values[:-1])
    is_sum = np.isclose(values[-1], above.sum(), 1e-4, 0)
    return bool(is_sum and 2 * np.abs(above).max() < abs(values[-1]))


def _ambiguous_decimal(column: _Column, is_meant: Any) -> InputError:
    return InputError(
        f"{column.cell(is_meant)}, so its numbers may have a decimal point or a decimal comma. "
        "Say which the file uses: --decimal . or --decimal ,"
    )


def _mend(column: _Column, cause: str) -> InputError:
    return InputError(
        f"{cause}. Mend it, name it as a missing value with --missing, or pass {column.name!r} to "
        "--categorical or --drop."
    )


def _is_typed(feature: Feature, cells: Any) -> bool:
    """Whether a Parquet file stores the column as the numbers or times that it should be."""
    kinds = "mM" if feature.datetime else "fiub"
    return isinstance(cells, pd.Series) and cells.dtype.kind in kinds


def _objects(cells: Any) -> NDArray[Any]:
    if not isinstance(cells, pd.Series):
        return np.asarray(cells, object)
    values = cells.array.__arrow_array__().to_pylist()  # type: ignore[attr-defined]
    hashable = (str(one) if isinstance(one, list | dict) else one for one in values)
    return np.fromiter(hashable, object)


def _levels_by_text(feature: Feature, is_text_file: bool) -> dict[str, Any]:
    """Each level by its own text, and by that without padding if it fits no other level."""
    exact = {str(level): level for level in feature.levels or ()}
    if is_text_file and len({text.lstrip(" ") for text in exact}) < len(exact):
        raise InputError(
            f"Some levels of {feature.name!r} differ only in leading spaces, which a text file "
            "loses. Use Parquet."
        )
    counts = Counter(map(str.strip, exact))
    unpadded = {text.strip(): level for text, level in exact.items() if counts[text.strip()] == 1}
    return unpadded | exact
