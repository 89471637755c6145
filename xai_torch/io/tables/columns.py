"""Columns of text as numbers, times, booleans or categories, whether inferred or known."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import LARGE, Feature
from xai_torch.data.levels import caseless_key, common_levels
from xai_torch.errors import InputError, listing
from xai_torch.io.tables import spellings
from xai_torch.io.tables.notation import Notation, TextColumn, ambiguous_decimal
from xai_torch.io.tables.options import Reading
from xai_torch.io.tables.spellings import MISSING, PLACEHOLDER, parse_numbers, whole_number
from xai_torch.wording import counted

_CODE = re.compile(r"[A-Z]{2}")
_MOSTLY = 0.9
_FEW_VALUES = 10
_SAMPLED_CELLS = 200
_SAMPLED_VALUES = 300
_MOST_UNIFIED = 255


class TypeInference:
    """Types the columns of a file of which nothing is known.

    Args:
        categorical: Columns whose text need not be numbers or times.
        has_model: The columns are for a model that exists. Then levels that are nearly the same
            stay apart, and a text file's dates stay text, as `read_csv` most likely gave them.

    Attributes:
        notes: By column, what was assumed. They go into reports, so they quote no value that
            could identify someone.
        errors: By column, why it could not be typed. Such a column stays text.
    """

    def __init__(
        self, reading: Reading, delimiter: str, categorical: Collection[str], has_model: bool
    ) -> None:
        self._reading = reading
        self._delimiter = delimiter
        self._categorical = categorical
        self._has_model = has_model
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.errors: dict[str, InputError] = {}

    def typed(self, cells: Mapping[str, NDArray[Any]], lines: Any) -> dict[str, "pd.Series[Any]"]:
        columns = {name: self._text_column(name, texts, lines) for name, texts in cells.items()}
        numbers, times = {}, {}
        for name, column in columns.items():
            figures = _without_placeholders(column)
            present = figures.codes[figures.codes >= 0]
            sample = figures.values[present[:: 1 + len(present) // _SAMPLED_CELLS]].tolist()
            if not sample:
                continue
            keeps_dates = name in self._categorical or (self._has_model and self._delimiter)
            if parse_numbers(sample).is_number.mean() > 0.5:
                numbers[name] = figures
            elif not keeps_dates and spellings.share_of_times(sample) >= _MOSTLY:
                times[name] = figures
        consistent = [column for column in numbers.values() if column.numbers.separators]
        notation = Notation(consistent, times.values(), self._reading, self._delimiter)

        typed = {}
        for name, column in columns.items():
            try:
                found = None
                if name in numbers:
                    found = self._numbers(numbers.pop(name), notation)
                elif name in times:
                    found = self._times(times.pop(name), notation)
                typed[name] = self._levels(column) if found is None else found
            except InputError as error:
                typed[name] = column.spread(column.values.tolist())
                self.errors[name] = error
        return typed

    def _text_column(self, name: str, cells: NDArray[Any], lines: Any) -> TextColumn:
        column = TextColumn.of(name, cells, lines, (MISSING - {"NA"}) | set(self._reading.missing))
        is_na = column.values == "NA"
        # Among regions or countries, NA is North America or Namibia.
        are_codes = len(column.values) > 2 and all(map(_CODE.fullmatch, column.values))
        if is_na.any() and are_codes and not self._has_model:
            self.notes[name].append(
                f"In column {name!r}, NA is read as a code like the others. If not, pass "
                "--missing NA."
            )
            return column
        return column.without(is_na)

    def _numbers(self, column: TextColumn, notation: Notation) -> "pd.Series[Any] | None":
        """None for a column that is text after all."""
        name, numbers = column.name, column.numbers
        is_categorical = name in self._categorical
        if not numbers.separators or len(numbers.units) > 1:
            if not is_categorical:
                self._refuse_spoilt_numbers(column)
            return None
        if is_categorical and any(re.match(r"0\d", text) for text in column.values.tolist()):
            return None
        if name in notation.errors:
            raise notation.errors[name]
        values = numbers.values[notation.decimal[name]]
        if np.isnan(values).any():
            raise ambiguous_decimal(column, int(np.isnan(values).argmax()))
        if (np.abs(values) >= LARGE).any():
            ids = _long_integers(column, notation.decimal[name]) if self._has_model else None
            # Long codes stay text if some would become the same float.
            is_lossy = len(np.unique(values)) < len(values)
            if ids is not None or (is_lossy and np.strings.isdigit(column.values).all()):
                return ids
        elif (values % 1 == 0).all():
            values = values.astype(np.int64)
        if name in notation.borrowed:
            self._note(column, "is read with 1,234 as 1234. If it is not, pass --decimal , instead")
        if numbers.units == {"%"}:
            self._note(column, "is read as fractions: 12% is 0.12")
        return column.spread(values)

    def _refuse_spoilt_numbers(self, column: TextColumn) -> None:
        """Unless they are more likely a category or an identifier, which gets a note."""
        numbers = column.numbers
        distinct = len(column.values)
        as_category = "so it is read as a category, although most of it is numbers"
        if column.share(numbers.is_number) < _MOSTLY:
            if _FEW_VALUES < distinct <= len(column.codes) / 2:
                line = column.line_of(numbers.is_number.argmin())
                self._note(column, f"has text in line {line}, {as_category}")
            return
        is_read = max(map(np.isfinite, numbers.values.values()), key=column.share)
        if is_read.all():
            units = listing(sorted(numbers.units))
            raise _mend(column, f"Column {column.name!r} mixes the units {units}")
        spoilt = is_read.argmin()
        if distinct <= _FEW_VALUES:
            outcome = as_category
        elif distinct == len(column.codes) and spellings.is_serial(numbers.values["."][is_read]):
            outcome = "but otherwise numbers the rows, so it is read as an identifier"
        else:
            raise _mend(column, f"{column.cell(spoilt)}, but looks like numbers otherwise")
        self._note(column, f"has text in line {column.line_of(spoilt)}, {outcome}")

    def _times(self, column: TextColumn, notation: Notation) -> "pd.Series[Any]":
        if column.name in notation.errors:
            raise notation.errors[column.name]
        day_first = bool(notation.day_first[column.name])
        times, assumptions = spellings.parse_times(column.values.tolist(), day_first)
        if times.hasnans:
            cell = column.cell(times.isna().to_numpy().argmax())
            raise _mend(column, f"{cell}, which is no date like its others")
        for assumption in assumptions:
            self._note(column, assumption)
        return column.spread(times)

    def _levels(self, column: TextColumn) -> "pd.Series[Any]":
        texts = column.values.tolist()
        if not texts:
            return column.spread(np.zeros(0))
        if len(texts) <= _FEW_VALUES and set(map(str.lower, texts)) <= {"true", "false"}:
            return column.spread([text.lower() == "true" for text in texts])
        if self._has_model or column.name in self._categorical or len(texts) > _MOST_UNIFIED:
            return column.spread(texts)
        # Each takes the commonest spelling that differs only in case, spacing or a last point.
        keys = list(map(_level_key, texts))
        commonest = {keys[code]: texts[code] for code in column.counts.argsort(kind="stable")}
        levels = column.spread([commonest[key] for key in keys])
        changes = {text: commonest[key] for text, key in zip(texts, keys, strict=True)}
        changes = {text: level for text, level in changes.items() if text != level}
        if changes:
            common = common_levels(column.name, levels.value_counts().to_dict())
            shown = [f"{text!r} as {level!r}" for text, level in changes.items() if level in common]
            if len(shown) < len(changes):
                shown.append(f"{counted(len(changes) - len(shown), 'spelling')} as a commoner one")
            self._note(column, f"is read with {listing(shown, 3)}")
        return levels

    def _note(self, column: TextColumn, text: str) -> None:
        self.notes[column.name].append(f"Column {column.name!r} {text}.")


def _without_placeholders(column: TextColumn) -> TextColumn:
    is_missing = column.placeholders()
    # Beside a few numbers, a word is rather one more level.
    if len(column.values) <= _FEW_VALUES:
        is_missing &= ~(np.strings.isalpha(column.values) & (np.strings.str_len(column.values) > 3))
    return column.without(is_missing)


def _level_key(text: str) -> str:
    key = caseless_key(text).rstrip(".")
    # In a short code such as Ms or MS, the case is the meaning.
    return key if len(key) > 2 or key == "no" else text


def _long_integers(column: TextColumn, decimal: str) -> "pd.Series[Any] | None":
    """Whole numbers with all their digits; None for any other column."""
    texts = column.values.tolist()
    numbers = [whole_number(text, decimal) for text in texts]
    # With an exponent, it is a measurement.
    if None in numbers or any("e" in text.lower() for text in texts):
        return None
    integers = pd.Series(numbers)
    # Among NumPy's integers, a missing value would make floats of all.
    return column.spread(integers.convert_dtypes() if (column.codes < 0).any() else integers)


def _mend(column: TextColumn, cause: str) -> InputError:
    return InputError(
        f"{cause}. Mend it, name it as a missing value with --missing, or pass {column.name!r} to "
        "--categorical or --drop."
    )


class KnownTypes:
    """Types the chunks of a file as known features. A bad cell spoils only its own row.

    Args:
        head, lines: The first cells of each feature, which settle the notation, and their lines.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        head: Mapping[str, Any],
        lines: Sequence[int],
        reading: Reading,
        delimiter: str,
    ) -> None:
        self._flagged = set(reading.missing)
        self._missing = MISSING | self._flagged
        self._levels: dict[str, dict[str, Any]] = {}
        numbers: list[TextColumn] = []
        times: list[TextColumn] = []
        for feature in features:
            if feature.levels is not None:
                self._levels[feature.name] = _levels_by_text(feature, bool(delimiter))
            if feature.levels is None or feature.level_numbers:
                cells = head[feature.name]
                column = self._figures(feature, [] if _is_typed(feature, cells) else cells, lines)
                column = column.without(np.arange(len(column.values)) >= _SAMPLED_VALUES)
                (times if feature.datetime else numbers).append(column)
        self._notation = Notation(numbers, times, reading, delimiter)
        for error in self._notation.errors.values():
            raise error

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
            wrong = {row: str(numbers[row]) for row in np.flatnonzero(np.isinf(numbers)).tolist()}
        else:
            column = self._figures(feature, cells, ())
            if feature.datetime:
                values = self._times(feature, column.values.tolist())
            else:
                values = column.numbers.values[self._notation.decimal[feature.name]]
            numbers = np.append(values, np.nan)[column.codes]
            rows = np.flatnonzero((column.codes >= 0) & ~np.isfinite(numbers)).tolist()
            wrong = {row: column.values[column.codes[row]] for row in rows}
        wanted = self._wanted(feature)
        return numbers, {row: f"{text[:60]!r}, not {wanted}" for row, text in wrong.items()}

    def _figures(self, feature: Feature, cells: Any, lines: Sequence[int]) -> TextColumn:
        objects = _objects(cells)
        texts = [str(cell).strip() for cell in np.where(pd.isna(objects), "", objects)]
        column = TextColumn.of(feature.name, np.array(texts, object), lines, self._missing)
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
        decimal = self._notation.decimal[feature.name] if isinstance(value, str) else "."
        number = float(parse_numbers([text]).values[decimal][0])
        if not np.isfinite(number):
            return None if PLACEHOLDER.fullmatch(text) else text
        if not number.is_integer():
            return number
        # A level that is a float was rounded, and one that is an integer has all its digits.
        whole = whole_number(text, decimal)
        return int(number) if whole is None or isinstance(feature.all_levels[0], float) else whole

    def _times(self, feature: Feature, texts: list[str]) -> NDArray[np.float64]:
        assert feature.datetime is not None
        settled = self._notation.day_first[feature.name]
        numbers = np.full(len(texts), np.nan)
        for group in spellings.independent_times(texts):
            alike = [texts[i] for i in group]
            orders = spellings.day_orders(alike[:1]) if settled is None else {settled}
            times, _ = spellings.parse_times(alike, True in orders)
            if len(orders) < 2 and (times.dtype.kind == "m") == feature.datetime.is_duration:
                numbers[group] = feature.datetime.numbers(times)
        return numbers

    def _wanted(self, feature: Feature) -> str:
        if feature.datetime is None:
            has_comma = self._notation.decimal[feature.name] == ","
            return "a finite number with a decimal comma" if has_comma else "a finite number"
        if feature.datetime.is_duration:
            return "a duration such as 1:30:00"
        return "a time with a clear day, month and four-digit year"


def _is_typed(feature: Feature, cells: Any) -> bool:
    """Whether a Parquet file stores the column as the numbers or times that it should be."""
    return isinstance(cells, pd.Series) and cells.dtype.kind in (
        "mM" if feature.datetime else "fiub"
    )


def _objects(cells: Any) -> NDArray[Any]:
    if not isinstance(cells, pd.Series):
        return np.asarray(cells, object)
    values = cells.array.__arrow_array__().to_pylist()  # type: ignore[attr-defined]
    return np.fromiter(
        (str(one) if isinstance(one, list | dict) else one for one in values), object
    )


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
